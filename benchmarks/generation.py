"""A whole generation against transformers' `generate`."""

from functools import partial

from benchmarks import common as c

CASES = {
    "sampling": c.SAMPLING,
    "4 beams": {"num_beams": 4, "do_sample": False},
    "16 samples": c.SAMPLING | {"num_return_sequences": 16},
}


def run() -> None:
    columns = ("model", "", "`generate`", "default backend", "ONNX backend")
    c.table("32 new tokens, float32, empty cache, full trace", *columns)
    for name, rounds in ((c.DISTILGPT2, 7), (c.SMOL, 3)):
        for case, search in CASES.items():
            settings = search | c.LENGTH
            sides = {
                "generate": partial(c.their_generate, name, c.PROMPT, **settings),
                "torch": partial(c.cold, c.ours(name), c.PROMPT, **settings),
                "onnx": partial(c.cold, c.ours(name, "onnx"), c.PROMPT, **settings),
            }
            base, *times = c.race(sides, rounds).values()
            c.row(name.partition("/")[2], case, c.ms(base), *(c.versus(base, t) for t in times))
