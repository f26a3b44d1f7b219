"""What every search shares: live branches, and the rules that force a token or end a branch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from decodekit.config.plan import Plan
from decodekit.results.step import Candidate, Sequence
from decodekit.stages.base import REMOVED, Ranking
from decodekit.tokens.detokenizer import Detokenizer
from decodekit.tokens.prefix import Prefix, Prompt


class Pick(NamedTuple):
    row: int
    token_id: int
    stop: bool | None = None  # another engine's verdict on whether the sequence ends here
    dropped: bool = False  # that engine did not go on with it


class Weight(NamedTuple):
    """A picked token's log-probabilities."""

    raw: float  # under the model alone
    final: float  # after the stages
    total: float  # the sum of `final` along its branch


def weight(total: float, raw: float, final: float) -> Weight:
    """Only a forced token can have been removed. It then costs what the model says, or nothing."""
    if final == REMOVED:
        final = 0.0 if raw == REMOVED else raw
    # In float32, as transformers sums its beams.
    return Weight(raw, final, float(np.float32(total) + np.float32(final)))


@dataclass(frozen=True)
class Branch:
    prefix: Prefix
    text: Detokenizer
    sample: int = 0
    finish_reason: str | None = None

    @classmethod
    def start(cls, plan: Plan, prompt: Prompt) -> Branch:
        return cls(Prefix.root(prompt), Detokenizer(plan.vocabulary, plan.settings.stop_strings))

    def extend(self, plan: Plan, pick: Pick, weight: Weight) -> Branch:
        """The branch with one more token. This is the one place where a text ends."""
        prefix = self.prefix.extend(pick.token_id, pick.row, weight.raw, weight.total)
        waits = plan.settings.engine.stops_wait and prefix.position <= plan.settings.min_new_tokens
        push = self.text.push_without_stopping if waits else self.text.push
        text, reason = push(pick.token_id), None
        if pick.token_id in plan.settings.eos_token_id:
            reason = "eos"
        elif text.stopped or (pick.stop and prefix.position < plan.max_steps):
            reason = "stop"
        elif prefix.position >= plan.max_steps:
            reason = plan.limit_reason
        if pick.stop is False:
            reason = None
        return replace(
            self, prefix=prefix, text=text.flush() if reason else text, finish_reason=reason
        )

    def sequence(self, score: float, length: int = 0) -> Sequence:
        return Sequence(self.prefix, self.text.released, score, self.finish_reason, length)


@dataclass(frozen=True)
class Outcome:
    """A search's part of a `Step`."""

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

    def __init__(self, plan: Plan, prompt: Prompt) -> None:
        self.plan, self.settings = plan, plan.settings
        self.live = [Branch.start(plan, prompt)]

    @abstractmethod
    def propose(self, scores: Tensor, shortlist: Ranking | None) -> list[Pick]:
        """Choose tokens from scores [live rows, vocabulary]. `shortlist` only saves work."""

    @abstractmethod
    def settle(self, picks: list[Pick], weights: list[Weight]) -> Outcome:
        """Extend and end branches, and leave in `live` those that go on."""

    @abstractmethod
    def sequences(self) -> list[Sequence]:
        """The outcomes so far."""

    def give_up(self, favourites: list[Pick], weights: list[Weight]) -> Outcome | None:
        """End the run, since the stages left no token at all. None makes that an error."""
        return None

    @property
    def position(self) -> int:
        return self.live[0].prefix.position

    @property
    def samples(self) -> tuple[int, ...]:
        """The number that keys each row's noise."""
        return tuple(range(len(self.live)))

    def pick(self, scores: Tensor, shortlist: Ranking | None = None) -> list[Pick]:
        if (forced := self.plan.forced_at(self.position)) is not None:
            return [Pick(row, forced) for row in range(len(self.live))]
        return self.propose(scores, shortlist)

    def extend(self, pick: Pick, weight: Weight) -> Branch:
        return self.live[pick.row].extend(self.plan, pick, weight)
