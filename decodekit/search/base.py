"""What every search policy shares: live branches, and the rules that end one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from decodekit.config.plan import Plan
from decodekit.results.distributions import Distribution
from decodekit.results.step import Candidate, Sequence
from decodekit.stages.base import REMOVED
from decodekit.stages.ranking import shortlist
from decodekit.tokens.detokenizer import Detokenizer
from decodekit.tokens.prefix import Prefix, Prompt


class Pick(NamedTuple):
    row: int
    token_id: int
    stop: bool | None = None  # another engine's verdict on whether the sequence ends here
    dropped: bool = False  # that engine did not go on with it


@dataclass(frozen=True)
class Branch:
    prefix: Prefix
    text: Detokenizer
    sample: int = 0
    finish_reason: str | None = None

    def sequence(self, score: float, length: int = 0) -> Sequence:
        return Sequence(self.prefix, self.text.released, score, self.finish_reason, length)


@dataclass(frozen=True)
class Outcome:
    """A policy's part of a `Step`."""

    candidates: tuple[Candidate, ...]
    texts: dict[int, str] = field(default_factory=dict)
    line: float | None = None
    pool: tuple[Sequence, ...] = ()
    evicted: tuple[Sequence, ...] = ()


class Search(ABC):
    """A step replaces attributes and never changes one in place, so a shallow copy is safe."""

    needs_every_row = True  # whether a row that is left with no token is an error
    normalises = True  # whether its sums are of probabilities over the survivors, not of scores
    weighs_all_survivors = False  # whether a bound on those that it does not pick is too little
    partial: tuple[Distribution, ...] = ()  # while it settles a step of partial rows

    def __init__(self, plan: Plan, prompt: Prompt) -> None:
        self.plan, self.settings = plan, plan.settings
        self.live = [
            Branch(Prefix.root(prompt), Detokenizer(plan.vocabulary, plan.settings.stop_strings))
        ]

    @abstractmethod
    def propose(self, scores: Tensor) -> list[Pick]:
        """Choose tokens from scores [live rows, vocabulary]."""

    @abstractmethod
    def settle(self, picks: list[Pick], scores: Tensor, logits: Tensor) -> Outcome:
        """Extend and end branches, and leave in `live` those that go on."""

    @abstractmethod
    def sequences(self) -> list[Sequence]:
        """The outcomes so far."""

    def give_up(self, scores: Tensor, logits: Tensor) -> Outcome | None:
        """End the run at scores that offer nothing to pick. None makes them an error."""
        return None

    @property
    def position(self) -> int:
        return self.live[0].prefix.position

    @property
    def samples(self) -> tuple[int, ...]:
        """The number that keys each row's noise."""
        return tuple(range(len(self.live)))

    def pick(self, scores: Tensor) -> list[Pick]:
        forced = self.settings.forced_token_ids
        if self.position < len(forced):
            return [Pick(row, forced[self.position]) for row in range(len(self.live))]
        return self.propose(scores)

    def weigh(self, picks: list[Pick], scores: Tensor, logits: Tensor) -> list[list[float]]:
        """For each pick: its raw log-probability, its final one, and its branch's new sum."""
        if self.partial:
            return list(map(self._weigh_partial, picks))
        rows, ids = (
            torch.tensor([pick[:2] for pick in picks], dtype=torch.long, device=scores.device)
            .view(-1, 2)
            .T
        )
        raw = logits.log_softmax(-1)[rows, ids]
        if not self.normalises:
            final = scores[rows, ids]
        elif known := shortlist(scores):  # the best token's log-probability sets the others'
            best = known.values[rows]
            final = scores[rows, ids] - best[:, 0] + best.log_softmax(-1)[:, 0]
        else:
            final = scores.log_softmax(-1)[rows, ids]
        # Only a forced token can have been removed. It then costs what the model says, or nothing.
        final = final.where(final > REMOVED, raw.nan_to_num(neginf=0.0))
        sums = final + final.new_tensor([self.live[pick.row].prefix.total for pick in picks])
        return torch.stack([raw, final, sums], 1).tolist()

    def _weigh_partial(self, pick: Pick) -> list[float]:
        d = self.partial[pick.row]
        raw, final = d.raw.logprob(pick.token_id), d.final.logprob(pick.token_id)
        final = final if self.normalises else float(d.final.scores[pick.token_id])
        if final == REMOVED:
            final = 0.0 if raw == REMOVED else raw
        return [raw, final, final + self.live[pick.row].prefix.total]

    def extend(self, pick: Pick, raw_logprob: float, total: float) -> Branch:
        parent = self.live[pick.row]
        prefix = parent.prefix.extend(pick.token_id, pick.row, raw_logprob, total)
        text, reason = self.plan.push(parent.text, pick.token_id, prefix.position), None
        if pick.token_id in self.settings.eos_token_id:
            reason = "eos"
        elif text.stopped or (pick.stop and prefix.position < self.plan.max_steps):
            reason = "stop"
        elif prefix.position >= self.plan.max_steps:
            reason = self.plan.limit_reason
        if pick.stop is False:
            reason = None
        return Branch(prefix, text.flush() if reason else text, parent.sample, reason)
