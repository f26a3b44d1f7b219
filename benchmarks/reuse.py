"""What is read again, and what long prompts and large vocabularies cost. The weights are random."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
import transformers as tf

import decodekit as dk
from benchmarks import common as c
from benchmarks.memory import in_new_process, peak_mib
from decodekit_widgets import explore

PROMPT, PREFIXES, WIDE = 2_000, 400, 262_144
_SHAPE = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2**15}
_SHAPE |= {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
KINDS = {
    "full attention": tf.LlamaConfig,
    "a window of 512": partial(tf.MistralConfig, sliding_window=512),
    "a window of 4,096": partial(tf.MistralConfig, sliding_window=4096),
    "hybrid": partial(tf.Lfm2Config, layer_types=["conv", "full_attention"]),
}
BEFORE = ("fresh", "after one with the same first token", "batched with a short one")


def built(kind: str, dtype: torch.dtype = torch.float32) -> Any:
    torch.manual_seed(0)
    return dk.load(tf.AutoModelForCausalLM.from_config(KINDS[kind](**_SHAPE), dtype=dtype).eval())


def words(count: int, seed: int = 0) -> list[int]:
    return [1, *random.Random(seed).choices(range(3, 512), k=count - 1)]


@contextmanager
def counted() -> Iterator[list[int]]:
    """The tokens of each pass. Counting with a hook would switch off the caches."""
    passes, embed = [], torch.nn.functional.embedding

    def counting(ids: torch.Tensor, *arguments: Any) -> torch.Tensor:
        passes.append(ids.numel())
        return embed(ids, *arguments)

    with patch.object(torch.nn.functional, "embedding", counting):
        yield passes


def _reading() -> None:
    columns = ("futures: tokens", "÷ prompt and prefixes", "passes", "a fork", "a new turn")
    c.table(f"Tokens read, after a prompt of {PROMPT:,}", "layers", "", *columns)
    for kind in KINDS:
        for dtype in (torch.float32, torch.bfloat16):
            model = built(kind, dtype)
            with counted() as passes:
                tree = dk.futures(model, words(PROMPT), 10_000, PREFIXES, max_new_tokens=8)
            first = dk.generate(model, words(PROMPT), seed=0, max_new_tokens=16, min_new_tokens=16)
            dk.generate(model, words(PROMPT, seed=1), max_new_tokens=16)
            with counted() as fork:
                first.fork(8, 3 + (first.token_ids[8] == 3))
            with counted() as turn:
                dk.generate(model, words(PROMPT) + first.token_ids + words(20), max_new_tokens=1)
            share = sum(passes) / (PROMPT + len(tree.expanded) - 1)
            cells = f"{sum(passes):,}", f"{share:.2f}", len(passes), sum(fork), f"{sum(turn):,}"
            c.row(kind, model.dtype, *cells)


def growth(length: int, before: str) -> float:
    """The MiB by which a long prompt raises this process's peak memory."""
    model = built("full attention")
    dk.generate(model, words(20, seed=1), max_new_tokens=2)
    if before == BEFORE[0]:
        model.clear_cache()
    start = peak_mib()
    prompts = [words(length), *[words(5, seed=2)] * (before == BEFORE[2])]
    dk.generate_batch(model, prompts, max_new_tokens=2)
    return peak_mib() - start


def _memory() -> None:
    c.table("Growth of the process for a long prompt, in MiB", "tokens", *BEFORE)
    for length in (8_000, 32_000):
        peaks = (in_new_process("benchmarks.reuse", length, before) for before in BEFORE)
        c.row(f"{length:,}", *peaks)


def _bands() -> None:
    columns = ("the text", "its bands", "ratio", "longest piece")
    c.table(f"200 tokens at top-p 0.9, from a table of {WIDE:,} logits a row", "rows", *columns)
    rows = torch.randn(200, WIDE, generator=torch.Generator().manual_seed(0))
    for shape in ("flat", "one token dominates"):
        if shape != "flat":
            rows[range(200), range(200)] = 25
        model, start = dk.FunctionModel(lambda ids: rows[len(ids) - 1], WIDE), perf_counter()
        explorer = explore(model, [1], top_p=0.9, max_new_tokens=200, seed=0, look_ahead=False)
        explorer.wait()
        worker, text, pieces = explorer._session.worker, perf_counter() - start, []
        with patch.object(worker, "_step", c.timed(worker._step, pieces)):
            explorer.wait(bands=True)
        bands = perf_counter() - start - text
        c.row(shape, c.ms(text), c.ms(bands), f"{bands / text:.2f}", c.ms(max(pieces)))
        explorer.close()


def run() -> None:
    _reading()
    _memory()
    _bands()


if __name__ == "__main__":
    print(f"{growth(int(sys.argv[1]), sys.argv[2]):,.0f}")
