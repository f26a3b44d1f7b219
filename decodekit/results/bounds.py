"""Follow a partial row through stages, at the cost of its entries.

The listed tokens go through each stage as they are. For the others there is only an upper bound on
each score, and an interval for their total mass. A result is known where all that agree on it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodekit.config.options import setting_ids
from decodekit.results.partial_row import TOLERANCE, PartialRow
from decodekit.results.row import Row
from decodekit.stages.base import REMOVED, History, Stage
from decodekit.stages.filters import Epsilon, Filter, MinP, Mirostat, TopK, TopP, Xtc
from decodekit.stages.internlm import LengthScaling
from decodekit.stages.own.custom import Custom
from decodekit.stages.penalties import RepetitionPenalty
from decodekit.stages.temperature import Greedy, LogSoftmax, Temperature

# Filters that can be bounded. The rest weigh the entropy or spread of scores that are not known.
_BY_RANK = Greedy | TopK | MinP
_BY_MASS = TopP | Epsilon | Mirostat | Xtc
_MOST_STAND_INS = 2**14
_FAR_BELOW = 1e4  # a score this far under the ceiling is alive, but has no mass


def needing_true_logits(stages: Sequence[Stage]) -> Stage | None:
    """The first stage that would act otherwise if all logits were raised by the same amount."""
    early = takewhile(lambda stage: not isinstance(stage, LogSoftmax), stages)
    kinds = RepetitionPenalty | LengthScaling
    return next((s for s in early if s.keeps_effect or isinstance(s, kinds)), None)


def run_partial(
    stages: Sequence[Stage], raw: Row, history: History, effects: Mapping[int, Row]
) -> list[Row]:
    """The raw row, and then the row after each stage: as recorded, or as far as it follows."""
    rows, bounds = [raw], _Bounds.of(raw) if stages else None
    blind = needing_true_logits(stages) if raw.is_logprobs else None
    for place, stage in enumerate(stages):
        if place in effects:
            rows.append(effects[place])
            bounds = None if place + 1 in effects else _Bounds.of(rows[-1])
        elif history.position < stage.from_step:
            rows.append(rows[-1])
        else:
            bounds = _after(stage, bounds, history) if bounds and stage is not blind else None
            rows.append(bounds.to_row() if bounds else PartialRow(raw.size))
    return rows


@dataclass(frozen=True)
class _Bounds:
    size: int
    ids: Tensor  # ascending, because stages settle ties by id
    values: Tensor
    # Of the tokens that are not listed:
    ceiling: float
    low: float  # the least and the most that the log of their total mass can be
    high: float
    alive: float

    @classmethod
    def of(cls, row: Row) -> _Bounds | None:
        if row.ceiling == math.inf:
            return None
        ids, order = row.ids.sort()
        low = high = row.tail
        if math.isnan(row.tail):
            low, high = REMOVED, row.ceiling + math.log(max(row.others, 1))
        ceiling = float(np.float32(row.ceiling))
        return cls(row.size, ids, row.values.cpu()[order], ceiling, low, high, row.alive)

    @property
    def others(self) -> int:
        return self.size - len(self.ids)

    @property
    def most_alive(self) -> float:
        return self.others if math.isnan(self.alive) else self.alive

    @property
    def total(self) -> float:
        """The log-sum-exp of all scores."""
        listed = float(self.values.double().logsumexp(0))
        least, most = (float(np.logaddexp(listed, tail)) for tail in (self.low, self.high))
        return most if most == least or most - least <= TOLERANCE else math.nan

    def to_row(self) -> PartialRow:
        middle = float(np.logaddexp(self.low, self.high)) - math.log(2)
        tail = math.nan if math.isnan(self.total) else middle
        return PartialRow.listing(self.size, self.ids, self.values, tail, self.ceiling, self.alive)

    def with_no_others(self, ids: Tensor, values: Tensor) -> _Bounds:
        return _Bounds(self.size, ids, values, REMOVED, REMOVED, REMOVED, 0)


def _after(stage: Stage, b: _Bounds, history: History) -> _Bounds | None:
    """None if nothing is known after the stage."""
    if isinstance(stage, Mirostat) and math.isnan(history.prefixes[0].total):
        return None
    if getattr(stage, "penalize_prompt", False) and not history.prompt_length:
        return None  # a logged reply need not say what its prompt was
    if stage.keeps_effect:  # it needs every score, and a user's own may be known only by its record
        is_runnable = not (b.others or isinstance(stage, Custom))
        return replace(b, values=stage(b.values[None], history)[0]) if is_runnable else None
    if isinstance(stage, Temperature):
        return _heated(stage, b, history)
    if isinstance(stage, LogSoftmax):
        return _normalised(b)
    if isinstance(stage, Filter | Greedy):
        return _filtered(stage, b, history)
    return _adjusted(stage, b, history)


def _heated(stage: Temperature, b: _Bounds, history: History) -> _Bounds:
    """The others' new mass lies between that of the flattest and the steepest way to share it."""
    scaled = stage(torch.cat([b.values, b.values.new_tensor([b.ceiling])])[None], history)[0]
    if b.alive == 0:
        return replace(b, values=scaled[:-1])
    t, count = max(stage.temperature, stage.floor), math.log(b.most_alive)

    def flat(mass: float) -> float:
        return count + (mass - count) / t

    def steep(mass: float) -> float:
        return mass - b.ceiling + b.ceiling / t

    low, high = (flat(b.low), steep(b.high)) if t < 1 else (steep(b.low), flat(b.high))
    return replace(b, values=scaled[:-1], ceiling=float(scaled[-1]), low=low, high=high)


def _normalised(b: _Bounds) -> _Bounds | None:
    if not math.isfinite(total := b.total):
        return None
    values = (torch.cat([b.values, b.values.new_tensor([b.ceiling])]).double() - total).float()
    low, high = b.low - total, b.high - total
    return replace(b, values=values[:-1], ceiling=float(values[-1]), low=low, high=high)


def _filtered(stage: Stage, b: _Bounds, history: History) -> _Bounds | None:
    is_alive, is_above = b.values > REMOVED, b.values > b.ceiling
    least = max(getattr(stage, "top_k", 0), getattr(stage, "min_keep", 0))  # tokens that it keeps
    if least >= int(is_alive.count_nonzero()) + b.most_alive:
        return b
    if b.alive == 0:
        return replace(b, values=stage(b.values[None], history)[0])
    if isinstance(stage, TopK) and least > (above := int(is_above.count_nonzero())):
        cut = _cut_among_others(b, b.values, is_above | ~is_alive)
        if stage.keep_ties:
            return cut
        high = min(cut.high, cut.ceiling + math.log(least - above))
        return replace(cut, high=high, alive=math.nan if math.isnan(b.alive) else least - above)
    if least > max(int(is_above.count_nonzero()), 1) or (others := _stand_ins(stage, b)) is None:
        return None
    rows = len(others)
    each = replace(history, prefixes=history.prefixes * rows, samples=history.samples * rows)
    after = stage(torch.cat([others, b.values.expand(rows, -1)], 1), each)
    others_after, values = after[:, : others.shape[1]], after[:, others.shape[1] :]
    agreed = (values == values[0]).all(0)
    if agreed.all() and torch.equal(others_after, others):
        return replace(b, values=values[0])  # even the lowest stand-in is left
    if (others_after > REMOVED).any() or (values[:, ~is_above] > REMOVED).any():
        return _cut_among_others(b, values[0], (agreed & is_above) | ~is_alive)
    if agreed.all():
        return b.with_no_others(b.ids, values[0])
    return _cut_among_others(b.with_no_others(b.ids, b.values), values[0], agreed)


def _stand_ins(stage: Stage, b: _Bounds) -> Tensor | None:
    """[rows, n]: scores for the others, a row for each extreme of their mass.

    No filter here tells two rows apart by more than that mass and the highest score. The last
    column is the lowest that an unlisted token can be.
    """
    ceiling = min(b.ceiling, float(np.float32(b.high)))
    if isinstance(stage, _BY_RANK):
        return b.values.new_tensor([[ceiling, ceiling - _FAR_BELOW]])
    if not isinstance(stage, _BY_MASS) or b.high - ceiling > math.log(_MOST_STAND_INS):
        return None
    if isinstance(stage, Xtc):  # it counts the tokens above its threshold
        likeliest = math.exp(ceiling - np.logaddexp(float(b.values.logsumexp(0)), b.low))
        if likeliest >= stage.xtc_threshold or stage.min_keep > 1:
            return None
    masses = b.values.new_tensor([b.low, max(b.low, ceiling), b.high]).double()
    counts = (masses - ceiling).exp()[:, None]  # in tokens at the ceiling
    shares = (counts - torch.arange(math.ceil(float(counts.max())) + 1)).clamp(0, 1)
    scores = (ceiling + shares.log()).float()
    scores[:, -1] = ceiling - _FAR_BELOW
    return scores


def _cut_among_others(b: _Bounds, values: Tensor, is_known: Tensor) -> _Bounds:
    """Any of the others may have gone. Listed tokens whose fate is as open join them."""
    unsure = b.values[~is_known].double()
    ceiling = max([b.ceiling, *unsure.tolist()])
    high = float(np.logaddexp(b.high, float(unsure.logsumexp(0))))
    return _Bounds(b.size, b.ids[is_known], values[is_known], ceiling, REMOVED, high, math.nan)


@dataclass(frozen=True)
class _RenumberedHistory(History):
    columns: Tensor | None = None  # the id that each column stands for, ascending

    @cached_property
    def ids(self) -> Tensor:
        assert self.columns is not None
        real = torch.tensor(self.prefixes[0].ids(), dtype=torch.long)
        return torch.searchsorted(self.columns, real).expand(len(self.prefixes), -1)


def _adjusted(stage: Stage, b: _Bounds, history: History) -> _Bounds:
    """A penalty, a bias or a ban, which treats each token by itself.

    It runs on a small vocabulary: the listed tokens, those that it may single out, and one that
    stands for all the rest. Unlisted tokens are tried at their highest and at their lowest.
    """
    named = [i for _, ids in setting_ids(stage.parameters) for i in ids]
    seen = history.prefixes[0].ids() if "penalize_prompt" in stage.parameters else ()
    columns = torch.cat([b.ids, b.ids.new_tensor([*named, *seen, b.size])]).unique()
    was_listed = torch.isin(columns, b.ids)
    before = b.values.new_tensor([[b.ceiling], [b.ceiling - _FAR_BELOW]]).repeat(1, len(columns))
    before[:, was_listed] = b.values
    twice = history.prefixes * 2, history.samples * 2, history.seed, history.device
    after = _renumbered(stage, columns)(before, _RenumberedHistory(*twice, columns=columns))
    is_known, is_moved = after[0] == after[1], (after != before).any(0) & ~was_listed
    rest_is_gone, rest_is_moved = bool(after[0, -1] == REMOVED), bool(is_moved[-1])
    listed = was_listed | (is_known & is_moved)
    listed[-1] = False
    ids, values, unsure = columns[listed], after[0, listed], after[0, ~is_known].double()
    if not len(unsure):
        return b.with_no_others(ids, values)
    all_alive = b.alive == b.others
    alive = b.size - len(ids) if all_alive else b.alive if len(ids) == len(b.ids) else math.nan
    if rest_is_gone:
        low, high = REMOVED, float(unsure.logsumexp(0))
        alive = len(unsure) if all_alive else math.nan
    elif rest_is_moved:
        low, high = REMOVED, float(unsure.max()) + math.log(b.most_alive)
    else:
        left = math.exp(min(b.low - b.ceiling, 700)) - int(is_moved.count_nonzero())
        low = b.ceiling + math.log(left) if left > 0 else REMOVED
        high = float(np.logaddexp(b.high, float(unsure[unsure > b.ceiling].logsumexp(0))))
    return _Bounds(b.size, ids, values, float(unsure.max()), low, high, alive)


def _renumbered(stage: Stage, columns: Tensor) -> Stage:
    """The same stage, with each id that it names replaced by that id's column."""
    column = {token_id: place for place, token_id in enumerate(columns.tolist())}
    changes: dict[str, Any] = {}
    for name, _ in setting_ids(stage.parameters):
        value = getattr(stage, name)
        if name == "logit_bias":
            changes[name] = tuple((column[i], bias) for i, bias in value)
        elif name == "bad_words_ids":
            changes[name] = tuple(tuple(map(column.get, word)) for word in value)
        else:
            changes[name] = tuple(map(column.get, value))
    if breakers := getattr(stage, "breaker_ids", None):
        changes["breaker_ids"] = frozenset(column[i] for i in breakers if i in column)
    return replace(stage, **changes)
