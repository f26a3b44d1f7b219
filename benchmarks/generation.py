"""A whole generation against transformers' `generate`, with CTranslate2 as the fastest peer."""

from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import ctranslate2
import torch

from benchmarks import common as c

CASES = {
    "sampling": c.SAMPLING,
    "4 beams": {"num_beams": 4, "do_sample": False},
    "16 samples": c.SAMPLING | {"num_return_sequences": 16},
}


def peer(generator: Any, tokenizer: Any, settings: dict[str, Any]) -> None:
    options = {"beam_size": settings.get("num_beams", 1)}
    if settings["do_sample"]:
        options |= {"sampling_temperature": 0.8, "sampling_topk": 50, "sampling_topp": 0.9}
    generator.generate_batch(
        [tokenizer.tokenize(c.PROMPT)],
        min_length=32,
        max_length=32,
        num_hypotheses=settings.get("num_return_sequences", 1),
        include_prompt_in_result=False,
        **options,
    )


def run() -> None:
    sides = ("default backend", "ONNX backend", "CTranslate2, no trace")
    c.table("32 new tokens, float32, empty cache, full trace", "model", "", "`generate`", *sides)
    for name, rounds in ((c.DISTILGPT2, 7), (c.SMOL, 3)):
        with TemporaryDirectory() as folder:
            ctranslate2.converters.TransformersConverter(name).convert(
                folder, quantization="float32", force=True
            )
            generator = ctranslate2.Generator(
                folder, compute_type="float32", intra_threads=torch.get_num_threads()
            )
        for case, search in CASES.items():
            settings = search | c.LENGTH
            calls = (
                partial(c.cold, c.ours(name), c.PROMPT, **settings),
                partial(c.cold, c.ours(name, "onnx"), c.PROMPT, **settings),
                partial(peer, generator, c.theirs(name)[1], settings),
            )
            base = {"generate": partial(c.their_generate, name, c.PROMPT, **settings)}
            times = c.race(base | dict(zip(sides, calls, strict=True)), rounds)
            ratios = (c.versus(times["generate"], times[side]) for side in sides)
            c.row(name.partition("/")[2], case, c.ms(times["generate"]), *ratios)
