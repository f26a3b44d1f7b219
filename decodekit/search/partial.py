"""One step over partial rows: what they decide, and where more entries are needed."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from decodekit.models.base import Model
from decodekit.results.bounds import needing_true_logits
from decodekit.results.distributions import Distribution, check_scores
from decodekit.results.row import Row
from decodekit.results.stage_result import StageResult
from decodekit.results.step import evaluate
from decodekit.search.base import Pick, Search
from decodekit.search.scores import Effects, StepScores

AMPLE_ENTRIES = 2048  # a server gives this many almost as fast as a few
_HIGHEST = 1e30  # stands for a score with no bound, where infinity would turn sums into NaN


class Undecided(ValueError):
    """The tokens that a partial row leaves out could change a step's pick."""


class PartialScores(StepScores):
    """The search picks as if each unknown score were as high as it can be.

    Picks that fall on known scores even then are those that the whole rows would give.
    """

    def __init__(self, search: Search, rows: Sequence[Row], effects: Effects) -> None:
        super().__init__(search)
        self.rows = tuple(rows)
        self._distributions = [
            evaluate(self.plan, prefix, rows[at], {i: held[at] for i, held in effects.items()}, n)
            for at, (prefix, n) in enumerate(zip(self.prefixes, search.samples, strict=True))
        ]

    @classmethod
    def fetched(cls, model: Model, search: Search, rows: Sequence[Row]) -> "PartialScores":
        """Ask the model for more of each row, until the step is known or it has no more."""
        true_logits = needing_true_logits(search.plan.stages) is not None

        def more(at: int, row: Row, entries: int) -> Row:
            return model.cache.fetch_more(search.live[at].prefix, row, entries, true_logits)

        rows = [more(at, row, 0) for at, row in enumerate(rows)]
        while True:
            scores = cls(search, rows, {})
            for at in scores._too_short():
                is_unbounded = scores.distribution(at).final.row.ceiling == math.inf
                entries = max(4 * rows[at].entries, AMPLE_ENTRIES)
                rows[at] = more(at, rows[at], rows[at].size if is_unbounded else entries)
            if all(old is new for old, new in zip(scores.rows, rows, strict=True)):
                return scores

    def distribution(self, row: int) -> Distribution:
        return self._distributions[row]

    def after_stage(self, place: int) -> tuple[Row, ...]:
        return tuple(d.stages[place].row for d in self._distributions)

    def picks(self) -> list[Pick]:
        if self._undecided:
            raise self._refusal(min(self._undecided))
        if self._is_stuck:
            search, stages = self.search, zip(*(d.stages for d in self._distributions), strict=True)
            scores = list(map(highest, [[d.raw for d in self._distributions], *stages]))
            check_scores(
                self.plan.stages, scores, search.position, search.needs_every_row, self.prefixes
            )
        return self._picks

    def _too_short(self) -> list[int]:
        """The rows in which a pick, its probability or the number of survivors is unknown."""
        rows = {p.row for p in self._picks if math.isnan(self.rows[p.row].score(p.token_id))}
        if self.search.normalises:
            finals = enumerate(d.final.row for d in self._distributions)
            rows |= {at for at, final in finals if math.isnan(final.alive + final.tail)}
        return sorted(rows | self._undecided)

    @cached_property
    def _is_stuck(self) -> bool:
        empty = [d.final.survivors == 0 for d in self._distributions]
        return any(empty) if self.search.needs_every_row else all(empty)

    @cached_property
    def _picks(self) -> list[Pick]:
        finals = [d.final for d in self._distributions]
        return [] if self._is_stuck else self.search.pick(highest(finals))

    @cached_property
    def _undecided(self) -> set[int]:
        if self.plan.forced_at(self.search.position) is not None:
            return set()
        finals = [d.final.row for d in self._distributions]
        if self.search.weighs_all_survivors:
            return {at for at, final in enumerate(finals) if final.alive != 0}
        return {p.row for p in self._picks if math.isnan(finals[p.row].score(p.token_id))}

    def _refusal(self, row: int) -> Undecided:
        raw, start = self.rows[row], f"Step {self.search.position} cannot be decided"
        if raw.is_logprobs and (stage := needing_true_logits(self.plan.stages)):
            return Undecided(
                f"{start}: {stage.name} needs true logits, and there are only log-probabilities."
            )
        return Undecided(
            f"{start}: only the {raw.entries:,} likeliest tokens are known, and another could be "
            f"picked. Set top_k below {raw.entries:,}, or have the server give more "
            "(vLLM: --max-logprobs)."
        )


def highest(results: Sequence[StageResult]) -> Tensor:
    """[rows, vocabulary], with each unknown score as high as it can be."""
    return torch.stack([result.highest for result in results]).clamp_(max=_HIGHEST)
