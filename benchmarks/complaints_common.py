"""What the rebuilt public complaints share.

Each complaint comes from a public thread that found its cause, and is rebuilt on a small model
with our own input. The labels are model-labelled: a language model read excerpts of the threads,
and no person has checked them.
"""

import copy
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import decodekit as dk
from benchmarks.common import DISTILGPT2, SMOL, theirs

GPT2 = "openai-community/gpt2"
FLAN_T5 = "google/flan-t5-small"

__all__ = [
    "DISTILGPT2",
    "FLAN_T5",
    "GPT2",
    "SMOL",
    "Complaint",
    "Pair",
    "chat_text",
    "copied",
    "engine",
    "record_batch",
    "record_text",
    "shared",
    "user",
]

Pair = tuple[dk.Trace, dk.Trace]


@dataclass(frozen=True)
class Complaint:
    """`kinds` are the names that count as the true cause. It is empty if no name fits."""

    source: str
    symptom: str
    cause: str
    kinds: tuple[str, ...]
    build: Callable[[], dk.Trace | tuple[dk.Trace, dk.Trace]]


@cache
def shared(name: str) -> tuple[Any, Any]:
    """A float32 model and its tokenizer, which nobody may change."""
    if name != FLAN_T5:
        return theirs(name)
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(name)


def copied(name: str) -> tuple[Any, Any]:
    """A model and its tokenizer to make a fault in."""
    return copy.deepcopy(shared(name))


@cache
def engine(name: str) -> dk.Model:
    """The shared model, for runs under another engine's rules."""
    model, tokenizer = shared(name)
    return dk.load(model, tokenizer=tokenizer)


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def chat_text(question: str) -> str:
    """The question in the instruct model's own template, with the reply's turn opened."""
    tokenizer = shared(SMOL)[1]
    return tokenizer.apply_chat_template(user(question), tokenize=False, add_generation_prompt=True)


def record_batch(
    model: Any, tokenizer: Any, inputs: Mapping[str, Any], seed: int = 0, **settings: Any
) -> list[dk.Trace]:
    """The traces of one seeded call of transformers' `generate`."""
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the calls are wrong on purpose
        torch.manual_seed(seed)
        with dk.record(model, tokenizer) as recording:
            model.generate(**inputs, **settings)
    return list(recording.traces)


def record_text(
    model: Any, tokenizer: Any, prompt: str, seed: int = 0, **settings: Any
) -> dk.Trace:
    inputs = tokenizer(prompt, return_tensors="pt")
    return record_batch(model, tokenizer, inputs, seed, **settings)[0]
