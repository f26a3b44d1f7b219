"""A report's five figures from a table of steps, and their intervals over prompts."""

import math

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from decodekit.analysis.intervals import independent_trials, wilson

FIGURES = ("kl", "kl_p99", "top1", "perplexity_ratio", "changed")
_RESAMPLES = 1000
_HUGE = 1e200  # stands for an infinite divergence, which would turn differences into NaN


def figures_of(steps: pd.DataFrame) -> dict[str, float]:
    """A step that is not known to differ counts as the same, which makes a rate a bound."""
    agree, changed = _rates(steps)
    values = (
        steps.kl.mean(),
        _unclipped(np.quantile(steps.kl.clip(upper=_HUGE), 0.99)),
        agree.mean(),
        _exp(steps.loss.mean()),
        changed.mean(),
    )
    return dict(zip(FIGURES, map(float, values), strict=True))


def intervals(
    steps: pd.DataFrame, prompts: NDArray[np.int64], confidence: float
) -> dict[str, tuple[float, float]]:
    """`prompts` numbers each step's prompt. Rates get Wilson's interval, others a bootstrap."""
    counts = np.bincount(prompts).astype(float)
    if len(counts) < 2:
        return dict.fromkeys(FIGURES, (math.nan, math.nan))
    found = {}
    for name, outcomes in zip(("top1", "changed"), _rates(steps), strict=True):
        trials = independent_trials(np.bincount(prompts, outcomes).astype(float), counts)
        found[name] = wilson(outcomes.mean() * trials, trials, confidence)
    kl, loss = (column.clip(-_HUGE, _HUGE).to_numpy() for column in (steps.kl, steps.loss))
    sums = np.stack([np.bincount(prompts, x) for x in (kl, np.nan_to_num(loss), ~np.isnan(loss))])
    top = np.argsort(-kl)[: max(len(kl) // 10, 1000)]  # a resample's 99th percentile is among these
    rng, draws = np.random.default_rng(0), []
    for _ in range(_RESAMPLES):
        weights = np.bincount(rng.integers(len(counts), size=len(counts)), minlength=len(counts))
        (total, lost, known), size = sums @ weights, counts @ weights
        above = np.searchsorted(weights[prompts[top]].cumsum(), 0.01 * size, side="right")
        draws.append((total / size, kl[top[min(above, len(top) - 1)]], lost / max(known, 1)))
    tail = (1 - confidence) / 2
    mean, p99, ratio = np.quantile(draws, [tail, 1 - tail], axis=0).T
    for name, (low, high) in (("kl", mean), ("kl_p99", p99)):
        found[name] = _unclipped(low), _unclipped(high)
    return found | {"perplexity_ratio": (_exp(ratio[0]), _exp(ratio[1]))}


def _rates(steps: pd.DataFrame) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    return steps.same_top.fillna(1).to_numpy(), steps.changed.fillna(0).to_numpy()


def _unclipped(kl: float) -> float:
    return math.inf if kl > _HUGE**0.5 else float(kl)


def _exp(nats: float) -> float:
    return math.inf if nats > 700 else math.exp(nats)
