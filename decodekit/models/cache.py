"""The prefix cache: logits by prefix key, least recently used out first."""

from collections import OrderedDict

from torch import Tensor

_ENTRY_BYTES = 512  # the key, the tensor object and the dictionary slot


class PrefixCache:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0
        self._rows: OrderedDict[bytes, Tensor] = OrderedDict()

    def get(self, key: bytes) -> Tensor | None:
        if key in self._rows:
            self._rows.move_to_end(key)
        return self._rows.get(key)

    def put(self, key: bytes, row: Tensor) -> None:
        self._rows[key] = row
        # A model's rows are all one size. Counting them cannot drift after an interrupt.
        size = row.nbytes + _ENTRY_BYTES
        while self._rows and len(self._rows) * size > self.max_bytes:
            self._rows.popitem(last=False)
        self.nbytes = len(self._rows) * size

    def clear(self) -> None:
        self._rows.clear()
        self.nbytes = 0
