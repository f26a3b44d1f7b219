"""The model work that `futures` and sampling need for one accuracy, and the tab's delays."""

import math
from time import perf_counter

import decodekit as dk
from benchmarks import common as c
from decodekit_widgets import explore

QUESTION = [{"role": "user", "content": "Which is the largest planet? Answer in one sentence."}]
SETTINGS = {"temperature": 0.7, "top_p": 0.9, "max_new_tokens": 12, "stop_strings": ".", "seed": 0}


def right(text: str) -> bool:
    return "Jupiter" in text


def run() -> None:
    _accuracy()
    _tab()


def _tab() -> None:
    c.table(
        "The Futures tab on distilgpt2, until its HTML is sent",
        "",
        "picture",
        "200 prefixes",
        "model calls",
    )
    explorer = explore(c.ours(c.DISTILGPT2), c.PROMPT, seed=0, **c.SAMPLING)
    explorer.wait(bands=True)
    drawn: list[float] = []
    explorer._inspector.board.observe(
        lambda change: "dk-icicle" in change.new and drawn.append(perf_counter()), "overview"
    )
    moves = [("temperature", 0.75), ("top_p", 0.85), ("top_p", 0.9), ("temperature", 0.8)]
    for name, value in (("tab", "Futures"), *moves):
        drawn.clear()
        calls, start = c.ours(c.DISTILGPT2).forward_calls, perf_counter()
        explorer.controls[name].value = value
        explorer.wait()
        times = c.ms(drawn[0] - start), c.ms(perf_counter() - start)
        c.row(f"{name} = {value}", *times, c.ours(c.DISTILGPT2).forward_calls - calls)
    explorer.close()


def _accuracy() -> None:
    model = c.ours(c.SMOL)
    # Samples share their starts through the cache, so only distinct prefixes count against them.
    trace = dk.generate(model, QUESTION, num_return_sequences=256, max_trace_bytes=0, **SETTINGS)
    share = sum(right(sequence.text) for sequence in trace.sequences) / len(trace.sequences)
    length = sum(len(sequence.token_ids) for sequence in trace.sequences) / len(trace.sequences)
    distinct = len({prefix for step in trace.steps for prefix in step.prefixes})
    error = 1.96 * math.sqrt(share * (1 - share) / len(trace.sequences))
    columns = (
        "method",
        "prefixes",
        "model calls",
        "share that names Jupiter",
        "tokens to sample as well",
    )
    c.table("How often is the answer right? SmolLM2-135M-Instruct", *columns)
    c.row("256 samples", distinct, len(trace.steps), f"{share:.1%} ± {error:.1%} (95%)", "")
    for budget in (32, 128, 512):
        model.clear_cache()
        calls = model.forward_calls
        tree = dk.futures(model, QUESTION, top=10_000, budget=budget, **SETTINGS)
        low, half = tree.group(right, samples=0)["low"].get(True, 0.0), tree.unexplored / 2
        needed = 1.96**2 * share * (1 - share) / half**2 * length if half else math.inf
        bounds = f"{low + half:.1%} ± {half:.1%} (certain)"
        c.row("futures", len(tree.expanded), model.forward_calls - calls, bounds, f"{needed:,.0f}")
