"""A distribution as one stage left it. Of a partial row, some figures are unknown."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from decodekit.results.logits import PartialRow, Row, dense
from decodekit.stages.base import REMOVED, Cut, Stage
from decodekit.stages.ranking import entropy


@dataclass(frozen=True, eq=False)
class StageResult:
    """An unknown number is NaN, and an unknown count is None."""

    name: str
    stage: Stage | None
    row: Row

    @cached_property
    def scores(self) -> Tensor:
        return dense(self.row)

    @cached_property
    def keep(self) -> Tensor:
        """The tokens that are known to be kept."""
        if isinstance(self.row, PartialRow) and self.row.alive == self.row.others:
            return self.scores != REMOVED
        return self.scores > REMOVED

    @cached_property
    def unknown(self) -> Tensor:
        """The tokens that may be kept or removed."""
        partial = isinstance(self.row, PartialRow)
        return self.scores.isnan() & ~self.keep if partial else torch.zeros_like(self.keep)

    @cached_property
    def probs(self) -> Tensor:
        if isinstance(self.row, PartialRow):
            row, values = self.row, self.row.values
            listed = (values.double() - row.normaliser).exp().float().where(values != REMOVED, 0.0)
            others = listed.new_full((row.size,), 0.0 if row.alive == 0 else math.nan)
            return others.index_copy_(0, row.ids, listed)
        return self.scores.softmax(-1).nan_to_num(0.0)  # a beam can be left with no token

    @cached_property
    def survivors(self) -> int | None:
        if not isinstance(self.row, PartialRow):
            return int(self.keep.count_nonzero())
        listed = int((self.row.values > REMOVED).count_nonzero())
        return None if self.row.alive is None else listed + self.row.alive

    @cached_property
    def entropy(self) -> float:
        """In nats."""
        if isinstance(self.row, PartialRow):
            recorded = self.row.entropy
            return (self.row.implied_entropy if math.isnan(recorded) else recorded) + 0.0
        return float(entropy(self.scores)) + 0.0  # turns -0.0 into 0.0

    @property
    def counted(self) -> bool:
        """Whether the number of survivors and their total mass are known."""
        row = self.row
        return not isinstance(row, PartialRow) or not (row.alive is None or math.isnan(row.tail))

    @property
    def highest(self) -> Tensor:
        """The scores, with each unknown one as high as it can be."""
        return self.row.dense(self.row.ceiling) if isinstance(self.row, PartialRow) else self.scores

    @property
    def value_text(self) -> str:
        """The number that the stage is set to, if it has just one."""
        value = self.stage and self.stage.parameters.get(self.name)
        return f"{value:g}" if isinstance(value, int | float) else ""

    def cut_by(self, stage: Stage | None) -> Cut | None:
        """Where a stage that is given these scores cuts them, if that is known."""
        cut = stage.cut_line(self.scores[None]) if stage and self.survivors != 0 else None
        unsure = cut and cut.axis == "probability" and self.scores.isnan().any()
        return None if unsure else cut

    def best(self, count: int) -> list[int]:
        """The ids of the highest scores, as far as they are known."""
        if not isinstance(self.row, PartialRow):
            return list(self.scores.topk(min(count, len(self.scores))).indices.tolist())
        values, places = self.row.values.topk(min(count, self.row.entries))
        return list(self.row.ids[places[values >= self.row.ceiling]].tolist())

    def rank(self, token_id: int) -> int | None:
        if self._under_ceiling(token_id):
            return self._standing(token_id)[0]
        return int((self.scores > self.scores[token_id]).count_nonzero()) + 1

    def mass_up_to(self, token_id: int) -> float:
        """The probability of this token and of all that are no likelier."""
        if self._under_ceiling(token_id):
            return self._standing(token_id)[1]
        return 1 - float(self.probs[self.scores > self.scores[token_id]].double().sum())

    def logprob(self, token_id: int) -> float:
        if (score := float(self.scores[token_id])) == REMOVED:
            return score
        if isinstance(self.row, PartialRow):
            return score - self.row.normaliser
        return float(self.scores.log_softmax(-1)[token_id])

    def at_most(self, token_id: int) -> float:
        """The token's probability or, if that is unknown, a bound on it."""
        if isinstance(self.row, PartialRow) and math.isnan(self.probs[token_id]):
            alone = StageResult(self.name, self.stage, replace(self.row, tail=REMOVED))
            return float(alone.probs[token_id].nan_to_num(1.0))
        return float(self.probs[token_id])

    def _under_ceiling(self, token_id: int) -> bool:
        return isinstance(self.row, PartialRow) and not self.scores[token_id] >= self.row.ceiling

    def _standing(self, token_id: int) -> tuple[int | None, float]:
        assert isinstance(self.row, PartialRow)
        return self.row.standings.get(token_id, (None, math.nan))

    def __repr__(self) -> str:
        return f"StageResult({self.name!r}, survivors={self.survivors})"


def total_variation(a: StageResult, b: StageResult) -> float:
    """From 0 to 1. NaN if both put mass on tokens whose probability one of them does not know."""
    p, q = a.probs, b.probs.to(a.probs.device)
    gaps, rest = (p - q).abs(), 0.0
    if (unknown := gaps.isnan()).any():
        small, rest = sorted(1 - float(side[~unknown].double().sum()) for side in (p, q))
        if small > 1e-5:
            return math.nan
    return min((float(gaps.nansum()) + rest) / 2, 1.0)
