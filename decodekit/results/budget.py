"""Keep a trace within `max_trace_bytes`: past it, a step keeps partial rows."""

from dataclasses import replace
from types import MappingProxyType

import torch
from torch import Tensor

from decodekit.config.plan import Plan
from decodekit.results.distributions import Distribution
from decodekit.results.logits import MOST_ENTRIES, ROW_OVERHEAD, TOP_ENTRIES, PartialRow
from decodekit.results.stage_result import StageResult
from decodekit.results.step import Step, TokenSummary
from decodekit.stages.base import REMOVED
from decodekit.stages.ranking import top

_ROW_BYTES = 8 * (TOP_ENTRIES + 16) + ROW_OVERHEAD  # of a usual partial row


class TraceBudget:
    """A run's usual observer: it keeps steps whole while there is room, and then compact."""

    def __init__(self, plan: Plan, max_bytes: int | None = None) -> None:
        self.plan = plan
        self.left = plan.settings.max_trace_bytes if max_bytes is None else max_bytes

    def __call__(self, step: Step, scores: list[Tensor]) -> Step:
        # Room is kept for every later step in its compact form.
        later = max(self.plan.max_steps - step.index - 1, 0) * self.plan.settings.max_rows
        if step.nbytes + later * len(scores) * _ROW_BYTES > self.left:
            step = compacted(step, scores)
        self.left -= step.nbytes
        return step


def compacted(step: Step, scores: list[Tensor] | None = None) -> Step:
    """What is known now, kept as a partial row for each stage. `scores` spares a replay."""
    plan, rows = step.plan, []
    summaries: dict[tuple[int, int], TokenSummary] = {}
    listed = (row.entries if isinstance(row, PartialRow) else len(row) for row in step.stored)
    if max(listed) <= (2 * MOST_ENTRIES if step.approximate else 3 * TOP_ENTRIES):
        return step
    for row in range(len(step.prefixes)):
        if scores and not step.approximate:
            d = Distribution(plan.stages, [stage[row] for stage in scores], plan.vocabulary)
        else:
            d = step.distribution(row)
        chosen = [c.token_id for c in step.candidates if c.parent == row]
        summaries |= {(row, token_id): TokenSummary.of(d, token_id) for token_id in chosen}
        ids = _worth_listing(d, [*chosen, *plan.settings.eos_token_id])
        rows.append([_partial(result, ids, chosen) for result in (d.raw, *d.stages)])
    raw, *effects = zip(*rows, strict=True)
    held = MappingProxyType(dict(enumerate(effects)))
    return replace(step, stored=raw, effects=held, summaries=summaries)


def _worth_listing(d: Distribution, wanted: list[int]) -> Tensor:
    """The model's favourites, each stage's best two, and the survivors if they are few."""
    left = d.final.survivors or 0
    left = left if left <= MOST_ENTRIES else 0
    counts = [(d.raw, max(TOP_ENTRIES, left + 1)), (d.final, max(left, 2))]
    tops = [_best(r, n) for r, n in counts + [(r, 2) for r in d.stages[:-1]]]
    return torch.cat([*tops, tops[0].new_tensor(wanted)]).unique()


def _best(result: StageResult, count: int) -> Tensor:
    if isinstance(result.row, PartialRow):
        return torch.tensor(result.best(count), dtype=torch.long)
    return top(result.scores[None], count).ids[0]


def _partial(result: StageResult, ids: Tensor, chosen: list[int]) -> PartialRow:
    if isinstance(result.row, PartialRow):
        return result.row.narrowed(ids)
    scores, alive = result.scores, result.survivors or 0
    if result.stage and alive <= MOST_ENTRIES:
        ids = result.keep.nonzero()[:, 0]
    values, tail, ceiling = scores[ids], REMOVED, REMOVED
    if alive := alive - int((values > REMOVED).count_nonzero()):
        others = scores.index_fill(0, ids, REMOVED)
        tail, ceiling = float(others.logsumexp(0)), float(others.max())
    low = [token_id for token_id in chosen if scores[token_id] < ceiling]
    return replace(
        PartialRow.listing(len(scores), ids, values, tail, ceiling),
        alive=alive,
        entropy=result.entropy,
        standings={i: (result.rank(i) or 0, result.mass_up_to(i)) for i in low},
    )
