"""llama-server and CTranslate2, the fastest peers, which record nothing.

They run last: CTranslate2's threads change how torch's wait, and with that every later timing.
"""

from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import ctranslate2
import torch

import decodekit as dk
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


def llama_server() -> None:
    """Its own sampling, on as many threads as torch has. It has no beam search."""
    if not (servers := c.llama_servers()):
        return
    settings = c.SAMPLING | c.LENGTH
    request = {name: settings[name] for name in ("temperature", "top_k", "top_p")}
    request |= {"prompt": c.PROMPT, "n_predict": 32, "ignore_eos": True, "cache_prompt": False}
    with servers.running("-t", str(torch.get_num_threads())) as url:
        sides = {
            "generate": partial(c.their_generate, c.SMOL, c.PROMPT, **settings),
            "ours": partial(c.cold, c.ours(c.SMOL), c.PROMPT, **settings),
            "peer": partial(dk.connect(url).client.call, "/completion", request),
        }
        report("llama-server", c.SMOL, "sampling", sides)


def report(engine: str, name: str, case: str, sides: dict[str, Any]) -> None:
    base, *times = c.race(sides, 3).values()
    c.row(engine, name.partition("/")[2], case, c.ms(base), *(c.versus(base, t) for t in times))


def run() -> None:
    columns = ("`generate`", "default backend", "the peer")
    c.table("Peers in float32, with no trace", "peer", "model", "", *columns)
    llama_server()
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
                "ours": partial(c.cold, c.ours(name), c.PROMPT, **search | c.LENGTH),
                "peer": partial(peer, generator, c.theirs(name)[1], search),
            }
            report("CTranslate2", name, case, sides)
