"""One step of a search over partial rows: what they decide, and where more entries are needed."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property

import torch
from torch import Tensor

from decodekit.results.bounds import offset_reader
from decodekit.results.distributions import Distribution, check_scores
from decodekit.results.logits import PartialRow, Row
from decodekit.results.stage_result import StageResult
from decodekit.results.step import evaluate
from decodekit.search.base import Outcome, Pick, Search

_HIGHEST = 1e30  # stands for a score with no bound, where infinity would turn sums into NaN


class Undecided(ValueError):
    """The tokens that a partial row leaves out could change a step's pick."""


class PartialStep:
    """The search picks as if each unknown score were as high as it can be.

    Picks that fall on known scores even then are those that the whole rows would give.
    """

    def __init__(
        self, search: Search, rows: Sequence[Row], effects: Sequence[Mapping[int, Row]] = ()
    ) -> None:
        self.search, self.rows = copy(search), tuple(rows)
        each = zip(search.live, rows, effects or [{}] * len(rows), search.samples, strict=True)
        self.known = [evaluate(search.plan, b.prefix, row, held, n) for b, row, held, n in each]

    @cached_property
    def scores(self) -> list[Tensor]:
        """Stand-ins for whole rows, which show what each stage removed and its mass."""
        stages = zip(*(d.stages for d in self.known), strict=True)
        return [torch.stack(list(map(_spread, self.known))), *map(_highest, stages)]

    def wanting(self) -> list[int]:
        """The rows in which a pick, its probability or the number of survivors is unknown."""
        picked = {(pick.row, pick.token_id) for pick in self._picks}
        vague = {row for row, token_id in picked if self.known[row].raw.scores[token_id].isnan()}
        if self.search.normalises:
            vague |= {row for row, d in enumerate(self.known) if not d.final.counted}
        return sorted(vague | self._undecided)

    def entries_to_try(self, row: int, least: int) -> int:
        raw, final = self.rows[row], self.known[row].final.row
        assert isinstance(raw, PartialRow) and isinstance(final, PartialRow)
        return raw.size if final.ceiling == math.inf else max(4 * raw.entries, least)

    def settle(self, picks: list[Pick] | None = None) -> tuple[Search, Outcome]:
        """The search after this step. A recorder passes its engine's picks."""
        search, outcome = self.search, None
        search.partial = tuple(self.known)
        if picks is None:
            if self._undecided:
                raise self._refusal(min(self._undecided))
            if self._stuck and not (outcome := search.give_up(self._final, self.scores[0])):
                rows = [_highest([d.raw for d in self.known]), *self.scores[1:]]
                prefixes = [branch.prefix for branch in search.live]
                check_scores(
                    search.plan.stages, rows, search.position, search.needs_every_row, prefixes
                )
        outcome = outcome or search.settle(picks or self._picks, self._final, self.scores[0])
        search.partial = ()
        return search, outcome

    @cached_property
    def _final(self) -> Tensor:
        return _highest([d.final for d in self.known])

    @cached_property
    def _stuck(self) -> bool:
        empty = [d.final.survivors == 0 for d in self.known]
        return any(empty) if self.search.needs_every_row else all(empty)

    @cached_property
    def _picks(self) -> list[Pick]:
        return [] if self._stuck else self.search.pick(self._final)

    @cached_property
    def _undecided(self) -> set[int]:
        if self.search.position < len(self.search.settings.forced_token_ids):
            return set()
        finals = [d.final for d in self.known]
        if self.search.weighs_all_survivors:
            return {row for row, final in enumerate(finals) if final.scores.isnan().any()}
        return {p.row for p in self._picks if finals[p.row].scores[p.token_id].isnan()}

    def _refusal(self, row: int) -> Undecided:
        raw, start = self.rows[row], f"Step {self.search.position} cannot be decided"
        assert isinstance(raw, PartialRow)
        if raw.lacks_offset and (stage := offset_reader(self.search.plan.stages)):
            return Undecided(
                f"{start}: {stage.name} needs true logits, and there are only log-probabilities."
            )
        return Undecided(
            f"{start}: only the {raw.entries:,} likeliest tokens are known, and another could be "
            f"picked. Set top_k below {raw.entries:,}, or have the server give more "
            "(vLLM: --max-logprobs)."
        )


def _highest(results: Sequence[StageResult]) -> Tensor:
    return torch.stack([result.highest for result in results]).clamp_(max=_HIGHEST)


def _spread(d: Distribution) -> Tensor:
    """The raw row, with the others' mass shared evenly. NaN if their fate is unknown."""
    row = d.raw.row
    assert isinstance(row, PartialRow)
    share = row.tail - math.log(max(row.others, 1))
    return row.dense(math.nan if d.final.survivors is None else share)
