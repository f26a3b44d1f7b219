"""A log's table against `json.loads` on the same lines, and how its time and memory grow."""

import json
import random
import tracemalloc
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import decodekit as dk
from benchmarks import common as c

LINES = 2_000
_WORDS = [f"{a}{b}{end}" for a in "bdklmpst" for b in "aeiou" for end in ("n", "rt", "lle", "sson")]
# Words in a reply, and alternatives for each.
CASES = {"20 words": (20, 0), "400 words": (400, 0), "20 words, each with 5 entries": (20, 5)}


def record(rng: random.Random, words: int, entries: int) -> dict[str, Any]:
    """One reply in ten loops."""
    tokens = [f" {rng.choice(_WORDS)}{'.' * (rng.random() < 0.08)}" for _ in range(words)]
    tokens = tokens[:5] * (words // 5) if rng.random() < 0.1 else tokens
    choice = {"message": {"role": "assistant", "content": "".join(tokens)}, "finish_reason": "stop"}
    top = [{"token": word, "logprob": -2.0 - i} for i, word in enumerate(_WORDS[:entries])]
    listed = [{"token": token, "logprob": -1.0, "top_logprobs": top} for token in tokens]
    choices = [choice | {"index": 0, "logprobs": {"content": listed} if entries else None}]
    messages = [{"role": "user", "content": "Where is the lighthouse?"}]
    return {
        "request": {"model": "keeper", "messages": messages, "temperature": 0.7},
        "response": {"model": "keeper", "choices": choices, "usage": {"prompt_tokens": 20}},
    }


def parse(path: Path) -> None:
    with path.open() as file:
        for line in file:
            json.loads(line)


def frame(path: Path) -> None:
    dk.read_log(path, progress=False).to_frame()


def peak(path: Path) -> int:
    tracemalloc.start()
    dk.read_log(path, progress=False)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


def run() -> None:
    columns = "`json.loads`", "the table", "ten times the lines", "a line", "memory a reply"
    c.table(f"{LINES:,} lines", "a reply of", *columns)
    with TemporaryDirectory() as folder:
        for case, shape in CASES.items():
            rng, few, many = random.Random(0), Path(folder, "few"), Path(folder, "many")
            lines = "".join(json.dumps(record(rng, *shape)) + "\n" for _ in range(LINES))
            few.write_text(lines)
            many.write_text(lines * 10)
            sides = {"loads": partial(parse, few), "few": partial(frame, few)}
            loads, own, tenfold = c.race(sides | {"many": partial(frame, many)}, 3).values()
            growth = (peak(many) - peak(few)) / (9 * LINES)
            sizes = f"{len(lines) // LINES:,} B", f"{growth:,.0f} B"
            times = c.ms(loads), f"{c.ms(own)}, {own / loads:.0f}×", f"{tenfold / own:.1f}×"
            c.row(case, *times, *sizes)
