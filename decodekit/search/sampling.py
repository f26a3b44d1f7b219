"""Sampling. Greedy search is the case where the stages leave one token."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from decodekit.config.plan import Plan
from decodekit.draw.noise import gumbel
from decodekit.results.step import Candidate, Sequence
from decodekit.search.base import Outcome, Pick, Search, Weight
from decodekit.stages.base import REMOVED, Ranking
from decodekit.tokens.prefix import Prompt


def survivors(scores: Tensor, known: Ranking | None = None) -> tuple[Tensor, Tensor]:
    """The ids [n] that are alive in any row, and their scores [rows, n]. Only they need noise."""
    if not scores.is_cpu:  # finding them would cost an accelerator a round trip to the host
        return torch.arange(scores.shape[-1], device=scores.device), scores
    if known:
        listed = known.ids.numpy()[known.values.numpy() > REMOVED]
        ids = torch.from_numpy(np.sort(listed) if len(scores) == 1 else np.unique(listed))
    else:
        best = scores[0] if len(scores) == 1 else scores.amax(0)
        ids = torch.from_numpy((best.numpy() > REMOVED).nonzero()[0])
    return ids, scores if len(ids) == scores.shape[-1] else scores.index_select(-1, ids)


def draw(
    scores: Tensor,
    seed: int,
    samples: tuple[int, ...],
    position: int,
    shortlist: Ranking | None = None,
) -> list[int]:
    """One token per row: the argmax of log p + Gumbel noise."""
    ids, alive = survivors(scores, shortlist)
    if len(ids) == 1:
        return ids.tolist() * len(scores)
    perturbed = alive.log_softmax(-1) + gumbel(seed, samples, position, ids)
    return ids.gather(0, perturbed.argmax(-1)).tolist()


class Sampling(Search):
    def __init__(self, plan: Plan, prompt: Prompt) -> None:
        super().__init__(plan, prompt)
        count = self.settings.num_return_sequences
        self.live = [replace(self.live[0], sample=sample) for sample in range(count)]
        self.branches = list(self.live)  # by sample number, finished or not

    @property
    def samples(self) -> tuple[int, ...]:
        return tuple(branch.sample for branch in self.live)

    def propose(self, scores: Tensor, shortlist: Ranking | None) -> list[Pick]:
        tokens = draw(scores, self.plan.seed, self.samples, self.position, shortlist)
        return [Pick(row, token_id) for row, token_id in enumerate(tokens)]

    def settle(self, picks: list[Pick], weights: list[Weight]) -> Outcome:
        candidates, texts, grown, branches = [], {}, [], list(self.branches)
        for pick, weight in zip(picks, weights, strict=True):
            branch = self.extend(pick, weight)
            candidates.append(
                Candidate(
                    branch.prefix, weight.final, "finished" if branch.finish_reason else "kept"
                )
            )
            if new := branch.text.released[len(self.live[pick.row].text.released) :]:
                texts[branch.sample] = new
            grown.append(branch)
            branches[branch.sample] = branch
        self.branches = branches
        self.live = [branch for branch in grown if not branch.finish_reason]
        return Outcome(tuple(candidates), texts)

    def sequences(self) -> list[Sequence]:
        return [branch.sequence(branch.prefix.total) for branch in self.branches]
