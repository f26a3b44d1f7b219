"""A prefix with a label for each token. Two tokens share a slot if all labels up to them match."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from decodekit.backends.kv.tree import Labels
from decodekit.tokens.prefix import Prefix


class Text(NamedTuple):
    prefix: Prefix
    ids: tuple[int, ...]  # with a 0 for each virtual token
    labels: Labels
    prefill: int  # how many of the first tokens must be fed in one pass

    def up_to(self, end: int) -> Text:
        return Text(self.prefix, self.ids[:end], self.labels[:end], self.prefill)

    def unshared(self) -> Text:
        """A copy that neither reuses cached tokens nor lets another text reuse its own."""
        return self._replace(labels=(object(),) * len(self.ids))


def by_tokens(prefix: Prefix, virtual: int = 0) -> Text:
    """Label by token id. A precise model's keys and values are the same however it is fed."""
    ids = (0,) * virtual + prefix.ids()
    return Text(prefix, ids, ((prefix.prompt.other_inputs, ids[0]), *ids[1:]), virtual)


def by_passes(prefix: Prefix, virtual: int, is_prefill: Callable[[Prefix], bool]) -> Text:
    """Label by the prefix whose pass feeds the token, for a model whose rounding depends on it."""
    later, first = [], prefix
    while first.parent and not is_prefill(first):
        later.append(first.key)
        first = first.parent
    prefill = virtual + first.length
    labels = (first.key,) * prefill + tuple(reversed(later))
    return Text(prefix, (0,) * virtual + prefix.ids(), labels, prefill)
