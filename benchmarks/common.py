"""Timing, tables and the models that the sections share."""

import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import decodekit as dk

DISTILGPT2 = "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The lighthouse keeper opened the door and saw"
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9}
LENGTH = {"max_new_tokens": 32, "min_new_tokens": 32}  # so that both sides do the same work


def laps(sides: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds by round. The sides take turns, so that drift in the machine hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + rounds):
        for name, side in sides.items():
            times[name].append(seconds_for(side))
    return {name: seconds[1:] for name, seconds in times.items()}  # the first warms up


def race(sides: Mapping[str, Callable[[], object]], rounds: int = 7) -> dict[str, float]:
    """Median seconds."""
    return {name: median(seconds) for name, seconds in laps(sides, rounds).items()}


def seconds_for(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def timed(function: Callable[..., Any], spent: list[float]) -> Callable[..., Any]:
    """`function`, but each call adds its seconds to `spent`."""

    def call(*arguments: Any) -> Any:
        start = perf_counter()
        result = function(*arguments)
        spent.append(perf_counter() - start)
        return result

    return call


def table(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def short(name: str) -> str:
    """A hub name without its owner."""
    return name.partition("/")[2]


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{2 if seconds < 0.02 else 0}f} ms"


def versus(baseline: float, seconds: float) -> str:
    return f"{ms(seconds)}, **{baseline / seconds:.1f}×**"


@cache
def ours(name: str, backend: str = "torch", dtype: str | None = None) -> dk.Model:
    return dk.load(name, backend=backend, dtype=dtype)


@cache
def theirs(name: str) -> tuple[Any, Any]:
    """The model as users load it today, in float32."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(name)


def their_generate(name: str, prompt: str, **settings: Any) -> list[str]:
    model, tokenizer = theirs(name)
    return tokenizer.batch_decode(
        model.generate(**tokenizer(prompt, return_tensors="pt"), **settings)
    )


def cold(model: dk.Model, prompt: str, **settings: Any) -> dk.Trace:
    """A full trace, with nothing cached."""
    model.clear_cache()
    return dk.generate(model, prompt, seed=0, **settings)


def llama_servers() -> Any:
    """The tests' module for starting llama-server. None, with a message, if there is no program."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    servers = import_module("llama_server")
    try:
        servers.program()
    except pytest.skip.Exception as missing:
        return print(f"\nA table is skipped. {missing}")
    return servers
