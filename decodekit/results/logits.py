"""How a trace holds a row of scores: whole, or as its top entries and facts about the others."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from decodekit.stages.base import REMOVED

TOP_ENTRIES = 128
MOST_ENTRIES = 512  # a row with no more survivors than this lists them all
ROW_OVERHEAD = 400  # bytes, beside the entries
_AGREED = 1e-4  # between two scores that count as one
_FAR_BELOW = 1e4  # alive, but with no mass at any likely temperature


@dataclass(frozen=True, slots=True)
class PartialRow:
    """The scores of the listed tokens, and what is known of the others. NaN is unknown."""

    size: int
    # Bytes, because small tensors that outlive large ones fragment the heap.
    packed_ids: bytes = b""  # int32
    packed_values: bytes = b""  # float32
    tail: float = math.nan  # the log-sum-exp of the others' scores
    ceiling: float = math.inf  # none of the others is higher
    alive: int | None = None  # how many of the others are not removed
    entropy: float = math.nan  # of the whole row
    # For chosen tokens under the ceiling: the rank, and the mass of all that are no likelier.
    standings: Mapping[int, tuple[int, float]] = field(default_factory=dict)

    @classmethod
    def listing(
        cls, size: int, ids: Tensor, values: Tensor, tail: float, ceiling: float
    ) -> PartialRow:
        packed = (part.cpu().numpy().tobytes() for part in (ids.int(), values.float()))
        return cls(size, next(packed), next(packed), tail, ceiling, 0 if tail == REMOVED else None)

    @property
    def ids(self) -> Tensor:
        return torch.from_numpy(np.frombuffer(self.packed_ids, np.int32).astype(np.int64))

    @property
    def values(self) -> Tensor:
        return torch.from_numpy(np.frombuffer(self.packed_values, np.float32).copy())

    @property
    def others(self) -> int:
        return self.size - len(self.packed_ids) // 4

    @property
    def nbytes(self) -> int:
        return 2 * len(self.packed_ids) + ROW_OVERHEAD

    @property
    def normaliser(self) -> float:
        return float(torch.cat([self.values.double(), torch.tensor([self.tail])]).logsumexp(0))

    def dense(self, others: float = math.nan) -> Tensor:
        """[vocabulary], with one value for all the others unless they are removed."""
        row = torch.full((self.size,), REMOVED if self.alive == 0 else others)
        return row.index_copy_(0, self.ids, self.values)

    def extremes(self, touched: Iterable[int]) -> Tensor:
        """[4, vocabulary]: the flattest row that these facts allow, two steep ones, and a spare.

        What later stages make of the real row lies between what they make of these. The steep
        ones put the tokens that a penalty or bias can touch at the ceiling, and at the bottom.
        """
        rows = self.dense(REMOVED).repeat(4, 1)
        if not (count := self.others if self.alive is None else self.alive):
            return rows
        kind = torch.zeros(self.size).index_fill_(0, torch.tensor([*touched], dtype=torch.long), 1)
        kind[self.ids] = 2
        plain, marked = ((kind == which).nonzero()[:, 0] for which in (0, 1))
        whole, part = divmod(math.exp(min(self.tail - self.ceiling, math.log(count))), 1)
        steep = self.ceiling - _FAR_BELOW - torch.arange(count)
        steep[: int(whole)] = self.ceiling
        steep[int(whole) : int(whole) + 1] = self.ceiling + math.log(max(part, 1e-30))
        flat = torch.full((count,), self.tail - math.log(count))
        flat[-1] -= _AGREED  # or a filter that keeps ties would seem sure to keep them all
        rows[::3, torch.cat([plain, marked])[:count]] = flat
        rows[1, torch.cat([plain, marked])[:count]] = steep
        rows[2, torch.cat([marked, plain])[:count]] = steep
        rows[2, marked] = self.ceiling
        return rows

    def agreed(self, extremes: Tensor) -> PartialRow:
        """What is known after more stages, given what they made of `extremes`."""
        values = extremes[:, self.ids]
        same = torch.isclose(values, values[0], rtol=1e-6, atol=_AGREED).all(0)
        ids = self.ids[same]
        others = extremes.index_fill(1, ids, REMOVED).double()
        logprobs = extremes.double().log_softmax(-1)
        known = _one_value(extremes.double().logsumexp(-1)) or not (others > REMOVED).any()
        tail = float(others[0].logsumexp(0)) if known else math.nan
        alive = set((others > REMOVED).sum(-1).tolist())
        entropies = -(logprobs.exp() * logprobs).nansum(-1)
        return replace(
            PartialRow.listing(self.size, ids, values[0, same], tail, float(others.max())),
            alive=alive.pop() if len(alive) == 1 else None,
            entropy=float(entropies[0]) if _one_value(entropies) else math.nan,
        )


Row = Tensor | PartialRow  # a tensor is [vocabulary], shared with the cache and never handed out


def dense(row: Row) -> Tensor:
    """[vocabulary], with NaN where it is unknown. Do not write to it."""
    return row.dense() if isinstance(row, PartialRow) else row


def _one_value(values: Tensor) -> bool:
    return bool(values.max() - values.min() <= _AGREED)
