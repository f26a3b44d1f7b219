"""What `dk.record` adds to transformers' `generate`."""

from functools import partial
from statistics import median, quantiles
from typing import Any

import torch

import decodekit as dk
from benchmarks import common as c
from benchmarks.generation import CASES

ROUNDS = 40  # one round's noise is as large as the effect


def plain(settings: dict[str, Any]) -> None:
    torch.manual_seed(0)  # so that both sides decode the same tokens
    c.their_generate(c.DISTILGPT2, c.PROMPT, **settings | c.LENGTH)


def recorded(settings: dict[str, Any]) -> None:
    with dk.record(*c.theirs(c.DISTILGPT2)) as recording:
        plain(settings)
    assert recording.traces and not recording.notes, recording.notes


def run() -> None:
    columns = "", "`generate`", "recorded", "added", "middle half of the rounds"
    c.table("Recording 32 tokens of distilgpt2", *columns)
    for case, settings in CASES.items():
        sides = {side.__name__: partial(side, settings) for side in (plain, recorded)}
        without, within = c.laps(sides, ROUNDS).values()
        low, middle, high = quantiles(b / a - 1 for a, b in zip(without, within, strict=True))
        times = c.ms(median(without)), c.ms(median(within))
        c.row(case, *times, f"{middle:.1%}", f"{low:.1%} to {high:.1%}")
