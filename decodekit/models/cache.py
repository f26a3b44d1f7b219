"""The prefix cache: logits by prefix key, least recently used out first."""

from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodekit.tokens.prefix import Prefix

_ENTRY_BYTES = 512  # the key, the tensor object and the dictionary slot


def lasting_copy(row: Tensor) -> Tensor:
    """A float32 copy, so that one row does not keep its whole batch alive."""
    if not row.is_cpu:
        return row.to(torch.float32, copy=True)
    # torch aligns what it allocates, so a freed row's place is just too small for the next row.
    return torch.from_numpy(np.empty(len(row), np.float32)).copy_(row)


class PrefixCache:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0
        self._rows: OrderedDict[bytes, Any] = OrderedDict()

    def get(self, key: bytes) -> Any:
        if key in self._rows:
            self._rows.move_to_end(key)
        return self._rows.get(key)

    def put(self, key: bytes, row: Tensor) -> None:
        self._rows[key] = row
        # A model's rows are all one size. Counting them cannot drift after an interrupt.
        while len(self._rows) > self.room(row.nbytes):
            self._rows.popitem(last=False)
        self.nbytes = len(self._rows) * (row.nbytes + _ENTRY_BYTES)

    def room(self, row_bytes: int) -> int:
        """How many rows of this size it can hold."""
        return self.max_bytes // (row_bytes + _ENTRY_BYTES)

    def clear(self) -> None:
        self._rows.clear()
        self.nbytes = 0


class ReplyCache(PrefixCache):
    """For partial rows, which differ in size."""

    def put(self, key: bytes, row: Any) -> None:
        self._rows[key] = row
        self.nbytes += row.nbytes + _ENTRY_BYTES
        while self._rows and self.nbytes > self.max_bytes:
            self.nbytes -= self._rows.popitem(last=False)[1].nbytes + _ENTRY_BYTES


class Passes:
    """The batches that a run has asked for, in order.

    A 16-bit model's logits depend on all of them, through the rounding of its KV state.
    """

    def __init__(self) -> None:
        self.batches: list[list[Prefix]] = []
        self.keys: list[bytes] = []  # each stands for its batch and for those before it
        self.parked: tuple[Any, list[bytes]] | None = None  # its state, while others have a turn

    def add(self, batch: Sequence[Prefix]) -> bytes:
        data = b"".join([*self.keys[-1:], b":", *(prefix.key for prefix in batch)])
        self.batches.append(list(batch))
        self.keys.append(blake2b(data, digest_size=16).digest())
        return self.keys[-1]
