"""What all servers share. A server gives the likeliest tokens, and every stage is run here."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from secrets import token_hex
from typing import Any

import torch
from torch import Tensor

from decodekit.backends.server.cache import ReplyCache
from decodekit.backends.server.client import Client
from decodekit.models.base import Model
from decodekit.models.identity import Identity
from decodekit.results.partial_row import PartialRow
from decodekit.results.row import Row
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import Vocabulary

# Suffixes for the displayed name of a server's model, and of the model in a logged reply.
SERVED, LOGGED = " (on a server)", " (from a reply)"
_PROBE_ENTRIES = 5
_PROBE_NOISE = 1e-3  # between log-probabilities from two identical requests


class ServerModel(Model):
    backend = "server"
    batches_prompts = False  # a server keeps the KV cache of few prompts
    precise = False
    cache: ReplyCache
    weights_digest: str | None = None  # of what the server says about its weights

    def __init__(
        self,
        client: Client,
        served: str,
        vocabulary: Vocabulary,
        config: Mapping[str, Any],
        context: int | None,  # the server's, which must also hold the one generated token
    ) -> None:
        self.served_name = client.redacted(served)
        super().__init__(self.served_name + SERVED, vocabulary, config, context and context - 1)
        self.client, self.served, self.cache = client, served, ReplyCache(self)
        self.most_entries = vocabulary.size  # lowered when the server refuses more
        self._probed: tuple[Row, str] | None = None  # the probe's row, and an id for that model

    @property
    def url(self) -> str:
        return self.client.url

    @abstractmethod
    def top(self, ids: Sequence[int], entries: int, afresh: bool = False) -> PartialRow:
        """The log-probabilities of the likeliest tokens. `afresh` bypasses its KV cache."""

    def offset(self, ids: Sequence[int], row: Row) -> float | None:
        """The constant that turns the row's log-probabilities into logits. None if unknown."""
        return None

    def identity(self) -> Identity:
        """Other weights can be deployed under the same name, so a short prompt probes the model."""
        now = self._probe()
        if self._probed is None or self._has_changed(self._probed[0], now):
            self._probed = now, token_hex(16)
        return Identity(self.weights_digest, self.dtype, self._probed[1])

    def _probe(self) -> Row:
        ids = [self.vocab_size * eighth // 8 for eighth in (1, 2, 3)][: self.context_length]
        return self.top(ids, min(_PROBE_ENTRIES, self.most_entries), afresh=True)

    def _has_changed(self, then: Row, now: Row) -> bool:
        """A busy server rounds differently each time. A second probe measures that noise."""
        if (change := _distance(then, now)) <= _PROBE_NOISE:
            return False
        again = self._probe()
        return min(change, _distance(then, again)) > max(_PROBE_NOISE, 4 * _distance(now, again))

    def reset(self) -> None:
        self.most_entries = self.vocab_size

    def interrupt(self) -> None:
        self.client.interrupt()

    def forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        spans = ([*prefix.before(), prefix][-keep:] for prefix in prefixes)
        rows = ([self.cache.whole_row(prefix).scores() for prefix in span] for span in spans)
        return torch.stack(list(map(torch.stack, rows)))


def _distance(one: Row, other: Row) -> float:
    """The most by which they are known to differ on a token's log-probability."""

    def gap(a: Row, b: Row, token_id: int) -> float:
        own, theirs = a.score(token_id), b.score(token_id)
        return own - b.ceiling if math.isnan(theirs) else abs(own - theirs)

    pairs = ((one, other), (other, one))
    return max((gap(a, b, i) for a, b in pairs for i in a.best(a.entries)), default=0.0)
