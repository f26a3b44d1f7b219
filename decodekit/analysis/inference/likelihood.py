"""The likelihood of observed tokens under any temperature, penalty and cuts, from short rows.

A row is compressed to its top tokens, the tokens that a penalty sees, and a histogram of the rest.
The tighter a cut, the likelier the tokens that it keeps, so its best value is the tightest that
keeps them all. That leaves only the temperature and the penalty to search.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from decodekit.config.presets import PRESETS

TOP, _SEEN, _BINS = 256, 64, 320
_DEPTH = 20.0  # of logits below the top tokens that the bins tell apart
_ABSENT = -1e4
_WINDOW = PRESETS["llama.cpp"].defaults["repeat_last_n"]


class Cuts(NamedTuple):
    top_k: float = torch.inf
    top_p: float = 1.0
    min_p: float = 0.0


def compressed_row(logits: Tensor, token_id: int, history: Sequence[int]) -> Tensor:
    """[4, entries]: logits, counts, and two masks of the tokens that the penalty acts on.

    The first mask is for the whole history, and the second for llama.cpp's window. The observed
    token is the first entry.
    """
    logits = logits.cpu().float().clamp(min=_ABSENT)
    seen, recent = (torch.zeros_like(logits) for _ in range(2))
    seen[list(history)], recent[list(history[-_WINDOW:])] = 1, 1
    rest = logits.index_fill(0, torch.tensor([token_id]), -torch.inf)
    groups = [torch.tensor([token_id])]
    for size, mask in ((_SEEN, seen > 0), (TOP, torch.ones_like(seen, dtype=torch.bool))):
        values, ids = rest.where(mask, -torch.inf).topk(min(size, len(rest)))
        groups.append(ids[values > -torch.inf])
        rest[groups[-1]] = -torch.inf
    ids, rest = torch.cat(groups), rest[rest > -torch.inf]
    table = torch.zeros(4, 1 + _SEEN + TOP + _BINS)
    table[0] = _ABSENT
    table[:, : len(ids)] = torch.stack([logits[ids], torch.ones(len(ids)), seen[ids], recent[ids]])
    if len(rest):
        bins = ((rest.max() - rest) * (_BINS / _DEPTH)).long().clamp(max=_BINS - 1)
        counts = torch.bincount(bins, minlength=_BINS).float()
        means = torch.bincount(bins, rest, minlength=_BINS) / counts
        table[0, -_BINS:], table[1, -_BINS:] = means.nan_to_num(_ABSENT), counts
    return table


class Ranked:
    """The rows after one penalty, each sorted, as [steps, entries]."""

    def __init__(self, rows: Tensor, penalty: float, temperature_last: bool) -> None:
        logits, counts, is_seen = rows[:, 0], rows[:, 1], rows[:, 3 if temperature_last else 2] > 0
        scores = logits.where(~is_seen, (logits / penalty).where(logits > 0, logits * penalty))
        scores, order = scores.sort(descending=True, stable=True)
        self.temperature_last = temperature_last
        self.gaps, self.counts = scores[:, :1] - scores, counts.gather(1, order)
        self.ranks = self.counts.cumsum(1)
        self.own = (order == 0).int().argmax(1, keepdim=True)  # the observed token's place
        self.own_gaps, self.own_ranks = (x.gather(1, self.own) for x in (self.gaps, self.ranks))

    @cached_property
    def plain_masses(self) -> Tensor:
        return self.masses(1.0)

    def masses(self, temperature: float) -> Tensor:
        """Running totals, where the best token has 1."""
        return ((self.gaps / -temperature).clamp(min=-60).exp() * self.counts).cumsum(1)


@dataclass(frozen=True)
class GridCell:
    """One order of stages, one penalty and one temperature."""

    ranked: Ranked
    temperature: float

    @cached_property
    def _masses(self) -> Tensor:
        return self.ranked.masses(self.temperature)

    @property
    def _before_cuts(self) -> tuple[Tensor, float]:
        """The masses that the cuts act on, and the temperature that has been applied to them."""
        if self.ranked.temperature_last:
            return self.ranked.plain_masses, 1.0
        return self._masses, self.temperature

    def shares_before(self, top_k: float) -> Tensor:
        """[steps, 1]: the share of likelier tokens, among those that this top-k keeps."""
        own, masses = self.ranked.own, self._before_cuts[0]
        before = masses.gather(1, (own - 1).clamp(min=0)) * (own > 0)
        return before / masses.gather(1, self._last_of(top_k))

    def tightest(self, has_k: bool = True, has_p: bool = True, has_min: bool = True) -> Cuts:
        """The tightest cuts that keep every observed token. Those that it does not have are off."""
        top_k = float(self.ranked.own_ranks.max()) if has_k else torch.inf
        least = float((self.ranked.own_gaps.max() / -self._before_cuts[1]).exp())
        return Cuts(top_k, self.least_p(top_k) if has_p else 1.0, least * (1 - 1e-5) * has_min)

    def least_p(self, top_k: float) -> float:
        return min(float(self.shares_before(top_k).max()) + 1e-6, 1.0)

    def keeps_all(self, cuts: Cuts) -> bool:
        """Whether every observed token survives these cuts."""
        top_k, _, min_p = self.tightest()
        return (
            cuts.top_k >= top_k and cuts.min_p <= min_p and cuts.top_p >= self.least_p(cuts.top_k)
        )

    def logprobs(self, cuts: Cuts) -> Tensor:
        """[steps, 1]: of each observed token, which the cuts are taken to keep."""
        ranked, (masses, temperature) = self.ranked, self._before_cuts
        last = self._last_of(cuts.top_k)
        if cuts.top_p < 1:
            last = last.minimum(torch.searchsorted(masses, cuts.top_p * masses.gather(1, last)))
        if cuts.min_p > 0:
            widest = -temperature * torch.tensor(cuts.min_p).log().expand(len(last), 1)
            last = last.minimum(torch.searchsorted(ranked.gaps, widest.contiguous()) - 1)
        total = self._masses.gather(1, last.maximum(ranked.own))
        return ranked.own_gaps / -self.temperature - total.log()

    def likelihood(self, cuts: Cuts) -> float:
        return float(self.logprobs(cuts).double().sum())

    def _last_of(self, top_k: float) -> Tensor:
        ranks = self.ranked.ranks
        places = torch.searchsorted(ranks, torch.full((len(ranks), 1), float(top_k)))
        return places.clamp(max=ranks.shape[1] - 1)
