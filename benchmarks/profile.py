"""Where the time of a step goes."""

from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Any
from unittest.mock import patch

import decodekit as dk
from benchmarks import common as c
from benchmarks.generation import CASES
from decodekit.backends.pytorch import llama, products


def split(model: dk.Model, settings: dict[str, Any], multiplying: list[float]) -> list[float]:
    """Seconds per step: in the model, in its products, and from each pass to the next."""
    passes: list[float] = []
    ends: list[float] = []
    multiplying.clear()
    with patch.object(model, "forward", c.timed(model.forward, passes)):
        hooks = [lambda step: ends.append(perf_counter())]
        c.cold(model, c.PROMPT, hooks=hooks, **settings | c.LENGTH)
    loop = (ends[-1] - ends[0] - sum(passes[1:])) / (len(ends) - 1)
    return [sum(passes) / len(passes), sum(multiplying) / len(passes), loop]


def on_cached_logits(model: dk.Model, settings: dict[str, Any]) -> float:
    """The loop's seconds per step, when no pass pushes it out of the CPU's caches."""
    ends: list[float] = []
    hooks = [lambda step: ends.append(perf_counter())]
    dk.generate(model, c.PROMPT, seed=0, hooks=hooks, **settings | c.LENGTH)
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def with_timed_products(name: str, spent: list[float]) -> dk.Model:
    def product(*arguments: Any, make: Any = products.product) -> Callable[..., Any]:
        return c.timed(make(*arguments), spent)

    with patch.object(products, "product", product), patch.object(llama, "product", product):
        return dk.load(name)


def run() -> None:
    columns = ("default: model", "its matrix products", "the loop", "ONNX: model", "the loop")
    c.table("A step", "model", "", *columns, "the loop, with no pass between")
    for name in (c.DISTILGPT2, c.SMOL):
        spent: list[float] = []
        models = with_timed_products(name, spent), c.ours(name, "onnx")
        for case, settings in CASES.items():
            rounds = [[t for m in models for t in split(m, settings, spent)] for _ in range(5)]
            times = list(map(median, zip(*rounds, strict=True)))
            del times[4]  # ONNX Runtime's products cannot be timed from here
            times.append(median(on_cached_logits(models[0], settings) for _ in range(5)))
            cells = (f"{seconds * 1e3:.1f} ms" if seconds else "not packed" for seconds in times)
            c.row(c.short(name), case, *cells)
