"""One-notch slider moves, out and back, against calling `generate` for each."""

from time import perf_counter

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


def run() -> None:
    totals = dict.fromkeys(["generate", "torch", "onnx"], 0.0)
    calls = dict.fromkeys(totals, 0)
    for prompt in PROMPTS:
        start = perf_counter()
        for name, value in MOVES:
            c.their_generate(c.DISTILGPT2, prompt, **START | c.LENGTH | {name: value})
        totals["generate"] += perf_counter() - start
        calls["generate"] += 32 * len(MOVES)
        for backend in ("torch", "onnx"):
            model = c.ours(c.DISTILGPT2, backend)
            model.clear_cache()
            explorer = explore(model, prompt, seed=0, **START, **c.LENGTH)
            explorer.wait(bands=True)
            start, before = perf_counter(), model.forward_calls
            for name, value in MOVES:
                explorer.controls[name].value = value
                explorer.wait()
            totals[backend] += perf_counter() - start
            calls[backend] += model.forward_calls - before
            assert explorer.error is None
            explorer.close()
    c.table("30 slider moves on each of 5 prompts, views included", "", "per move", "model calls")
    moves, base = len(MOVES) * len(PROMPTS), totals["generate"]
    c.row("`generate`", c.ms(base / moves), f"{calls['generate']:,}")
    for label, backend in (("default backend", "torch"), ("ONNX backend", "onnx")):
        c.row(label, c.versus(base / moves, totals[backend] / moves), f"{calls[backend]:,}")
