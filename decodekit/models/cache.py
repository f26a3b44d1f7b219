"""How the library gets a model's logits: under its lock, and from memory where they are known."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile
from typing import Any
from weakref import proxy

import numpy as np
import torch
from torch import Tensor

from decodekit.models.identity import UNKNOWN_IDENTITY, Identity
from decodekit.models.lock import ModelLock
from decodekit.results.row import Row, WholeRow
from decodekit.tokens.prefix import Prefix, digest

CACHE_BYTES = 384 * 2**20
ENTRY_BYTES = 512  # the key, the row's objects and the dictionary slot
# The most that one pass along a text returns: 64 MiB of float32. glibc takes blocks under 32 MiB
# from the heap, where cached rows would split each freed one, and it would grow at every pass.
_PASS_LOGITS = 2**24


class BatchHistory:
    """The batches that one run has asked of a model that is not precise.

    A row's rounding depends on every batch that it has been in. So once the run has had company
    in a pass, its prefixes are given keys that stand for all of its batches so far.
    """

    def __init__(self) -> None:
        self._route = b""
        self._latest: dict[Prefix | None, Prefix] = {}
        self._batches: dict[Prefix, list[Prefix]] = {}

    def add(self, batch: list[Prefix]) -> list[Prefix]:
        """The batch, with those keys."""
        if not (self._route or batch[1:]):
            return batch
        self._route = digest(b"".join([self._route, b":", *(prefix.key for prefix in batch)]))
        keyed = [
            replace(p, key=digest(self._route + p.key), parent=self._latest.get(p.parent, p.parent))
            for p in batch
        ]
        self._latest = dict(zip(batch, keyed, strict=True))
        self._batches |= dict.fromkeys(keyed, keyed)
        return keyed

    def batch_of(self, prefix: Prefix) -> list[Prefix]:
        return self._batches.get(prefix, [prefix])


class RowCache:
    """Rows by prefix, least recently used out first."""

    def __init__(self, model: Any, max_bytes: int = CACHE_BYTES) -> None:
        self._model: Any = proxy(model)  # so that dropping the model frees it at once
        self.max_bytes, self.nbytes, self.lock = max_bytes, 0, ModelLock()
        self.identity = UNKNOWN_IDENTITY  # of the model that the rows came from
        self._rows: OrderedDict[bytes, Row] = OrderedDict()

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
            keyed = self._keyed(batch, history)
            rows: dict[Prefix, Any] = {prefix: self.get(prefix.key) for prefix in keyed}
            if None in rows.values():
                # Where company changes the rounding, cached rows are computed along.
                wanted = [p for p in keyed if rows[p] is None or not self._model.precise]
                self._catch_up(wanted, history)
                self._remember(rows, wanted, self._forward(wanted, 1)[:, 0])
            found = dict(zip(batch, rows.values(), strict=True))
            return [found[prefix] for prefix in prefixes]

    def rows_along(self, last: Prefix, whole: bool = False) -> Iterator[Row]:
        """The row from which each token of `last` was picked. `whole` is for a server's."""
        self.refresh()
        prefixes = last.before()
        if not self._model.precise:
            yield from (self.rows([prefix])[0] for prefix in prefixes)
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
        batch = list(dict.fromkeys(prefixes))
        with self.lock.claim():
            rows = [self.get(prefix.key) for prefix in self._keyed(batch, history)]
        return list(map(dict(zip(batch, rows, strict=True)).get, prefixes))

    def holds(self, prefix: Prefix) -> bool:
        """Whether a run of one sequence would find its row here."""
        return prefix.key in self._rows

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

    def discard(self, prefix: Prefix) -> None:
        with self.lock.claim():
            if (row := self._rows.pop(prefix.key, None)) is not None:
                self.nbytes -= row.nbytes + ENTRY_BYTES

    def room(self, row_bytes: int) -> int:
        """How many rows of this size it can hold."""
        return self.max_bytes // (row_bytes + ENTRY_BYTES)

    def clear(self) -> None:
        with self.lock.claim():
            self._rows.clear()
            self.nbytes = 0
            self._model.reset()

    def _keyed(self, batch: list[Prefix], history: BatchHistory) -> list[Prefix]:
        return batch if self._model.precise else history.add(batch)

    def _catch_up(self, batch: list[Prefix], history: BatchHistory) -> None:
        """Repeat the run's earlier passes that the KV cache has lost, so that it rounds alike."""
        lost: list[list[Prefix]] = []
        while not self._model.precise and (
            row := next(filter(self._model.lacks_past, batch), None)
        ):
            assert row.parent
            lost.append(batch := history.batch_of(row.parent))
        for earlier in reversed(lost):
            self._forward(earlier, 1)
            self.lock.yield_if_wanted()

    def _forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        with torch.inference_mode():
            logits: Tensor = self._model.forward(prefixes, keep)
        self._model.forward_calls += 1
        return logits

    def _remember(self, rows: dict[Prefix, Any], batch: Sequence[Prefix], fresh: Tensor) -> None:
        for prefix, logits in zip(batch, fresh.unbind(), strict=True):
            if rows[prefix] is None:
                rows[prefix] = WholeRow(_lasting_copy(logits))
                self.put(prefix.key, rows[prefix])


def _lasting_copy(row: Tensor) -> Tensor:
    """A float32 copy, so that one row does not keep its whole batch alive."""
    if not row.is_cpu:
        return row.to(torch.float32, copy=True)
    # torch aligns what it allocates, so a freed row's place is just too small for the next row.
    return torch.from_numpy(np.empty(len(row), np.float32)).copy_(row)
