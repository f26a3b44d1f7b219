"""The keys and values of all layers in one tensor, with room to grow in place."""

import torch
from torch import Tensor

_ROOM = 64  # columns, at least


class Past:
    """`crop` and `reorder_cache` act as those of transformers' caches do."""

    def __init__(self, layers: int, rows: int, heads: int, size: int) -> None:
        self._store = torch.empty(layers, rows, heads, 0, size, dtype=torch.float32)
        self._width = 0
        self._common = 0  # leading columns that are the same in every row

    def extend(self, count: int) -> Tensor:
        """[layers, rows, heads, width, size]. The caller fills the last `count` columns."""
        held, self._width = self._held(), self._width + count
        if self._width > self._store.shape[3]:
            self._store = self._allocate(held.shape[1])
            self._store[:, :, :, : held.shape[3]] = held
        return self._held()

    def crop(self, change: int) -> None:
        self._width += change
        self._common = min(self._common, self._width)

    def reorder_cache(self, rows: Tensor) -> None:
        held, sources = self._held(), rows.tolist()
        if len(sources) == held.shape[1]:  # beams trade places, but their prompt stays put
            tail = held[:, :, :, self._common :]
            tail.copy_(tail[:, rows])
        else:
            self._store = self._allocate(len(sources))
            for row, source in enumerate(sources):
                self._store[:, row, :, : self._width] = held[:, source]
        if len(set(sources)) == 1:
            self._common = self._width

    def _held(self) -> Tensor:
        return self._store[:, :, :, : self._width]

    def _allocate(self, rows: int) -> Tensor:
        layers, _, heads, _, size = self._store.shape
        columns = self._width + max(_ROOM, self._width // 8)
        return self._store.new_empty(layers, rows, heads, columns, size)
