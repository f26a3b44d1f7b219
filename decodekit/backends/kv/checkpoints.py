"""State that is not stored per token: a recurrent layer's, or an encoder's output."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple


class Saved(NamedTuple):
    state: Any
    nbytes: int


class Checkpoints:
    """Saved states by key. The least recently used are evicted first."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._held: OrderedDict[Hashable, Saved] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held

    def use(self, key: Hashable) -> Any:
        self._held.move_to_end(key)
        return self._held[key].state

    def put(self, key: Hashable, saved: Saved) -> None:
        self.drop([key])
        self._held[key] = saved
        self.nbytes += saved.nbytes

    def drop(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            if key in self._held:
                self.nbytes -= self._held.pop(key).nbytes

    def trim(self, max_bytes: int, min_count: int) -> None:
        while self.nbytes > max_bytes and len(self._held) > min_count:
            self.nbytes -= self._held.popitem(last=False)[1].nbytes
