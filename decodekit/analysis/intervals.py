"""Intervals for a rate."""

import math
from statistics import NormalDist


def wilson(hits: float, count: float, confidence: float = 0.95) -> tuple[float, float]:
    """Wilson's score interval, which keeps a width when all trials agree."""
    if not count or confidence >= 1:
        return 0.0, 1.0
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    middle, scale = hits + z**2 / 2, count + z**2
    half = z * math.sqrt(hits * (count - hits) / count + z**2 / 4)
    low = (middle - half) / scale if hits else 0.0
    return low, (middle + half) / scale if hits < count else 1.0
