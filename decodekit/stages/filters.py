"""Stages that cut the distribution. Each sees it renormalised over the survivors."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from decodekit.draw.noise import coin
from decodekit.stages.base import REMOVED, Cut, History, Stage
from decodekit.stages.ranking import Ties, beyond, drop, entropy, keep_first, leading, top


@dataclass(frozen=True)
class Filter(Stage):
    sampling_only = True


@dataclass(frozen=True)
class TopK(Filter):
    name, value_acts_as, keeps_cuts = "top_k", "cut", True
    top_k: int
    min_keep: int = 1
    keep_ties: bool = True
    clamp: bool = True  # otherwise a k beyond the vocabulary is an error

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        k, size = max(self.top_k, self.min_keep), scores.shape[-1]
        if k > size and not self.clamp:
            raise ValueError(f"top_k is {k}, but this engine refuses more than the {size} tokens.")
        if k >= size:
            return scores
        count = torch.full((len(scores), 1), k, device=scores.device)
        ties: Ties = "all" if self.keep_ties else "low"
        return keep_first(scores, top(scores, k + 1), count, ties, history.shortlist)

    def cut_line(self, scores: Tensor) -> Cut:
        return Cut("rank", self.top_k, "k")


@dataclass(frozen=True)
class TopP(Filter):
    name, value_acts_as, keeps_cuts = "top_p", "cut", True
    top_p: float
    min_keep: int = 1
    ties: Ties = "high"  # transformers sorts upwards and drops from the start
    one_past: bool = False  # also keep the next token when the mass lands exactly on p

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        known = history.shortlist.of(scores)
        ranking, head, rest = leading(scores, scores, self.top_p, self.min_keep, known)
        # Summed from the small end, as transformers does: each token's mass plus all below it.
        tail = head.flip(-1).cumsum(-1).flip(-1) + rest
        kept = tail >= 1 - self.top_p if self.one_past else tail > 1 - self.top_p
        count = kept.sum(-1, keepdim=True).clamp(min=self.min_keep)
        return keep_first(scores, ranking, count, self.ties, history.shortlist)

    def cut_line(self, scores: Tensor) -> Cut:
        return Cut("mass", self.top_p, "p")


@dataclass(frozen=True)
class MinP(Filter):
    name, value_acts_as, keeps_cuts = "min_p", "cut", True
    min_p: float
    min_keep: int = 1

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        probs = scores.softmax(-1)
        unlikely = probs < self.min_p * probs.amax(-1, keepdim=True)
        if self.min_keep > 1:
            unlikely &= beyond(scores, top(scores, self.min_keep + 1).values, self.min_keep, "low")
        return drop(scores, unlikely)

    def cut_line(self, scores: Tensor) -> Cut:
        return Cut("probability", self.min_p * _best(scores), f"{self.min_p:g} × best")


@dataclass(frozen=True)
class Typical(Filter):
    name, display_name = "typical_p", "typical"
    typical_p: float
    min_keep: int = 1
    exceed: bool = False  # llama.cpp wants strictly more mass, and splits ties

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        typicality = -(scores.log_softmax(-1) + entropy(scores)).abs()
        ranking, head, _ = leading(typicality, scores, self.typical_p, self.min_keep)
        mass = head.cumsum(-1)
        short = mass <= self.typical_p if self.exceed else mass < self.typical_p
        count = short.sum(-1, keepdim=True) + 1
        unwanted = beyond(typicality, ranking.values, count, "low" if self.exceed else "all")
        if self.min_keep > 1:
            unwanted &= beyond(typicality, ranking.values, self.min_keep, "low")
        return drop(scores, unwanted)

    def cut_line(self, scores: Tensor) -> Cut:
        return Cut("probability", math.exp(-entropy(scores)), "exp(−entropy)")


@dataclass(frozen=True)
class Epsilon(Filter):
    name, display_name, value_acts_as = "epsilon_cutoff", "epsilon", "cut"
    epsilon_cutoff: float
    min_keep: int = 1

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        return drop(scores, scores.softmax(-1) < self.epsilon_cutoff, self.min_keep)

    def cut_line(self, scores: Tensor) -> Cut:
        return Cut("probability", self.epsilon_cutoff, "ε")


@dataclass(frozen=True)
class Eta(Filter):
    name, display_name, value_acts_as = "eta_cutoff", "eta", "cut"
    eta_cutoff: float
    min_keep: int = 1

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        return drop(scores, scores.softmax(-1) < self._floor(scores), self.min_keep)

    def cut_line(self, scores: Tensor) -> Cut:
        return Cut("probability", float(self._floor(scores)), "η")

    def _floor(self, scores: Tensor) -> Tensor:
        return (math.sqrt(self.eta_cutoff) * (-entropy(scores)).exp()).clamp(max=self.eta_cutoff)


@dataclass(frozen=True)
class TopH(Filter):
    name, value_acts_as = "top_h", "cut"
    top_h: float

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        ranked, ids = top(scores, 100)
        spent = torch.special.entr(ranked.softmax(-1)).cumsum(-1)
        over = spent > self.top_h * spent[:, -1:]
        over[:, 0] = False
        return torch.full_like(scores, REMOVED).scatter(-1, ids, drop(ranked, over))


@dataclass(frozen=True)
class TopNSigma(Filter):
    name, value_acts_as = "top_n_sigma", "cut"
    top_n_sigma: float

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        return drop(scores, scores < scores.amax(-1, keepdim=True) - self._depth(scores))

    def cut_line(self, scores: Tensor) -> Cut:
        level = _best(scores) * math.exp(-self._depth(scores))
        return Cut("probability", level, f"best − {self.top_n_sigma:g}σ")

    def _depth(self, scores: Tensor) -> Tensor:
        alive = torch.where(scores > REMOVED, scores, torch.nan)
        sigma = (alive - alive.nanmean(-1, keepdim=True)).square().nanmean(-1, keepdim=True).sqrt()
        return self.top_n_sigma * sigma


@dataclass(frozen=True)
class Xtc(Filter):
    """Exclude top choices: of the tokens above the threshold, only the weakest stays."""

    name, display_name, value_acts_as = "xtc_probability", "XTC", "switch"
    xtc_probability: float
    xtc_threshold: float = 0.1
    min_keep: int = 1

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        flips = [coin(history.seed, sample, history.position) for sample in history.samples]
        acts = scores.new_tensor(flips)[:, None] < self.xtc_probability
        alive = scores > REMOVED
        count = (alive & (scores.softmax(-1) >= self.xtc_threshold)).sum(-1, keepdim=True) - 1
        acts &= (count > 0) & (alive.sum(-1, keepdim=True) - count >= self.min_keep)
        if self.xtc_threshold > 0.5 or not acts.any():
            return scores
        ranked = scores.topk(int(count.max()) + 1).values
        return drop(scores, acts & ~beyond(scores, ranked, count.clamp(min=1), "low"))

    def cut_line(self, scores: Tensor) -> Cut:
        return Cut("probability", self.xtc_threshold, "threshold")


@dataclass(frozen=True)
class Mirostat(Filter):
    name, display_name = "mirostat", "Mirostat"
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        # The updates of μ add up to this, so the stage needs no state of its own.
        surprise = [-prefix.total / math.log(2) for prefix in history.prefixes]
        excess = scores.new_tensor(surprise)[:, None] - history.position * self.mirostat_tau
        mu = 2 * self.mirostat_tau - self.mirostat_eta * excess
        return drop(scores, -scores.log_softmax(-1) / math.log(2) > mu, min_keep=1)


def _best(scores: Tensor) -> float:
    return float(scores.softmax(-1).max())
