"""A distribution as one stage left it."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from decodekit.results.row import Row
from decodekit.stages.base import Cut, Stage


@dataclass(frozen=True, eq=False)
class StageResult:
    """A row as users see it. An unknown number is NaN, and an unknown count is None."""

    name: str
    stage: Stage | None
    row: Row

    @cached_property
    def scores(self) -> Tensor:
        return self.row.scores()

    @cached_property
    def probs(self) -> Tensor:
        return self.row.probs()

    @property
    def keep(self) -> Tensor:
        """The tokens that are known to be kept."""
        return self._masks[0]

    @property
    def unknown(self) -> Tensor:
        """The tokens that may be kept or removed."""
        return self._masks[1]

    @cached_property
    def survivors(self) -> int | None:
        return _count(self.row.survivors())

    @cached_property
    def entropy(self) -> float:
        """In nats."""
        return self.row.entropy() + 0.0  # turns -0.0 into 0.0

    @property
    def highest(self) -> Tensor:
        """The scores, with each unknown one as high as it can be."""
        return self.row.scores(self.row.ceiling)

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
        return self.row.best(count)

    def rank(self, token_id: int) -> int | None:
        return _count(self.row.rank(token_id))

    def at_most(self, token_id: int) -> float:
        """The token's probability or, if that is unknown, a bound on it."""
        if not math.isnan(prob := self.row.prob(token_id)):
            return prob
        among_listed = math.exp(self.row.score(token_id) - float(self.row.values.logsumexp(0)))
        return 1.0 if math.isnan(among_listed) else among_listed

    @cached_property
    def _masks(self) -> tuple[Tensor, Tensor]:
        return self.row.masks()

    def __repr__(self) -> str:
        return f"StageResult({self.name!r}, survivors={self.survivors})"


def total_variation(a: StageResult, b: StageResult) -> float:
    """From 0 to 1. NaN if both put mass on tokens whose probability one of them does not know."""
    p, q = a.probs, b.probs.to(a.probs.device)
    gaps, rest = (p - q).abs(), 0.0
    if (unknown := gaps.isnan()).any():
        small, rest = sorted(1 - float(side[~unknown].cpu().double().sum()) for side in (p, q))
        if small > 1e-5:
            return math.nan
    return min((float(gaps.nansum()) + rest) / 2, 1.0)


def _count(value: float) -> int | None:
    return None if math.isnan(value) else int(value)
