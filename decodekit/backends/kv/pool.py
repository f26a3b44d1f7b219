"""The keys and values of every cached token. A slot is one token's row in each tensor."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodekit.backends.kv.tree import PADDING


class Pool:
    def __init__(self) -> None:
        self.capacity = 0  # in slots. Each tensor grows to it when it is next written to.
        self.slot_bytes = 0
        self.tensors: dict[Hashable, Tensor] = {}  # [slots, heads, size] each

    def sized_for(self, name: Hashable, states: Tensor) -> Tensor:
        """The tensor of that name, made or grown to `capacity`. `states` is [..., heads, size]."""
        old = self.tensors.get(name)
        if old is not None and len(old) == self.capacity:
            return old
        new = states.new_empty(self.capacity, *states.shape[-2:])
        if old is None:
            new[PADDING] = 0
        else:
            new[: len(old)] = old
        self.tensors[name] = new
        if old is None:
            self.slot_bytes += new[0].nbytes
        return new


class Columns:
    """One pass's view of the pool. Rows are padded on the left, so all end in the same column."""

    def __init__(self, pool: Pool, slots: np.ndarray, past: int) -> None:
        """`slots` is [rows, width]. The pass fills those from column `past` on."""
        self.slots, self.past, self.width = slots, past, slots.shape[1]
        self._pool = pool
        self._indices: dict[tuple[Any, ...], Tensor] = {}  # layers mostly use the same ones

    def write(self, name: Hashable, states: Tensor, start: int) -> None:
        """`states` is [rows, new, heads, size]."""
        slots = self._index(start, start + states.shape[1], 1, states.device)
        held = self._pool.sized_for(name, states)
        held.index_copy_(0, slots, states.flatten(0, 1).to(held.dtype))

    def by_head(self, name: Hashable, start: int, end: int) -> Tensor:
        """A copy [rows, heads, columns, size], laid out as transformers' caches lay theirs out."""
        held = self._pool.tensors[name]
        _, heads, size = held.shape
        found = held.view(-1, size).index_select(0, self._index(start, end, heads, held.device))
        return found.view(len(self.slots), heads, end - start, size)

    def by_token(self, name: Hashable, index: Tensor | slice) -> Tensor:
        """[tokens, heads, size], for an index from `locate`."""
        held = self._pool.tensors[name]
        return held[index] if isinstance(index, slice) else held.index_select(0, index)

    def _index(self, start: int, end: int, heads: int, device: torch.device) -> Tensor:
        key = start, end, heads, device
        if key not in self._indices:
            index = self.slots[:, None, start:end] * heads + np.arange(heads)[:, None]
            self._indices[key] = torch.from_numpy(index.ravel()).to(device)
        return self._indices[key]


def locate(slots: np.ndarray) -> Tensor | slice:
    """An index of these slots: a slice if they are consecutive, which avoids a copy."""
    flat = slots.ravel()
    if (np.diff(flat) == 1).all():
        return slice(int(flat[0]), int(flat[-1]) + 1)
    return torch.from_numpy(flat)
