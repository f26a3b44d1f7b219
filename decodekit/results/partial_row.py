"""A row that lists only its top tokens: a server's, or one that was shortened to save memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from decodekit.results.row import Row
from decodekit.stages.base import REMOVED

TOP_ENTRIES = 128
ROW_OVERHEAD = 400  # bytes, beside the entries
TOLERANCE = 1e-4  # in nats: a figure whose bounds are this close counts as known
_LEAST_TAIL = 1e-5  # what float32 log-probabilities can leave unaccounted for


@dataclass(frozen=True)
class PartialRow(Row):
    """With only its size, it is a row of which nothing is known."""

    is_whole = False
    size: int
    # Bytes, because small tensors that outlive large ones fragment the heap.
    packed_ids: bytes = b""  # int32
    packed_values: bytes = b""  # float32
    tail: float = math.nan
    ceiling: float = math.inf
    alive: float = math.nan
    is_logprobs: bool = False
    # What was worked out while the row was whole: its entropy and, for each chosen token under
    # the ceiling, its `rank` and `mass_up_to`.
    whole_entropy: float = math.nan
    low_ranks: Mapping[int, tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def listing(
        cls, size: int, ids: Tensor, values: Tensor, tail: float, ceiling: float, alive: float
    ) -> PartialRow:
        packed_ids, packed_values = (t.cpu().numpy().tobytes() for t in (ids.int(), values.float()))
        return cls(size, packed_ids, packed_values, tail, ceiling, alive)

    @classmethod
    def of_logprobs(cls, size: int, logprobs: Mapping[int, float], ceiling: float) -> PartialRow:
        """What a server reports. The others have the mass that is left, each up to `ceiling`."""
        ids = torch.from_numpy(np.fromiter(logprobs, np.int64, len(logprobs)))
        values = torch.from_numpy(np.fromiter(logprobs.values(), np.float64, len(logprobs)))
        mass = float(values.exp().sum())
        if len(ids) == size or ceiling == REMOVED:
            row = cls.listing(size, ids, values - math.log(mass), REMOVED, REMOVED, 0)
        else:
            left = max(1 - mass, min(math.exp(max(ceiling, -700)), _LEAST_TAIL))
            total, tail = math.log(mass + left), math.log(left)
            ceiling = min(ceiling, tail) - total
            row = cls.listing(size, ids, values - total, tail - total, ceiling, math.nan)
        return replace(row, is_logprobs=True)

    @classmethod
    def shortened(cls, row: Row, ids: Tensor, chosen: Iterable[int]) -> PartialRow:
        """The same row, listing only these ids. The ranks of the `chosen` tokens stay known."""
        # No index as long as a whole row is made: freed, it would leave a hole in the heap.
        ids, places = row.find(ids.cpu().unique())
        values = row.values.cpu()
        dropped = values.index_fill(0, places, REMOVED)
        tail, ceiling = row.tail, row.ceiling
        if count := int((dropped > REMOVED).count_nonzero()):
            tail = float(dropped.logsumexp(0).double().logaddexp(torch.tensor(tail).double()))
            ceiling = max(ceiling, float(dropped.max()))
        alive = row.alive + count
        low = (i for i in chosen if not row.score(i) >= ceiling and not math.isnan(row.rank(i)))
        return replace(
            cls.listing(row.size, ids, values[places], tail, ceiling, alive),
            is_logprobs=row.is_logprobs,
            whole_entropy=row.entropy(),
            low_ranks={i: (row.rank(i), row.mass_up_to(i)) for i in low},
        )

    def as_logits(self, offset: float) -> PartialRow:
        """`offset` is what a server's log-probabilities lack."""
        values = (self.values + offset).numpy().tobytes()
        tail, ceiling = self.tail + offset, self.ceiling + offset
        return replace(self, packed_values=values, tail=tail, ceiling=ceiling, is_logprobs=False)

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
    def nbytes(self) -> int:
        return 2 * len(self.packed_ids) + ROW_OVERHEAD

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        places = torch.isin(self.ids, ids).nonzero()[:, 0]
        return self.ids[places], places

    def entropy(self) -> float:
        """Unless it was recorded, it is known only if the others have too little mass to matter."""
        if not math.isnan(self.whole_entropy):
            return self.whole_entropy
        if self.survivors() == 0:
            return 0.0
        total = self.normaliser()
        listed = float(torch.special.entr((self.values.double() - total).exp()).sum())
        if self.alive == 0:
            return listed
        mass = math.exp(self.tail - total)
        low, high = total - self.ceiling, total - self.tail + math.log(max(self.others, 1))
        return listed + mass * (low + high) / 2 if mass * (high - low) <= TOLERANCE else math.nan

    def best(self, count: int) -> list[int]:
        values, places = self.values.topk(min(count, self.entries))
        return list(self.ids[places[values >= self.ceiling]].tolist())

    def score(self, token_id: int) -> float:
        places = np.flatnonzero(np.frombuffer(self.packed_ids, np.int32) == token_id)
        if not len(places):
            return REMOVED if self.alive == 0 else math.nan
        return float(np.frombuffer(self.packed_values, np.float32)[places[0]])

    def prob(self, token_id: int) -> float:
        return float(np.float32(math.exp(self.logprob(token_id))))

    def logprob(self, token_id: int) -> float:
        score = self.score(token_id)
        return REMOVED if score == REMOVED else score - self.normaliser()

    def rank(self, token_id: int) -> float:
        if not (score := np.float32(self.score(token_id))) >= np.float32(self.ceiling):
            return self.low_ranks.get(token_id, (math.nan, math.nan))[0]
        return int((self.values > float(score)).count_nonzero()) + 1

    def mass_up_to(self, token_id: int) -> float:
        if not (score := np.float32(self.score(token_id))) >= np.float32(self.ceiling):
            return self.low_ranks.get(token_id, (math.nan, math.nan))[1]
        return 1 - float(self._listed_probs()[self.values > float(score)].double().sum())

    def kept(self, token_id: int) -> float:
        if math.isnan(score := self.score(token_id)):
            return 1.0 if self.alive == self.others else math.nan
        return float(score > REMOVED)

    def mass_removed_in(self, later: Row) -> float:
        if later.alive not in (0, later.others):
            return math.nan
        # The later row lists either all that it keeps, or all that it removes.
        lists_kept = later.alive == 0
        named = later.ids[(later.values > REMOVED) == lists_kept]
        here = torch.isin(self.ids, named)
        if int(here.count_nonzero()) < len(named) and self.alive != 0:
            return math.nan
        mass = float(self._listed_probs()[here].sum())
        return float(np.clip(1 - mass if lists_kept else mass, 0, 1))

    def scores(self, unlisted: float = math.nan) -> Tensor:
        row = torch.full(
            (self.size,), REMOVED if self.alive == 0 else unlisted, dtype=torch.float32
        )
        return row.index_copy_(0, self.ids, self.values)

    def probs(self) -> Tensor:
        row = torch.full((self.size,), 0.0 if self.alive == 0 else math.nan, dtype=torch.float32)
        return row.index_copy_(0, self.ids, self._listed_probs())

    def masks(self) -> tuple[Tensor, Tensor]:
        scores = self.scores(0.0 if self.alive == self.others else math.nan)
        return scores > REMOVED, scores.isnan()

    def _listed_probs(self) -> Tensor:
        values = self.values
        return (values.double() - self.normaliser()).exp().float().where(values != REMOVED, 0.0)
