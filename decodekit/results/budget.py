"""Keep a trace within `max_trace_bytes`: past it, a step keeps partial rows."""

from collections.abc import Callable
from dataclasses import replace
from types import MappingProxyType

import torch
from torch import Tensor

from decodekit.config.plan import Plan
from decodekit.results.distributions import Distribution
from decodekit.results.partial_row import ROW_OVERHEAD, TOP_ENTRIES, PartialRow
from decodekit.results.stage_result import StageResult
from decodekit.results.step import Step, TokenSummary

_ROW_BYTES = 8 * (TOP_ENTRIES + 16) + ROW_OVERHEAD  # of a usual partial row
_MOST_SURVIVORS = 512  # a row with no more than this lists them all


class TraceBudget:
    """Keeps a run's steps whole while there is room, and then compact."""

    def __init__(self, plan: Plan, max_bytes: int | None = None) -> None:
        self.plan = plan
        self.left = plan.settings.max_trace_bytes if max_bytes is None else max_bytes
        self._most_reserved = self.left // 2

    def fitted(self, step: Step, distribution: Callable[[int], Distribution]) -> Step:
        # Room is kept for later steps in their compact form. A far limit is seldom reached, so
        # it must not take the room of the steps that do come.
        later = max(self.plan.max_steps - step.index - 1, 0) * self.plan.settings.max_rows
        reserved = min(later * (len(self.plan.stages) + 1) * _ROW_BYTES, self._most_reserved)
        if step.nbytes + reserved > self.left:
            step = compacted(step, distribution)
        self.left -= step.nbytes
        return step


def compacted(step: Step, distribution: Callable[[int], Distribution] | None = None) -> Step:
    """What is known now, kept as a partial row for each stage. `distribution` spares a replay."""
    short_enough = 2 * _MOST_SURVIVORS if step.approximate else 3 * TOP_ENTRIES
    if max(row.entries for row in step.stored) <= short_enough:
        return step
    rows, summaries = [], dict[tuple[int, int], TokenSummary]()
    for row in range(len(step.prefixes)):
        d = (distribution or step.distribution)(row)
        chosen = [c.token_id for c in step.candidates if c.parent == row]
        summaries |= {(row, token_id): TokenSummary.of(d, token_id) for token_id in chosen}
        ids = _worth_listing(d, [*chosen, *step.plan.settings.eos_token_id])
        rows.append([_shortened(result, ids, chosen) for result in (d.raw, *d.stages)])
    raw, *effects = zip(*rows, strict=True)
    held = MappingProxyType(dict(enumerate(effects)))
    return replace(step, stored=raw, effects=held, summaries=summaries)


def _worth_listing(d: Distribution, wanted: list[int]) -> Tensor:
    """The model's favourites, each stage's best two, and the survivors if they are few."""
    left = d.final.survivors or 0
    left = left if left <= _MOST_SURVIVORS else 0
    counts = [(d.raw, max(TOP_ENTRIES, left + 1)), (d.final, max(left, 2))]
    counts += [(result, 2) for result in d.stages[:-1]]
    best = (token_id for result, count in counts for token_id in result.best(count))
    return torch.tensor([*wanted, *best], dtype=torch.long)


def _shortened(result: StageResult, ids: Tensor, chosen: list[int]) -> PartialRow:
    row = result.row
    if result.stage and row.alive == 0 and row.survivors() <= _MOST_SURVIVORS:
        ids = torch.tensor(row.best(int(row.survivors())), dtype=torch.long)
    return PartialRow.shortened(row, ids, chosen)
