"""How a trace holds a step's logits: whole, or as the top entries and the tail's mass."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from decodekit.stages.base import REMOVED

TOP_ENTRIES = 128
TOP_ROW_BYTES = TOP_ENTRIES * 12 + 4  # an int64 id and a float32 value each, and the tail


@dataclass(frozen=True, eq=False)
class ExactRows:
    rows: tuple[Tensor, ...]  # [vocabulary] each, shared with the prefix cache and never handed out

    def dense(self, row: int | None = None) -> Tensor:
        """A fresh tensor: [rows, vocabulary], or [1, vocabulary] for one row."""
        return torch.stack(self.rows if row is None else [self.rows[row]])


@dataclass(frozen=True, eq=False)
class TopRows:
    ids: Tensor  # [rows, entries]
    values: Tensor  # [rows, entries]
    tail: Tensor  # [rows, 1]: the one value that gives the other tokens their total mass
    size: int

    @classmethod
    def of(cls, dense: Tensor, chosen: tuple[list[int], list[int]]) -> TopRows:
        """`chosen` holds the rows and the ids of tokens that are kept however they rank."""
        priority = dense.clone()
        priority[chosen] = math.inf
        ids = priority.topk(min(TOP_ENTRIES, dense.shape[-1])).indices
        others = max(dense.shape[-1] - ids.shape[-1], 1)
        tail = dense.scatter(-1, ids, REMOVED).logsumexp(-1, keepdim=True) - math.log(others)
        return cls(ids, dense.gather(-1, ids), tail, dense.shape[-1])

    def dense(self, row: int | None = None) -> Tensor:
        rows = slice(None) if row is None else [row]
        return self.tail[rows].repeat(1, self.size).scatter_(-1, self.ids[rows], self.values[rows])


Rows = ExactRows | TopRows
