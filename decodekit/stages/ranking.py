"""Find a filter's cut without sorting the whole vocabulary."""

from typing import Literal

import torch
from torch import Tensor

from decodekit.stages.base import REMOVED

Ties = Literal["all", "low", "high"]  # which ids survive when equal keys straddle a cut

_FIRST_LOOK, _SECOND_LOOK = 128, 8192


def leading(keys: Tensor, probs: Tensor, mass: float, at_least: int) -> tuple[Tensor, Tensor]:
    """The highest keys in descending order, with their probabilities: [rows, n] each.

    n is large enough to hold more than `mass`, and `at_least` tokens, with one to spare.
    """
    size, n = keys.shape[-1], max(_FIRST_LOOK, at_least + 1)
    # An accelerator sorts faster than it answers the host.
    while keys.is_cpu and n < size // 4:
        ranked, ids = keys.topk(n)
        head = probs.gather(-1, ids)
        missing = mass + 1e-6 - head[:, :-1].sum(-1)
        if missing.max().item() < 0:
            return ranked, head
        # Later tokens tend to be less likely than these, so at least this many more are needed.
        needed = n + (missing / head[:, -1]).max().item()
        if not needed < _SECOND_LOOK or n >= _SECOND_LOOK:
            break
        n = min(_SECOND_LOOK, int(4 * max(needed, n)))
    ranked, ids = keys.sort(descending=True)
    return ranked, probs.gather(-1, ids)


def beyond(keys: Tensor, ranked: Tensor, count: Tensor, ties: Ties) -> Tensor:
    """A mask [rows, vocabulary] of all but each row's `count` [rows, 1] highest keys."""
    last = ranked.shape[-1] - 1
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
        unwanted = unwanted & (scores < scores.topk(min(min_keep, scores.shape[-1]))[0][:, -1:])
    return torch.where(unwanted, REMOVED, scores)


def entropy(scores: Tensor) -> Tensor:
    """[rows, 1], in nats."""
    logprobs = scores.log_softmax(-1)
    return -(logprobs.exp() * logprobs).nansum(-1, keepdim=True)
