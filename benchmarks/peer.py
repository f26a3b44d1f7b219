"""CTranslate2, the fastest peer, which records nothing.

It runs last: its threads change how torch's wait, and with that every later timing.
"""

from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import ctranslate2
import torch

from benchmarks import common as c
from benchmarks.generation import CASES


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
    c.table("CTranslate2 in float32, with no trace", "model", "", "`generate`", "CTranslate2")
    for name in (c.DISTILGPT2, c.SMOL):
        with TemporaryDirectory() as folder:
            converter = ctranslate2.converters.TransformersConverter(name)
            converter.convert(folder, quantization="float32", force=True)
            generator = ctranslate2.Generator(
                folder, compute_type="float32", intra_threads=torch.get_num_threads()
            )
        for case, search in CASES.items():
            sides = {
                "generate": partial(c.their_generate, name, c.PROMPT, **search | c.LENGTH),
                "peer": partial(peer, generator, c.theirs(name)[1], search),
            }
            base, seconds = c.race(sides, 3).values()
            c.row(name.partition("/")[2], case, c.ms(base), c.versus(base, seconds))
