"""A sweep's rows reduced to one per cell: means, diversity and bootstrap intervals."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from decodekit.checks.values import SEED, Number, expect, one_of
from decodekit.config.options import OPTIONS

REFERENCES = 31  # self-BLEU compares a sample with at most this many others
_BLOCK = 2**16  # resampled rows held at a time
_NOT_MEASURES = {*OPTIONS, "preset", "cell", "prompt", "sample", "text", "logprob"}

Floats = NDArray[np.float64]


def summarize(
    rows: pd.DataFrame,
    by: str | Sequence[str] = "cell",
    *,
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
    tokenize: str = "13a",
) -> pd.DataFrame:
    """A row per cell, with each measure's mean and its interval (`_low`, `_high`).

    Diversity is measured among the samples of one prompt. `tokenize` is how sacrebleu splits
    text into words: "13a", "intl", "zh", "char" or "none".
    """
    from sacrebleu.metrics import BLEU

    keys = [by] if isinstance(by, str) else list(by)
    _check(rows, keys)
    tail = (1 - Number(0, 1, above=True)("confidence", confidence)) / 2
    resamples, seed = Number(1, 100_000, whole=True)("resamples", resamples), SEED("seed", seed)
    splitter = one_of("13a", "intl", "zh", "char", "none")("tokenize", tokenize)
    bleu = BLEU(tokenize=splitter, effective_order=True)
    rows = rows.reset_index(drop=True)
    numeric = rows.select_dtypes(["number", "bool"]).columns
    measures = [name for name in numeric if name not in _NOT_MEASURES and name not in keys]
    groups, records = rows.groupby(keys, sort=False, dropna=False, observed=True), []
    for labels, group in groups:
        # Prompts can be lists, which cannot be grouped by as they are.
        by_prompt = [part for _, part in group.groupby(group["prompt"].map(repr), sort=False)]
        parts = [_per_sample(part, measures, bleu) for part in by_prompt]
        values = np.concatenate([np.stack(list(part.values()), 1) for part in parts])
        sizes = np.array([len(part) for part in by_prompt])
        means = _ratios(values.sum(0))
        draws = _bootstrap(values, sizes, resamples, np.random.default_rng(seed))
        bounds = pd.DataFrame(draws).quantile([tail, 1 - tail]).to_numpy()
        record = dict(zip(keys, labels, strict=True)) | {"samples": len(group)}
        for name, mean, low, high in zip(parts[0], means, *bounds, strict=True):
            record |= {name: mean, f"{name}_low": low, f"{name}_high": high}
        records.append(record)
    return pd.DataFrame(records).set_index(keys)


def _check(rows: Any, keys: list[str]) -> None:
    expect(rows, pd.DataFrame, "the DataFrame from dk.sweep")
    for name in (*keys, "prompt", "text", "logprob", "length"):
        if name not in rows.columns:
            raise ValueError(f"The table has no {name!r} column. Pass rows from dk.sweep.")
    if rows.empty:
        raise ValueError("The table has no rows to summarize.")


def _per_sample(rows: pd.DataFrame, measures: list[str], bleu: Any) -> dict[str, Floats]:
    """Each measure of one prompt's rows as [rows, 2], so that its summary is a ratio of sums."""
    texts = rows["text"].fillna("").astype(str).tolist()  # a CSV file reads "" back as NaN
    words = [bleu.tokenizer(text).split() for text in texts]
    return {
        "logprob_per_token": rows[["logprob", "length"]].to_numpy(float),
        **{f"distinct_{n}": _distinct(words, n) for n in (1, 2, 3)},
        "self_bleu": _averaged(np.array(_self_bleu(texts, bleu))),
        **{name: _averaged(rows[name].to_numpy(float, na_value=np.nan)) for name in measures},
    }


def _averaged(values: Floats) -> Floats:
    known = ~np.isnan(values)
    return np.stack([np.where(known, values, 0), known], 1)


def _distinct(texts: list[list[str]], n: int) -> Floats:
    """Each text's share of the distinct n-grams, and its number of n-grams."""
    grams = [[tuple(words[i : i + n]) for i in range(len(words) - n + 1)] for words in texts]
    counts = Counter(gram for own in grams for gram in own)
    return np.array([(sum(1 / counts[gram] for gram in own), len(own)) for own in grams], float)


def _self_bleu(texts: list[str], bleu: Any) -> list[float]:
    if len(texts) == 1:
        return [np.nan]
    scores, count = [], min(len(texts) - 1, REFERENCES)
    for place, text in enumerate(texts):
        others = [texts[(place + 1 + i) % len(texts)] for i in range(count)]
        # BLEU scores an empty text 0 even against itself, which would pass for variety.
        scores.append(100.0 if text in others else bleu.sentence_score(text, others).score)
    return scores


def _bootstrap(values: Floats, sizes: Any, resamples: int, rng: np.random.Generator) -> Floats:
    """Draw prompts, then samples of each. `values` is [rows, measures, 2], prompt after prompt."""
    starts, width, draws = sizes.cumsum() - sizes, sizes.max(), []
    padded = np.concatenate([values, np.zeros_like(values[:1])])
    block = max(_BLOCK // (len(sizes) * width), 1)
    for done in range(0, resamples, block):
        prompts = rng.integers(len(sizes), size=(min(block, resamples - done), len(sizes), 1))
        drawn = starts[prompts] + rng.integers(sizes[prompts], size=(*prompts.shape[:2], width))
        drawn = np.where(np.arange(width) < sizes[prompts], drawn, -1)  # [block, prompts, width]
        draws.append(_ratios(padded[drawn].sum((1, 2))))
    return np.concatenate(draws)


def _ratios(sums: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        return sums[..., 0] / sums[..., 1]
