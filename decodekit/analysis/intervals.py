"""Intervals for a rate."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray


def wilson(hits: float, count: float, confidence: float = 0.95) -> tuple[float, float]:
    """Wilson's score interval, which keeps a width when all trials agree."""
    if not count or confidence >= 1:
        return 0.0, 1.0
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    middle, scale = hits + z**2 / 2, count + z**2
    half = z * math.sqrt(hits * (count - hits) / count + z**2 / 4)
    low = (middle - half) / scale if hits else 0.0
    return low, (middle + half) / scale if hits < count else 1.0


def independent_trials(hits: NDArray[np.float64], counts: NDArray[np.float64]) -> float:
    """The effective sample size, from each prompt's hits and trials (Kish's design effect).

    The more alike one prompt's outcomes are, the nearer it is to the number of prompts. If all
    outcomes agree, their correlation cannot be estimated, so each prompt counts once.
    """
    hits, counts = hits[counts > 0], counts[counts > 0]
    prompts, total = len(counts), counts.sum()
    if prompts < 2:
        return float(total)
    rate = hits.sum() / total
    if rate in (0, 1):
        return prompts
    variance = prompts / (prompts - 1) * np.square(hits - rate * counts).sum() / total**2
    return float(np.clip(rate * (1 - rate) / max(variance, 1e-300), prompts, total))
