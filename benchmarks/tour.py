"""One-notch slider moves, out and back, against calling `generate` for each."""

from functools import partial
from statistics import mean
from time import perf_counter, sleep
from typing import Any

from benchmarks import common as c
from decodekit_widgets import explore

PROMPTS = (
    c.PROMPT,
    "In a shocking finding, scientists discovered",
    "My favourite recipe starts with",
    "The history of the city begins in",
    "def fibonacci(n):",
)
START = c.SAMPLING | {"repetition_penalty": 1.1}
NOTCH = {"temperature": 0.05, "top_k": 1, "top_p": 0.01}
# Three sliders, five notches out and five back: 30 moves.
MOVES = [
    (name, round(START[name] + notches * size, 2))
    for name, size in NOTCH.items()
    for notches in (1, 2, 3, 4, 5, 4, 3, 2, 1, 0)
]


def their_waits(name: str, prompt: str) -> list[float]:
    """Every tenth move stands for the rest, because the work is the same for all."""
    generate = partial(c.their_generate, name, prompt, **START | c.LENGTH)
    return [c.seconds_for(partial(generate, **{slider: value})) for slider, value in MOVES[::10]]


def our_moves(name: str, prompt: str, look_ahead: bool) -> list[tuple[float, bool]]:
    """Each move's wait, and whether it needed no model call."""
    model, moves = c.ours(name), []
    model.clear_cache()
    explorer: Any = explore(model, prompt, seed=0, look_ahead=look_ahead, **START, **c.LENGTH)
    explorer.wait()
    for slider, value in MOVES:
        if look_ahead:  # without it, a pause would change nothing
            sleep(1)
        start = perf_counter()
        explorer.controls[slider].value = value
        explorer.wait()
        moves.append((perf_counter() - start, " 0 model calls" in explorer._shown.status.timing))
        assert explorer.error is None
    explorer.close()
    return moves


def run() -> None:
    columns = ("moves", "`generate`", "wait", "no model call", "not looking ahead", "no model call")
    c.table("Slider moves with a second between them, views included", "model", *columns)
    for name, prompts in ((c.DISTILGPT2, PROMPTS), (c.SMOL, PROMPTS[:2])):
        c.their_generate(name, c.PROMPT, max_new_tokens=2)  # a warm-up
        base, sides = [], {True: [], False: []}
        for prompt in prompts:
            base += their_waits(name, prompt)
            for look_ahead, moves in sides.items():
                moves += our_moves(name, prompt, look_ahead)
        cells = []
        for moves in sides.values():
            waits, free = zip(*moves, strict=True)
            cells += [c.versus(mean(base), mean(waits)), sum(free)]
        c.row(c.short(name), len(sides[True]), c.ms(mean(base)), *cells)
