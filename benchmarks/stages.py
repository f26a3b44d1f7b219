"""The stages and the draw for one row, against transformers' processors and `multinomial`."""

from itertools import product

import torch
import transformers as tf
from torch import Tensor

import decodekit as dk
from benchmarks import common as c
from decodekit.config.plan import make_plan
from decodekit.results.distributions import run_stages
from decodekit.search.sampling import draw
from decodekit.tokens.prefix import Prefix, Prompt
from decodekit.tokens.vocabulary import Vocabulary

FILTERS = {"top-k 50, top-p 0.9": 50, "top-p 0.9": 0}
STEPS = 32


def rows(size: int, shape: str) -> list[Tensor]:
    """Peaked rows are distilgpt2's own, padded with shuffled copies of their lower half."""
    generator = torch.Generator().manual_seed(0)
    if shape == "flat":
        return list(torch.randn(STEPS, 1, size, generator=generator) / 2)
    trace = c.cold(c.ours(c.DISTILGPT2), c.PROMPT, **c.SAMPLING, max_new_tokens=STEPS)
    real = torch.cat([step.logits for step in trace.steps])
    tail = real.sort().values[:, : real.shape[1] // 2]
    extra = torch.randint(tail.shape[1], (size - real.shape[1],), generator=generator)
    return list(torch.cat([real, tail[:, extra]], 1)[:, None])


def compare(logits: list[Tensor], top_k: int) -> tuple[float, float, float]:
    """Seconds per row on each side, and the most probability on which they disagree."""
    warpers = [tf.TemperatureLogitsWarper(0.8), *([tf.TopKLogitsWarper(top_k)] if top_k else [])]
    processors = tf.LogitsProcessorList([*warpers, tf.TopPLogitsWarper(0.9)])
    settings = dk.Settings(temperature=0.8, top_k=top_k, top_p=0.9)
    stages = make_plan(settings, Vocabulary(logits[0].shape[-1]), 1).stages
    ids = torch.zeros(1, 1, dtype=torch.long)
    history = dk.History((Prefix.root(Prompt((0,))),), (0,), 0, ids.device)
    times = c.race(
        {
            "theirs": lambda: [int(processors(ids, x).softmax(-1).multinomial(1)) for x in logits],
            "ours": lambda: [draw(run_stages(stages, x, history)[-1], 0, (0,), 0) for x in logits],
        }
    )
    moved = (
        (processors(ids, x).softmax(-1) - run_stages(stages, x, history)[-1].softmax(-1)).abs()
        for x in logits
    )
    worst = max(float(change.sum()) / 2 for change in moved)
    return times["theirs"] / len(logits), times["ours"] / len(logits), worst


def run() -> None:
    columns = ("tokens", "shape", "filters", "transformers", "decodekit", "largest difference")
    c.table("Stages and draw, per step, at temperature 0.8", *columns)
    for size, shape, name in product((50_257, 151_936), ("peaked", "flat"), FILTERS):
        theirs, ours, worst = compare(rows(size, shape), FILTERS[name])
        c.row(f"{size:,}", shape, name, c.ms(theirs), c.versus(theirs, ours), f"{worst:.0e}")
