"""One step's rows after the stages: what a search picks from, and what its picks cost."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from decodekit.results.distributions import Distribution, check_scores, run_stages
from decodekit.results.row import Row, WholeRow, whole_rows
from decodekit.search.base import Pick, Search, Weight, weight
from decodekit.stages.base import REMOVED

Effects = Mapping[int, Sequence[Row]]  # recorded outputs, by the stage's place: a row for each


class StepScores(ABC):
    def __init__(self, search: Search) -> None:
        self.plan, self.search = search.plan, search
        self.prefixes = tuple(branch.prefix for branch in search.live)

    @abstractmethod
    def distribution(self, row: int) -> Distribution: ...

    @abstractmethod
    def after_stage(self, place: int) -> tuple[Row, ...]: ...

    @abstractmethod
    def picks(self) -> list[Pick]:
        """The search's choice. Raises ValueError, with the cause, if it cannot make one."""

    def weigh(self, picks: list[Pick]) -> list[Weight]:
        normalises = self.search.normalises
        return [
            token_weight(self.prefixes[row].total, self.distribution(row), token_id, normalises)
            for row, token_id, *_ in picks
        ]

    def lost_favourites(self) -> list[Pick]:
        """If the stages left no token in any row, the one that the model wanted in each."""
        rows = list(map(self.distribution, range(len(self.prefixes))))
        best = [d.raw.best(1) for d in rows if d.final.survivors == 0]
        is_sound = all(ids and d.raw.row.prob(ids[0]) for ids, d in zip(best, rows, strict=False))
        if len(best) < len(rows) or not is_sound or any(d.final.scores.isnan().any() for d in rows):
            return []
        return [Pick(row, ids[0]) for row, ids in enumerate(best)]


class WholeScores(StepScores):
    """The usual case. All rows go through each stage together."""

    def __init__(
        self, search: Search, rows: Sequence[Row], effects: Effects, outputs: Mapping[int, Tensor]
    ) -> None:
        super().__init__(search)
        logits = _stacked(rows)
        self._history = self.plan.history(self.prefixes, logits, search.samples)
        given = {**outputs, **{place: _stacked(held) for place, held in effects.items()}}
        # The logits, and then the scores after each stage: [rows, vocabulary] each.
        self.scores = run_stages(self.plan.stages, logits, self._history, given)

    def distribution(self, row: int) -> Distribution:
        rows = [WholeRow(scores[row]) for scores in self.scores]
        return Distribution(self.plan.stages, rows, self.plan.vocabulary)

    def after_stage(self, place: int) -> tuple[Row, ...]:
        return whole_rows(self.scores[place + 1])

    def picks(self) -> list[Pick]:
        search, shortlist = self.search, self._history.shortlist.of(self.scores[-1])
        check_scores(
            self.plan.stages,
            self.scores,
            search.position,
            search.needs_every_row,
            self.prefixes,
            shortlist,
        )
        return search.pick(self.scores[-1], shortlist)

    def weigh(self, picks: list[Pick]) -> list[Weight]:
        logits, scores = self.scores[0], self.scores[-1]
        size = scores.shape[-1]
        places = [pick.row * size + pick.token_id for pick in picks]
        index = torch.tensor(places, dtype=torch.long, device=scores.device)
        if not self.search.normalises:
            final = scores.take(index)
        elif known := self._history.shortlist.of(scores):
            # The best token's log-probability sets the others'.
            best = known.values.index_select(0, index // size)
            final = scores.take(index) - best.select(1, 0) + best.log_softmax(-1).select(1, 0)
        else:
            final = scores.log_softmax(-1).take(index)
        pairs = torch.stack([logits.log_softmax(-1).take(index), final], 1).tolist()
        weights = []
        for pick, (raw, kept) in zip(picks, pairs, strict=True):
            if not kept > REMOVED:  # NaN in a row with no token left, and for a broken model
                kept = 0.0 if math.isnan(raw) else REMOVED
            weights.append(weight(self.prefixes[pick.row].total, raw, kept))
        return weights


def token_weight(total: float, d: Distribution, token_id: int, normalises: bool = True) -> Weight:
    """`weight`, for a token of one distribution."""
    final = d.final.row.logprob(token_id) if normalises else d.final.row.score(token_id)
    return weight(total, d.raw.row.logprob(token_id), final)


def _stacked(rows: Sequence[Row]) -> Tensor:
    return torch.stack([row.scores() for row in rows]) if rows[1:] else rows[0].scores()[None]
