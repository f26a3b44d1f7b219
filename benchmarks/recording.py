"""What `dk.record` adds to transformers' `generate`."""

from functools import partial
from typing import Any

import decodekit as dk
from benchmarks import common as c
from benchmarks.generation import CASES


def recorded(**settings: Any) -> list[dk.Trace]:
    with dk.record(*c.theirs(c.DISTILGPT2)) as recording:
        c.their_generate(c.DISTILGPT2, c.PROMPT, **settings)
    assert recording.traces and not recording.notes
    return recording.traces


def run() -> None:
    c.table("Recording 32 tokens of distilgpt2", "", "`generate`", "recorded", "added")
    for case, search in CASES.items():
        plain = partial(c.their_generate, c.DISTILGPT2, c.PROMPT, **search | c.LENGTH)
        times = c.race({"plain": plain, "recorded": partial(recorded, **search | c.LENGTH)}, 15)
        c.row(case, *map(c.ms, times.values()), f"{times['recorded'] / times['plain'] - 1:.1%}")
