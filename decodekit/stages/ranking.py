"""Find a filter's cut without sorting the whole vocabulary."""

import math
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

from decodekit.stages.base import REMOVED, Ranking, Shortlist

Ties = Literal["all", "low", "high"]  # which ids survive when equal keys straddle a cut

_FIRST_LOOK = 128
_SHORT = 16  # a shortlist is this many times shorter than the vocabulary, at least


def only(kept: Ranking, like: Tensor, shortlist: Shortlist) -> Tensor:
    """Scores in which all but these tokens are removed."""
    scores = torch.full_like(like, REMOVED).scatter_(-1, kept.ids, kept.values)
    if scores.is_cpu and kept.ids.shape[-1] < scores.shape[-1] // _SHORT:
        shortlist.note(scores, kept)
    return scores


def top(keys: Tensor, n: int) -> Ranking:
    """`topk`, up to several times faster on a CPU."""
    size = keys.shape[-1]
    depth = math.isqrt(size // n)
    if keys.is_cpu and n > size // 4 > _FIRST_LOOK:  # NumPy's sort is vectorised, unlike torch's
        ids = torch.from_numpy(keys.numpy().argsort()[:, -n:]).flip(-1)  # NaN first, as in topk
        return Ranking(keys.gather(-1, ids), ids)
    if depth < 8 or not keys.is_cpu:
        return Ranking(*keys.topk(min(n, size)))
    # Fold each row into columns. The n best keys lie in the n columns with the best maxima,
    # and a maximum is one vectorised pass.
    starts, rest = _folds(size, depth)
    maxima = keys.narrow(1, 0, size - len(rest)).view(len(keys), depth, -1).amax(1)
    columns = maxima.topk(n, sorted=False).indices
    ids = torch.cat([(columns.unsqueeze(1) + starts).flatten(1), rest.expand(len(keys), -1)], 1)
    values, places = keys.gather(-1, ids).topk(n)
    return Ranking(values, ids.gather(-1, places))


@lru_cache(maxsize=256)
def _folds(size: int, depth: int) -> tuple[Tensor, Tensor]:
    """The id at which each fold starts [depth, 1], and the ids after the last fold."""
    width = size // depth
    return torch.arange(depth)[:, None] * width, torch.arange(depth * width, size)


def leading(
    keys: Tensor, scores: Tensor, mass: float, at_least: int, known: Ranking | None = None
) -> tuple[Ranking, Tensor, Tensor | float]:
    """The highest keys, their probabilities [rows, n], and the probability of the rest.

    n is large enough to hold more than `mass`, and `at_least` tokens, with one to spare.
    `known` is the shortlist of the keys, if they are the scores.
    """
    if known and at_least < known.ids.shape[-1]:
        return known, known.values.softmax(-1), 0.0
    size, n = keys.shape[-1], max(_FIRST_LOOK, at_least + 1)
    # An accelerator sorts faster than it answers the host.
    ranking = top(keys, n if keys.is_cpu and n < size // 4 else size)
    if ranking.ids.shape[-1] == size or ranking.values.select(1, -1).max().item() == REMOVED:
        return ranking, scores.gather(-1, ranking.ids).softmax(-1), 0.0
    probs = scores.softmax(-1)
    head = probs.gather(-1, ranking.ids)
    if head[:, :-1].sum(-1).min().item() > mass + 1e-6:
        return ranking, head, probs.sum(-1, keepdim=True) - head.sum(-1, keepdim=True)
    ranking = top(keys, size)
    return ranking, probs.gather(-1, ranking.ids), 0.0


def keep_first(
    scores: Tensor, ranking: Ranking, count: Tensor, ties: Ties, shortlist: Shortlist
) -> Tensor:
    """Only each row's `count` [rows, 1] highest scores stay."""
    values, ids = ranking
    if scores.is_cpu and ids.shape[-1] < scores.shape[-1]:
        rows = zip(values.tolist(), count.tolist(), strict=True)
        edges = [row[n - 1 : n + 1] for row, (n,) in rows]  # the last kept, and the first not
        if all(edge[0] > edge[-1] or edge[0] == REMOVED for edge in edges):  # no tie to settle
            kept = values.masked_fill(torch.arange(ids.shape[-1]) >= count, REMOVED)
            return only(Ranking(kept, ids), scores, shortlist)
    return drop(scores, beyond(scores, values, count, ties))


def beyond(keys: Tensor, ranked: Tensor, count: Tensor | int, ties: Ties) -> Tensor:
    """A mask [rows, vocabulary] of all but each row's `count` [rows, 1] highest keys."""
    last = ranked.shape[-1] - 1
    count = torch.as_tensor(count, device=keys.device).expand(len(keys), 1)
    cut = ranked.gather(-1, (count - 1).clamp(0, last))
    if ties == "all":
        return keys < cut
    following = ranked.gather(-1, count.clamp(max=last))
    if keys.is_cpu and not ((following == cut) & (cut > REMOVED)).any():
        return keys < cut
    tied = keys == cut
    room = count - (ranked > cut).sum(-1, keepdim=True)
    place = tied.cumsum(-1) if ties == "low" else tied.flip(-1).cumsum(-1).flip(-1)
    return (keys < cut) | (tied & (place > room))


def drop(scores: Tensor, unwanted: Tensor, min_keep: int = 0) -> Tensor:
    """Remove the unwanted tokens, but for the best `min_keep` and their ties."""
    if min_keep == 1:
        unwanted = unwanted & (scores < scores.amax(-1, keepdim=True))
    elif min_keep:
        unwanted = unwanted & (scores < top(scores, min_keep).values[:, -1:])
    return torch.where(unwanted, REMOVED, scores)


def entropy(scores: Tensor) -> Tensor:
    """[rows, 1], in nats."""
    logprobs = scores.log_softmax(-1)
    return -(logprobs.exp() * logprobs).nansum(-1, keepdim=True)
