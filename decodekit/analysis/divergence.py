"""The KL divergence between two rows, and what its size means."""

import math

import torch
from torch import Tensor

from decodekit.results.row import Row

_UNDERFLOW = -104.0  # a server reports any lower log-probability as that of 0
_SUM_ERROR = 3e-4  # of a softmax that adds up a vocabulary in float32, one entry at a time
# A mean divergence, and what usually causes one below it.
_SIZES = (
    (0.001, "tiny, about what 16-bit arithmetic costs"),
    (0.01, "small, about what 8-bit weights cost"),
    (0.1, "moderate, about what 5 or 6 bits cost"),
    (0.6, "large, about what 4 bits or a fine-tune cost"),
)


def size_in_words(kl: float) -> str:
    sizes = (words for most, words in _SIZES if kl < most)
    return next(sizes, "very large, as between two models, or with a broken one")


def kl_divergence(a: Row, b: Row) -> float:
    """KL(a ‖ b) in nats. With partial rows it is a lower bound, and never NaN.

    The tokens that either row leaves out are merged into one, which can only lower the figure.
    A token that one row lists far above the other row's ceiling must differ, and adds to it.
    """
    if not (a.entries and b.entries):
        return 0.0
    (log_p, most_p), (log_q, most_q) = _logprobs(a), _logprobs(b)
    if a.is_whole and b.is_whole:
        return max(_summed(log_p, log_q), 0.0)
    both = ~(log_p.isnan() | log_q.isnan())
    rest_p, rest_q = (max(1 - float(x[both].exp().sum()), 0.0) for x in (log_p, log_q))
    # Rounding in a server's softmax scales all its probabilities alike, so that is taken out.
    nearest = min(max(rest_p, rest_q - _SUM_ERROR), rest_q + _SUM_ERROR)
    if max(nearest, rest_q) < 0.5:
        log_q, rest_q = log_q + math.log((1 - nearest) / (1 - rest_q)), nearest
    kl = _summed(log_p[both], log_q[both])
    if not (rest_p and rest_q):
        return max(kl, 0.0)
    ratio = math.log(rest_p / rest_q)
    # Were the rest in this ratio throughout, these tokens would be past the other row's ceiling.
    high_p, high_q = log_p[log_q.isnan()], log_q[log_p.isnan()] + ratio
    high_p, high_q = high_p[high_p > most_q + ratio], high_q[high_q > most_p]
    p = torch.cat([high_p, torch.full_like(high_q, most_p)])
    q = torch.cat([torch.full_like(high_p, most_q + ratio), high_q])
    forced = _summed(p, q) + float((q.exp() - p.exp()).sum())
    return max(kl + rest_p * ratio + forced, 0.0)


def _summed(log_p: Tensor, log_q: Tensor) -> float:
    """A row with a NaN has no distribution, which is as far off as a row can be."""
    total = float((log_p.exp() * (log_p - log_q)).where(log_p != -math.inf, 0).sum())
    return math.inf if math.isnan(total) else total


def _logprobs(row: Row) -> tuple[Tensor, float]:
    """The log-probabilities, with NaN for unlisted tokens, and an upper bound on those."""
    total = row.normaliser()
    logprobs = row.scores().cpu().double() - total
    if not row.is_whole:
        logprobs = logprobs.clamp(min=_UNDERFLOW)
    return logprobs, min(max(row.ceiling - total, _UNDERFLOW), 0.0)
