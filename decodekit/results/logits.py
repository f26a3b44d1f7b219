"""How a trace holds a row of scores: whole, or as its top entries and facts about the others."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from decodekit.stages.base import REMOVED
from decodekit.stages.ranking import entropy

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
        kind = np.zeros(self.size, np.int8)
        kind[[*touched]], kind[self.ids.numpy()] = 1, 2
        plain, marked = (np.flatnonzero(kind == which) for which in (0, 1))
        last, first = (np.concatenate(pair)[:count] for pair in ((plain, marked), (marked, plain)))
        whole, part = divmod(math.exp(min(self.tail - self.ceiling, math.log(count))), 1)
        steep = self.ceiling - _FAR_BELOW - torch.arange(count)
        steep[: int(whole)] = self.ceiling
        steep[int(whole) : int(whole) + 1] = self.ceiling + math.log(max(part, 1e-30))
        flat = torch.full((count,), self.tail - math.log(count))
        flat[-1] -= _AGREED  # or a filter that keeps ties would seem sure to keep them all
        array = rows.numpy()  # its indexing is several times faster than torch's
        array[0, last], array[1, last], array[2, first] = flat, steep, steep
        array[2, marked], array[3] = self.ceiling, array[0]
        return rows

    def agreed(self, extremes: Tensor) -> PartialRow:
        """What is known after more stages, given what they made of `extremes`."""
        ids = self.ids
        values, others = extremes[:, ids], extremes.index_fill(1, ids, REMOVED)
        counts = np.count_nonzero(others.numpy() > REMOVED, -1)
        same = torch.isclose(values, values[0], rtol=1e-6, atol=_AGREED).all(0)
        if counts.max() > 0 and counts.min() < (self.alive or self.others):
            same &= self.values >= self.ceiling  # a cut among the others could fall anywhere
        others[:, ids[~same]] = values[:, ~same]
        counts += (values[:, ~same] > REMOVED).sum(-1).numpy()
        tail = ceiling = REMOVED
        if counts.any():
            tails, ceiling = others.logsumexp(-1), float(others.max())
            totals = tails.logaddexp(values[0, same].logsumexp(0))
            tail = float(tails[0]) if _one_value(totals) else math.nan
        known = not math.isnan(tail)
        entropies = entropy(extremes if counts.any() and known else values)
        return replace(
            PartialRow.listing(self.size, ids[same], values[0, same], tail, ceiling),
            alive=int(counts[0]) if counts.min() == counts.max() else None,
            entropy=float(entropies[0]) if known and _one_value(entropies) else math.nan,
        )


Row = Tensor | PartialRow  # a tensor is [vocabulary], shared with the cache and never handed out


def dense(row: Row) -> Tensor:
    """[vocabulary], with NaN where it is unknown. Do not write to it."""
    return row.dense() if isinstance(row, PartialRow) else row


def _one_value(values: Tensor) -> bool:
    return bool(values.max() - values.min() <= _AGREED)
