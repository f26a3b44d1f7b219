"""What a sweep's rows can be summarised by. Each measure is a ratio of two sums over rows."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import infer_dtype, is_numeric_dtype

from decodekit.analysis.sweep.grid import setting_columns

_MOST_REFERENCES = 31  # self-BLEU compares a sample with at most this many others
DERIVED = ("logprob_per_token", "distinct_1", "distinct_2", "distinct_3", "self_bleu")
_NOT_MEASURES = {"cell", "prompt", "sample", "text", "logprob"}

Floats = NDArray[np.float64]


def require_columns(rows: pd.DataFrame, *names: str) -> None:
    for name in names:
        if name not in rows.columns:
            raise ValueError(f"The table has no {name!r} column. Pass rows from dk.sweep.")


def prompt_keys(rows: pd.DataFrame) -> "pd.Series[str]":
    """Each row's prompt as text. A chat is a list, which cannot be grouped by."""
    return rows["prompt"].map(repr)


def measures_in(rows: pd.DataFrame, keys: Sequence[str]) -> list[str]:
    """`keys` are the columns that the rows will be grouped by."""
    require_columns(rows, *keys, "prompt")
    if rows.empty:
        raise ValueError("The table has no rows to summarize.")
    # A metric of True and False is a column of objects if it failed in some rows.
    numeric = [
        n for n in rows.columns if is_numeric_dtype(rows[n]) or infer_dtype(rows[n]) == "boolean"
    ]
    others = {*_NOT_MEASURES, *keys, *setting_columns(rows)}
    return [*DERIVED, *(name for name in numeric if name not in others)]


def fractions(
    rows: pd.DataFrame, name: str, tokenize: str = "13a", keys: Sequence[str] = ("cell",)
) -> Floats:
    """[rows, 2]: each row's part of the numerator and of the denominator.

    Diversity is measured among the rows that share their prompt and their `keys`.
    """
    if name not in DERIVED:
        return _averaged(rows[name].to_numpy(float, na_value=np.nan))
    if name == "logprob_per_token":
        require_columns(rows, "logprob", "length")
        return rows[["logprob", "length"]].to_numpy(float)
    require_columns(rows, "text")
    from sacrebleu.metrics import BLEU

    bleu, result = BLEU(tokenize=tokenize, effective_order=True), np.zeros((len(rows), 2))
    texts = rows["text"].fillna("").astype(str).to_numpy()  # a CSV file reads "" back as NaN
    groups = rows.groupby([*keys, prompt_keys(rows).to_numpy()], sort=False, observed=True)
    for places in groups.indices.values():
        own = list(texts[places])
        if name == "self_bleu":
            result[places] = _averaged(np.array(_self_bleu(own, bleu)))
        else:
            result[places] = _distinct([bleu.tokenizer(t).split() for t in own], int(name[-1]))
    return result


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
    scores, count = [], min(len(texts) - 1, _MOST_REFERENCES)
    for place, text in enumerate(texts):
        others = [texts[(place + 1 + i) % len(texts)] for i in range(count)]
        # BLEU scores an empty text 0 even against itself, which would pass for variety.
        scores.append(100.0 if text in others else bleu.sentence_score(text, others).score)
    return scores
