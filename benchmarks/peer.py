"""llama-server and CTranslate2, the fastest peers, which record nothing.

Each has a process of its own: side by side, two engines' threads slow each other down.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers.utils import logging

import decodekit as dk
from benchmarks import common as c
from benchmarks.generation import CASES


@cache
def converted(name: str, threads: int) -> Any:
    import ctranslate2

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with TemporaryDirectory() as folder:
        converter = ctranslate2.converters.TransformersConverter(name)
        with ThreadPoolExecutor() as pool:  # torch's helper threads end with this one
            pool.submit(converter.convert, folder, quantization="float32", force=True).result()
        return ctranslate2.Generator(folder, compute_type="float32", intra_threads=threads)


def peer(name: str, threads: int, tokens: list[str], settings: dict[str, Any]) -> None:
    options = {"beam_size": settings.get("num_beams", 1)}
    if settings["do_sample"]:
        options |= {"sampling_temperature": 0.8, "sampling_topk": 50, "sampling_topp": 0.9}
    converted(name, threads).generate_batch(
        [tokens],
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
    c.row(engine, c.short(name), case, c.ms(base), *(c.versus(base, t) for t in times))


def run() -> None:
    columns = ("`generate`", "default backend", "the peer")
    c.table("Peers in float32, with no trace", "peer", "model", "", *columns)
    llama_server()
    for name in (c.DISTILGPT2, c.SMOL):
        run_peer = partial(
            peer, name, torch.get_num_threads(), c.theirs(name)[1].tokenize(c.PROMPT)
        )
        with get_context("spawn").Pool(1) as process:
            for case, search in CASES.items():
                sides = {
                    "generate": partial(c.their_generate, name, c.PROMPT, **search | c.LENGTH),
                    "ours": partial(c.cold, c.ours(name), c.PROMPT, **search | c.LENGTH),
                    "peer": partial(process.apply, run_peer, [search]),
                }
                report("CTranslate2", name, case, sides)
