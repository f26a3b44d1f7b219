"""A server's replies, as partial rows that can be made longer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from decodekit.models.cache import ENTRY_BYTES, BatchHistory, RowCache
from decodekit.results.partial_row import TOP_ENTRIES, PartialRow
from decodekit.results.row import Row, WholeRow
from decodekit.tokens.prefix import Prefix


class ReplyCache(RowCache):
    """No reply replaces an earlier one, because a server can round differently each time.

    So a rerun gets the same rows in the same order, whatever was asked in between.
    """

    def rows(
        self, prefixes: Sequence[Prefix], history: BatchHistory | None = None, entries: int = 0
    ) -> Sequence[Row]:
        # Neighbours in this order share the most of the server's KV cache.
        ordered = sorted(set(prefixes), key=Prefix.output) if prefixes[1:] else prefixes
        found = {prefix: self._first(prefix, max(entries, TOP_ENTRIES)) for prefix in ordered}
        return [found[prefix] for prefix in prefixes]

    def rows_along(self, last: Prefix, whole: bool = False) -> Iterator[Row]:
        self.refresh()
        return (self.whole_row(p) if whole else self.rows([p])[0] for p in last.before())

    def fetch_more(self, prefix: Prefix, row: Row, entries: int, true_logits: bool) -> Row:
        with self.lock.claim():
            while True:
                is_short = row.alive != 0 and row.entries < min(entries, self._model.most_entries)
                if not (is_short or (true_logits and row.is_logprobs)):
                    return row
                key = prefix.key + f"{row.entries}, {row.is_logprobs}".encode()
                if (better := self.get(key)) is None:
                    better = (
                        self._longer(prefix, row, entries)
                        if is_short
                        else self._as_logits(prefix, row)
                    )
                    self.put(key, better)
                if (better.entries, better.is_logprobs) == (row.entries, row.is_logprobs):
                    return row
                row = better

    def whole_row(self, prefix: Prefix) -> Row:
        """Every token's logit. That takes the server far longer to send than to compute."""
        size = self._model.vocab_size
        row = self.fetch_more(prefix, self._first(prefix, size), size, true_logits=True)
        if row.alive != 0 or row.is_logprobs:
            raise ValueError(
                f"This needs all the logits of {self._model.name}, which gives only "
                f"log-probabilities, of {row.entries:,} tokens."
            )
        return WholeRow(row.scores())

    def put(self, key: bytes, row: Row) -> None:
        """Evict by bytes, because these rows differ in size."""
        self._rows[key] = row
        self.nbytes += row.nbytes + ENTRY_BYTES
        while self._rows and self.nbytes > self.max_bytes:
            self.nbytes -= self._rows.popitem(last=False)[1].nbytes + ENTRY_BYTES

    def _first(self, prefix: Prefix, entries: int) -> Row:
        with self.lock.claim():
            if (row := self.get(prefix.key)) is None:
                row = self._ask(prefix, entries)
                # A trace's first step is how its model is recognised, so it has true logits.
                row = row if prefix.position else self._as_logits(prefix, row)
                self.put(prefix.key, row)
            return row

    def _ask(self, prefix: Prefix, entries: int) -> PartialRow:
        model = self._model
        # For more than half of the vocabulary, ask for all of it.
        entries = model.vocab_size if 2 * entries > model.vocab_size else entries
        row: PartialRow = model.top(prefix.ids(), min(entries, model.most_entries))
        model.forward_calls += 1
        return row if row.alive == 0 else replace(row, alive=row.others)

    def _longer(self, prefix: Prefix, row: Row, entries: int) -> Row:
        longer = self._ask(prefix, entries)
        if longer.entries <= row.entries:
            return row
        return longer if row.is_logprobs else longer.as_logits(row.normaliser())

    def _as_logits(self, prefix: Prefix, row: Row) -> Row:
        if (offset := self._model.offset(prefix.ids(), row)) is None:
            return row
        self._model.forward_calls += 1
        return cast(PartialRow, row).as_logits(offset)
