"""What all servers share: replies as partial rows, and a cache of them."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from decodekit.models.base import CACHE_BYTES, Model
from decodekit.models.cache import Passes, ReplyCache
from decodekit.models.server.client import Client
from decodekit.results.logits import TOP_ENTRIES, PartialRow, Row
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import Vocabulary

# How the names of a server's model and of a logged reply's end. `load` refuses both, so that
# nothing is contacted or fetched on the word of a saved trace.
SERVED, LOGGED = " (on a server)", " (from a reply)"


class ServerModel(Model):
    """The server gives the likeliest tokens after a prefix. Every stage and draw is done here."""

    backend = "server"
    batches_prompts = False  # a server keeps the KV state of few prompts
    precise = False
    cache: ReplyCache

    def __init__(
        self,
        client: Client,
        served: str,
        vocabulary: Vocabulary,
        config: Mapping[str, Any],
        context: int | None,  # which must also hold the token that a request asks for
    ) -> None:
        name = client.redacted(served) + SERVED
        super().__init__(name, vocabulary, config, context and context - 1)
        self.client, self.served, self.cache = client, served, ReplyCache(CACHE_BYTES)
        self.most_entries = vocabulary.size  # lowered when the server shows a limit

    @property
    def url(self) -> str:
        return self.client.url

    @abstractmethod
    def top(self, ids: Sequence[int], entries: int) -> PartialRow:
        """The log-probabilities of the likeliest tokens after these."""

    def offset(self, ids: Sequence[int], row: PartialRow) -> float | None:
        """What turns the row's log-probabilities into logits, if the server can be made to say."""
        return None

    def interrupt(self) -> None:
        self.client.interrupt()

    def rows(
        self, prefixes: Sequence[Prefix], passes: Passes | None = None, entries: int = 0
    ) -> list[PartialRow]:
        # Neighbours in this order share the most of the server's KV state.
        ordered = sorted(set(prefixes), key=Prefix.output) if prefixes[1:] else prefixes
        found = {prefix: self._first(prefix, max(entries, TOP_ENTRIES)) for prefix in ordered}
        return [found[prefix] for prefix in prefixes]

    def fuller(self, prefix: Prefix, row: PartialRow, entries: int, offset: bool) -> PartialRow:
        # A server rounds otherwise when it is asked again. So no reply replaces an earlier one,
        # and the same run meets the same rows in the same order, whatever was asked in between.
        with self.turns.take():
            while True:
                short = row.alive != 0 and row.entries < min(entries, self.most_entries)
                if not (short or (offset and row.lacks_offset)):
                    return row
                key = prefix.key + f"{row.entries}, {row.lacks_offset}".encode()
                if (better := self.cache.get(key)) is None:
                    better = (
                        self._longer(prefix, row, entries) if short else self._true(prefix, row)
                    )
                    self.cache.put(key, better)
                if (better.entries, better.lacks_offset) == (row.entries, row.lacks_offset):
                    return row
                row = better

    def rows_along(self, last: Prefix) -> Iterator[Row]:
        return (self.rows([prefix])[0] for prefix in last.before())

    def logits(self, prefixes: Sequence[Prefix], passes: Passes | None = None) -> list[Tensor]:
        """Whole rows, which take far longer to send than to compute."""
        return [self._whole(prefix) for prefix in prefixes]

    def logits_along(self, last: Prefix) -> Iterator[Tensor]:
        return map(self._whole, last.before())

    def forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        spans = ([*prefix.before(), prefix][-keep:] for prefix in prefixes)
        return torch.stack([torch.stack(self.logits(span)) for span in spans])

    def recompute(self, root: Prefix) -> Tensor:
        """A token that is left out is put at the ceiling: as near as it can be to any record."""
        row = self._true(root, self._ask(root, self.vocab_size))
        return row.dense(row.ceiling)

    def _first(self, prefix: Prefix, entries: int) -> PartialRow:
        with self.turns.take():
            if (row := self.cache.get(prefix.key)) is None:
                row = self._ask(prefix, entries)
                # A trace's first step is how its model is recognised, so it has true logits.
                row = row if prefix.position else self._true(prefix, row)
                self.cache.put(prefix.key, row)
            return row

    def _whole(self, prefix: Prefix) -> Tensor:
        row = self.fuller(prefix, self._first(prefix, self.vocab_size), self.vocab_size, True)
        if row.alive != 0 or row.lacks_offset:
            raise ValueError(
                f"This needs all the logits of {self.name}, which gives only log-probabilities, "
                f"of {row.entries:,} tokens."
            )
        return row.dense()

    def _ask(self, prefix: Prefix, entries: int) -> PartialRow:
        entries = self.vocab_size if 2 * entries > self.vocab_size else entries
        row = self.top(prefix.ids(), min(entries, self.most_entries))
        self.forward_calls += 1
        return row if row.alive == 0 else replace(row, alive=row.others)

    def _longer(self, prefix: Prefix, row: PartialRow, entries: int) -> PartialRow:
        longer = self._ask(prefix, entries)
        if longer.entries <= row.entries:
            return row
        return longer if row.lacks_offset else longer.shifted(row.normaliser)

    def _true(self, prefix: Prefix, row: PartialRow) -> PartialRow:
        if (offset := self.offset(prefix.ids(), row)) is None:
            return row
        self.forward_calls += 1
        # Logits that happen to be log-probabilities already must not pass for having no offset.
        return row.shifted(offset if abs(offset) > 2e-3 else 2e-3)
