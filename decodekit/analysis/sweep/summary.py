"""A sweep's rows reduced to one per cell: means, diversity and bootstrap intervals."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from decodekit.analysis.intervals import independent_trials, wilson
from decodekit.analysis.sweep.grid import is_nan, setting_columns
from decodekit.analysis.sweep.measures import (
    Floats,
    fractions,
    measures_in,
    prompt_keys,
    require_columns,
)
from decodekit.checks.values import SEED, Number, expect, one_of, plain, several, strings, unknown
from decodekit.config.presets import PRESETS

_BLOCK = 2**16  # resampled rows held at a time


def summarize(
    rows: pd.DataFrame,
    by: str | Sequence[str] = "cell",
    *,
    baseline: Any = None,
    measures: Sequence[str] | None = None,
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
    tokenize: str = "13a",
) -> pd.DataFrame:
    """A row per cell, with each measure's mean and its interval (`_low`, `_high`).

    With a `baseline` cell, `_diff` is the difference from it, paired by prompt and seed.
    `measures` keeps only some of them.
    Diversity is measured among the samples of one prompt. `tokenize` is how sacrebleu splits
    text into words: "13a", "intl", "zh", "char" or "none".
    """
    keys = list(several("by", by))
    expect(rows, pd.DataFrame, "the DataFrame from dk.sweep")
    known = measures_in(rows, keys)
    measures = known if measures is None else list(strings("measures", measures))
    if not (keys and measures):
        raise ValueError("Give at least one column to group by, and at least one measure.")
    for name in measures:
        if name not in known:
            raise unknown("measure", name, known)
    tail = (1 - Number(0, 1, above=True)("confidence", confidence)) / 2
    resamples, seed = Number(1, 100_000, whole=True)("resamples", resamples), SEED("seed", seed)
    splitter = one_of("13a", "intl", "zh", "char", "none")("tokenize", tokenize)
    rows = rows.reset_index(drop=True)
    rates = [name for name in measures if name in rows and infer_dtype(rows[name]) == "boolean"]
    groups = dict(list(rows.groupby(keys, sort=False, dropna=False, observed=True)))
    measured = {labels: _measure(group, measures, splitter) for labels, group in groups.items()}
    base = None if baseline is None else measured[_find(baseline, list(groups), rows)]

    def estimate(values: Floats, prompts: pd.Index, combine: Any) -> Iterable[tuple[float, ...]]:
        sizes = prompts.value_counts(sort=False).to_numpy()
        draws = _bootstrap(values, sizes, resamples, np.random.default_rng(seed))
        bounds = pd.DataFrame(combine(draws)).quantile([tail, 1 - tail]).to_numpy()
        return zip(combine(_ratios(values.sum(0))), *bounds, strict=True)

    records = []
    for labels, own in measured.items():
        means = estimate(own.values, own.pairs.get_level_values(0), lambda ratios: ratios)
        figures = dict(zip(own.names, means, strict=True))
        for name in rates:
            outcomes = own.values[:, own.names.index(name)]
            by_prompt = (
                pd.DataFrame(outcomes).groupby(own.pairs.get_level_values(0)).sum().to_numpy()
            )
            trials = independent_trials(*(by_prompt / _repeats(groups[labels])).T)
            rate = figures[name][0]
            figures[name] = rate, *wilson(rate * trials, trials, 1 - 2 * tail)
        if base and (shared := own.pairs.isin(base.pairs)).any():
            others = base.values[base.pairs.get_indexer(own.pairs[shared])]
            both = np.concatenate([own.values[shared], others], 1)
            changes = estimate(both, own.pairs[shared].get_level_values(0), _first_less_second)
            figures |= zip((f"{name}_diff" for name in own.names), changes, strict=True)
        record = dict(zip(keys, labels, strict=True)) | {"samples": len(own.pairs)}
        for name, (mean, low, high) in figures.items():
            record |= {name: mean, f"{name}_low": low, f"{name}_high": high}
        records.append(record)
    summary = pd.DataFrame(records).set_index(keys)
    summary.attrs["settings"] = dict(
        zip(summary.index, map(_settings, groups.values()), strict=True)
    )
    return summary


class _Measured(NamedTuple):
    names: list[str]
    values: Floats  # [rows, measures, 2], prompt after prompt
    pairs: pd.MultiIndex  # each row's prompt and seed, and a count that tells repeats apart


def _measure(rows: pd.DataFrame, measures: list[str], tokenize: str) -> _Measured:
    rows = rows.assign(prompt=prompt_keys(rows), seed=rows.get("seed", 0))
    rows = pd.concat([part for _, part in rows.groupby("prompt", sort=False)])
    values = np.stack([fractions(rows, name, tokenize, ()) for name in measures], 1)
    pairs = [rows["prompt"], rows["seed"], rows.groupby(["prompt", "seed"]).cumcount()]
    return _Measured(measures, values, pd.MultiIndex.from_arrays(pairs))


def _find(baseline: Any, labels: list[Any], rows: pd.DataFrame) -> Any:
    require_columns(rows, "seed")
    wanted = tuple(baseline) if isinstance(baseline, tuple | list) else (baseline,)
    if wanted not in labels:
        raise unknown("baseline", baseline, (", ".join(map(str, label)) for label in labels))
    return wanted


def _repeats(rows: pd.DataFrame) -> float:
    """How many rows each outcome fills: a greedy or beam cell has one for each prompt."""
    first = dict(rows.iloc[0].dropna())
    values = {**PRESETS.get(first.get("preset"), PRESETS[None]).defaults, **first}
    sampling = values.get("do_sample", values.get("num_beams", 1) == 1)
    fixed = not sampling or values.get("temperature") == 0 or values.get("top_k") == 1
    if not fixed or "text" not in rows:
        return 1
    outcomes = len({*zip(prompt_keys(rows), rows["text"].fillna(""), strict=True)})
    return len(rows) / outcomes if outcomes == prompt_keys(rows).nunique() else 1


def _first_less_second(ratios: Floats) -> Floats:
    return np.subtract(*np.split(ratios, 2, -1))


def _settings(rows: pd.DataFrame) -> dict[str, Any]:
    """Those that all the rows share, by which a plot joins cells into curves."""
    names = (name for name in setting_columns(rows) if name != "seed")
    shared = {
        name: plain(rows[name].iloc[0]) for name in names if rows[name].map(repr).nunique() == 1
    }
    if isinstance(stages := shared.get("stages"), list | tuple):  # their numbers have columns
        shared["stages"] = [stage.name for stage in stages]
    shared = {name: v for name, v in shared.items() if not is_nan(v)}
    return {name: v if isinstance(v, int | float) else repr(v) for name, v in shared.items()}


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
