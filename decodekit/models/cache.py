"""How the library gets a model's logits: under its lock, and from memory where they are known."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import dropwhile
from typing import Any
from weakref import proxy, ref

import numpy as np
import torch
from torch import Tensor

from decodekit.models.identity import UNKNOWN_IDENTITY, Identity
from decodekit.models.lock import ModelLock
from decodekit.results.row import Row, WholeRow
from decodekit.tokens.prefix import Prefix

CACHE_BYTES = 384 * 2**20
ENTRY_BYTES = 512  # the key, the row's objects and the dictionary slot
# The most that one pass along a text returns: 64 MiB of float32. glibc takes blocks under 32 MiB
# from the heap, where cached rows would split each freed one, and it would grow at every pass.
_PASS_LOGITS = 2**24


class BatchHistory:
    """The batches that one run has asked for, in order.

    A 16-bit model's logits depend on all of them, through the rounding of its KV cache.
    """

    def __init__(self) -> None:
        self.batches: list[list[Prefix]] = []
        self.keys: list[bytes] = []  # each stands for its batch and for those before it
        # When two runs share such a model, each keeps its own KV cache while the other runs,
        # with the keys of the batches that are in it.
        self.saved: tuple[Any, list[bytes]] | None = None

    def add(self, batch: Sequence[Prefix]) -> bytes:
        data = b"".join([*self.keys[-1:], b":", *(prefix.key for prefix in batch)])
        self.batches.append(list(batch))
        self.keys.append(blake2b(data, digest_size=16).digest())
        return self.keys[-1]


class RowCache:
    """Rows by prefix, least recently used out first."""

    def __init__(self, model: Any, max_bytes: int = CACHE_BYTES) -> None:
        self._model: Any = proxy(model)  # so that dropping the model frees it at once
        self.max_bytes, self.nbytes, self.lock = max_bytes, 0, ModelLock()
        self.identity = UNKNOWN_IDENTITY  # of the model that the rows came from
        self._rows: OrderedDict[bytes, Row] = OrderedDict()
        # The run whose batches are in the model's KV cache, and their keys.
        self._owner: ref[BatchHistory] | None = None
        self._done: Sequence[bytes] = ()

    def refresh(self) -> Identity:
        """Ask the model for its identity, and forget every row unless that is the same."""
        with self.lock.claim():
            if not (now := self._model.identity()).matches(self.identity):
                self.clear()
            self.identity = now
            return now

    def rows(
        self, prefixes: Sequence[Prefix], history: BatchHistory | None = None, entries: int = 0
    ) -> Sequence[Row]:
        """The next token's logits after each prefix.

        `history` holds what the same run asked for before. `entries` is for a server: a guess at
        how many of the top tokens will be enough.
        """
        batch, history = list(dict.fromkeys(prefixes)), history or BatchHistory()
        with self.lock.claim():
            route, rows = self._look_up(batch, history)
            if None in rows.values():
                # Cached rows ride along. That is nearly free, and keeps their KV cache in step.
                fresh = self._forward(batch, 1) if self._model.precise else self._catch_up(history)
                self._remember(rows, batch, fresh[:, 0], route)
            return [rows[prefix] for prefix in prefixes]

    def rows_along(self, last: Prefix, whole: bool = False) -> Iterator[Row]:
        """The row from which each token of `last` was picked. `whole` is for a server's."""
        self.refresh()
        prefixes, history = last.before(), BatchHistory()
        if not self._model.precise:
            yield from (self.rows([prefix], history)[0] for prefix in prefixes)
            return
        size = max(_PASS_LOGITS // self._model.vocab_size, 1)
        for start in range(0, len(prefixes), size):
            with self.lock.claim():
                rows = {p: self.get(p.key) for p in prefixes[start : start + size]}
                if span := list(dropwhile(rows.get, rows)):
                    self._remember(rows, span, self._forward(span[-1:], keep=len(span))[0])
            yield from filter(None, rows.values())

    def spans(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        """`Model.forward` under the lock, for logits that are wanted only once."""
        with self.lock.claim():
            return self._forward(prefixes, keep)

    def fetch_more(self, prefix: Prefix, row: Row, entries: int, true_logits: bool) -> Row:
        """Ask a server for more of this row's top tokens. The same row if there are no more."""
        return row

    def known(self, prefixes: Sequence[Prefix], history: BatchHistory) -> list[Row | None]:
        """`rows`, with None for those that it would have to compute."""
        with self.lock.claim():
            _, rows = self._look_up(list(dict.fromkeys(prefixes)), history)
        return [rows[prefix] for prefix in prefixes]

    def get(self, key: bytes) -> Row | None:
        if key in self._rows:
            self._rows.move_to_end(key)
        return self._rows.get(key)

    def put(self, key: bytes, row: Row) -> None:
        self._rows[key] = row
        # A model's rows are all one size. Counting them cannot drift after an interrupt.
        while len(self._rows) > self.room(row.nbytes):
            self._rows.popitem(last=False)
        self.nbytes = len(self._rows) * (row.nbytes + ENTRY_BYTES)

    def room(self, row_bytes: int) -> int:
        """How many rows of this size it can hold."""
        return self.max_bytes // (row_bytes + ENTRY_BYTES)

    def clear(self) -> None:
        with self.lock.claim():
            self._rows.clear()
            self.nbytes, self._done = 0, ()
            self._model.reset()

    def _look_up(
        self, batch: list[Prefix], history: BatchHistory
    ) -> tuple[bytes, dict[Prefix, Any]]:
        route = b"" if self._model.precise else history.add(batch)
        return route, {prefix: self.get(route + prefix.key) for prefix in batch}

    def _catch_up(self, history: BatchHistory) -> Tensor:
        """The last batch's logits, from the KV cache that an undisturbed run would have built."""
        model, done, other = self._model, self._done, self._owner and self._owner()
        self._done, self._owner = (), ref(history)
        if other and other is not history:
            other.saved, model.kv_state, done = (model.kv_state, list(done)), None, ()
        if history.saved:
            (model.kv_state, done), history.saved = history.saved, None
        keys = history.keys
        shared = range(min(len(done), len(keys) - 1))
        start = bisect_left(shared, True, key=lambda i: done[i] != keys[i])
        first, *more = history.batches[start]
        if start < len(done) and (more or not model.can_rewind(first)):
            start = 0
        if not start:
            model.reset()
        for at in range(start, len(keys)):
            if at > start:
                self.lock.yield_if_wanted()
            logits = self._forward(history.batches[at], keep=1)
            self._done = keys[: at + 1]
        return logits

    def _forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        self._done = ()
        with torch.inference_mode():
            logits: Tensor = self._model.forward(prefixes, keep)
        self._model.forward_calls += 1
        return logits

    def _remember(
        self, rows: dict[Prefix, Any], batch: Sequence[Prefix], fresh: Tensor, route: bytes = b""
    ) -> None:
        for prefix, logits in zip(batch, fresh.unbind(), strict=True):
            if rows[prefix] is None:
                rows[prefix] = WholeRow(_lasting_copy(logits))
                self.put(route + prefix.key, rows[prefix])


def _lasting_copy(row: Tensor) -> Tensor:
    """A float32 copy, so that one row does not keep its whole batch alive."""
    if not row.is_cpu:
        return row.to(torch.float32, copy=True)
    # torch aligns what it allocates, so a freed row's place is just too small for the next row.
    return torch.from_numpy(np.empty(len(row), np.float32)).copy_(row)
