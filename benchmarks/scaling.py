"""Ten times the work, with the model's own time taken out; and the byte budgets."""

import gc
from functools import partial
from typing import Any

import psutil

import decodekit as dk
from benchmarks import common as c
from decodekit_widgets import explore
from decodekit_widgets.views import page
from decodekit_widgets.views.scene import Focus, Scene

BASE = c.SAMPLING | {"repetition_penalty": 1.1, "stop_strings": "never written", "seed": 0}
CASES = {
    "tokens, 100 → 1,000": ({}, "max_new_tokens", 100),
    "samples, 4 → 40": ({"max_new_tokens": 32}, "num_return_sequences", 4),
    "beams, 4 → 40": ({"max_new_tokens": 32}, "num_beams", 4),
}


def draw_views(trace: dk.Trace) -> str:
    return page.overview(Scene(trace), Focus())


def overheads(model: dk.Model, settings: dict[str, Any]) -> list[float]:
    # Once the cache is warm, a run makes no model call: what is left is decodekit's own time.
    run = partial(dk.generate, model, c.PROMPT, eos_token_id=None, **BASE | settings)
    trace, calls = run(), model.forward_calls
    times = c.race({"loop": run, "views": partial(draw_views, trace)}, 3)
    assert model.forward_calls == calls
    return list(times.values())


def run() -> None:
    model = c.ours(c.DISTILGPT2)
    c.table("Ten times the work, without the model's time", "", "the loop", "the views")
    for case, (fixed, name, size) in CASES.items():
        small, large = (overheads(model, fixed | {name: n}) for n in (size, 10 * size))
        pairs = zip(small, large, strict=True)
        c.row(case, *(f"{c.ms(a)} → {c.ms(b)}, {b / a:.1f}×" for a, b in pairs))
    model.clear_cache()
    budgets()


def budgets(budget: int = 2**26) -> None:
    def mib(size: float) -> str:
        return f"{size / 2**20:.0f} MiB"

    c.table(
        f"With budgets of {mib(budget)} each",
        "",
        "cache",
        "KV state",
        "trace",
        "growth of the process",
    )
    model, process = dk.load(c.DISTILGPT2, cache_bytes=budget, kv_bytes=budget), psutil.Process()
    explorer = explore(model, c.PROMPT, **c.SAMPLING, seed=0, max_trace_bytes=budget)
    explorer.wait(bands=True)
    start = process.memory_info().rss

    def report(case: str) -> None:
        assert explorer.wait() and explorer.trace and explorer.error is None
        gc.collect()
        held = sum(step.nbytes for step in explorer.trace.steps)
        sizes = model.cache.nbytes, model._kv().nbytes, held, process.memory_info().rss - start
        c.row(case, *map(mib, sizes))

    for move in range(1_000):
        explorer.controls["temperature"].value = 0.5 + (move * 7 % 31) / 20
        explorer.controls["top_k"].value = 2 + move % 97
        explorer.wait(0.04)
    report("1,000 slider moves")
    explorer.set(max_new_tokens=1_000, min_new_tokens=1_000, temperature=0.8)
    report("then a 1,000-token run")
    explorer.close()
