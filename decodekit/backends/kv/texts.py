"""A prefix as the store files it: two tokens share a slot if all labels up to them are equal."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from decodekit.backends.kv.tree import Labels
from decodekit.tokens.prefix import Prefix


class Text(NamedTuple):
    prefix: Prefix
    ids: tuple[int, ...]  # with a 0 for each virtual token
    labels: Labels
    opening: int  # how many of the first tokens must be read in one pass

    def up_to(self, end: int) -> Text:
        return Text(self.prefix, self.ids[:end], self.labels[:end], self.opening)

    def unshared(self) -> Text:
        return self._replace(labels=(object(),) * len(self.ids))


def by_tokens(prefix: Prefix, virtual: int = 0) -> Text:
    """For a precise model, whose keys and values do not depend on how they were computed."""
    ids = (0,) * virtual + prefix.ids()
    return Text(prefix, ids, ((prefix.prompt.other_inputs, ids[0]), *ids[1:]), virtual)


def by_passes(prefix: Prefix, virtual: int, starts_afresh: Callable[[Prefix], bool]) -> Text:
    """For any other model. A token's label is the key of the prefix whose pass reads it."""
    later, first = [], prefix
    while first.parent and not starts_afresh(first):
        later.append(first.key)
        first = first.parent
    opening = virtual + first.length
    labels = (first.key,) * opening + tuple(reversed(later))
    return Text(prefix, (0,) * virtual + prefix.ids(), labels, opening)
