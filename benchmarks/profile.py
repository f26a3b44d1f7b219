"""Where the time of a step goes, on distilgpt2."""

from statistics import median
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
from transformers.pytorch_utils import Conv1D

import decodekit as dk
from benchmarks import common as c
from benchmarks.generation import CASES


def split(model: dk.Model, settings: dict[str, Any]) -> tuple[float, float]:
    """Seconds per step in the model, and outside it."""
    forward, spent = model.forward, []

    def timed(*arguments: Any) -> torch.Tensor:
        start = perf_counter()
        logits = forward(*arguments)
        spent.append(perf_counter() - start)
        return logits

    with patch.object(model, "forward", timed):
        start = perf_counter()
        c.cold(model, c.PROMPT, **settings | c.LENGTH)
        total = perf_counter() - start
    return sum(spent) / len(spent), (total - sum(spent)) / len(spent)


@torch.inference_mode()
def products(rows: int) -> float:
    """Seconds for the default backend's matrix products alone."""
    modules = c.ours(c.DISTILGPT2).hf_model.modules()
    layers = [m for m in modules if isinstance(m, torch.nn.Linear | Conv1D)]
    inputs = [torch.ones(rows, m.nx if isinstance(m, Conv1D) else m.in_features) for m in layers]
    return c.race({"all": lambda: [m(x) for m, x in zip(layers, inputs, strict=True)]}, 15)["all"]


def run() -> None:
    columns = ("default: model", "its matrix products", "the loop", "ONNX: model", "the loop")
    c.table("A step of distilgpt2", "", *columns)
    for (case, settings), rows in zip(CASES.items(), (1, 4, 16), strict=True):
        times = []
        for backend in ("torch", "onnx"):
            rounds = [split(c.ours(c.DISTILGPT2, backend), settings) for _ in range(5)]
            times += map(median, zip(*rounds, strict=True))
        times.insert(1, products(rows))
        c.row(case, *(f"{seconds * 1e3:.1f} ms" for seconds in times))
