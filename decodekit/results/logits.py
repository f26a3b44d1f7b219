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
_NORMALISED = 1e-3  # how far from 0 the log of a sum of probabilities may be
_LEAST_TAIL = 1e-5  # what float32 log-probabilities can leave unaccounted for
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

    @classmethod
    def of_logprobs(cls, size: int, logprobs: Mapping[int, float], ceiling: float) -> PartialRow:
        """What a server reports. The others have the mass that is left, each up to `ceiling`."""
        ids = torch.from_numpy(np.fromiter(logprobs, np.int64, len(logprobs)))
        values = torch.from_numpy(np.fromiter(logprobs.values(), np.float64, len(logprobs)))
        mass, others = float(values.exp().sum()), size - len(ids)
        if not others or ceiling == REMOVED:
            return cls.listing(size, ids, values - math.log(mass), REMOVED, REMOVED)
        left = max(1 - mass, min(math.exp(max(ceiling, -700)), _LEAST_TAIL))
        total, tail = math.log(mass + left), math.log(left)
        return cls.listing(size, ids, values - total, tail - total, min(ceiling, tail) - total)

    def shifted(self, offset: float) -> PartialRow:
        values = (self.values + offset).numpy().tobytes()
        return replace(
            self, packed_values=values, tail=self.tail + offset, ceiling=self.ceiling + offset
        )

    def narrowed(self, wanted: Tensor) -> PartialRow:
        """The same row, listing only these of its ids."""
        kept, values = torch.isin(self.ids, wanted), self.values
        dropped = values[~kept & (values > REMOVED)].double()
        tail = float(torch.cat([dropped, dropped.new_tensor([self.tail])]).logsumexp(0))
        ceiling = float(torch.cat([dropped, dropped.new_tensor([self.ceiling])]).max())
        row = self.listing(self.size, self.ids[kept], values[kept], tail, ceiling)
        alive = None if self.alive is None else self.alive + len(dropped)
        return replace(row, alive=alive, entropy=self.entropy, standings=self.standings)

    @property
    def lacks_offset(self) -> bool:
        """Whether these are log-probabilities: the logits, less an unknown amount.

        A row that was once whole is told apart by its entropy, which a server does not give.
        """
        return math.isnan(self.entropy) and abs(self.normaliser) < _NORMALISED

    @property
    def ids(self) -> Tensor:
        return torch.from_numpy(np.frombuffer(self.packed_ids, np.int32).astype(np.int64))

    @property
    def values(self) -> Tensor:
        return torch.from_numpy(np.frombuffer(self.packed_values, np.float32).copy())

    @property
    def entries(self) -> int:
        return len(self.packed_ids) // 4

    @property
    def others(self) -> int:
        return self.size - self.entries

    @property
    def nbytes(self) -> int:
        return 2 * len(self.packed_ids) + ROW_OVERHEAD

    @property
    def normaliser(self) -> float:
        values = self.values.double()
        return float(torch.cat([values, values.new_tensor([self.tail])]).logsumexp(0))

    @property
    def implied_entropy(self) -> float:
        """The entropy, if the others have too little mass to change it."""
        total = self.normaliser
        listed = float(torch.special.entr((self.values.double() - total).exp()).sum())
        if self.alive == 0:
            return listed
        mass = math.exp(self.tail - total)
        low, high = total - self.ceiling, total - self.tail + math.log(max(self.others, 1))
        return listed + mass * (low + high) / 2 if mass * (high - low) <= _AGREED else math.nan

    def dense(self, others: float = math.nan) -> Tensor:
        """[vocabulary], with one value for all the others unless they are removed."""
        row = torch.full((self.size,), REMOVED if self.alive == 0 else others, dtype=torch.float32)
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
        steep = self.ceiling - _FAR_BELOW - torch.arange(count, dtype=rows.dtype)
        steep[: int(whole)] = self.ceiling
        steep[int(whole) : int(whole) + 1] = self.ceiling + math.log(max(part, 1e-30))
        flat = rows.new_full((count,), self.tail - math.log(count))
        flat[-1] -= _AGREED  # or a filter that keeps ties would seem sure to keep them all
        array = rows.numpy()  # its indexing is several times faster than torch's
        array[0][last], array[1][last], array[2][first] = flat.numpy(), steep.numpy(), steep.numpy()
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
            tails, ceiling = _log_sums(others), float(others.max())
            totals = tails.logaddexp(values[0, same].logsumexp(0))
            tail = float(tails[0]) if _one_value(totals) else math.nan
        known = not math.isnan(tail)
        entropies = _entropies(extremes if counts.any() and known else values)
        counted = counts.min() == counts.max() and (self.alive is not None or not counts.any())
        return replace(
            PartialRow.listing(self.size, ids[same], values[0, same], tail, ceiling),
            alive=int(counts[0]) if counted else None,
            entropy=float(entropies[0]) if known and _one_value(entropies) else math.nan,
        )


Row = Tensor | PartialRow  # a tensor is [vocabulary], shared with the cache and never handed out


def dense(row: Row) -> Tensor:
    """[vocabulary], with NaN where it is unknown. Do not write to it."""
    return row.dense() if isinstance(row, PartialRow) else row


# `exp`, and so `logsumexp`, is several times slower than `softmax` on scores that underflow.
def _log_sums(scores: Tensor) -> Tensor:
    best = scores.amax(-1)
    return (best - scores.log_softmax(-1).amax(-1)).where(best.isfinite(), best)


def _entropies(scores: Tensor) -> Tensor:
    return -(scores.softmax(-1) * scores.log_softmax(-1)).nansum(-1)


def _one_value(values: Tensor) -> bool:
    return bool(values.max() - values.min() <= _AGREED)
