"""The fallback when the pool cannot replace a model's own cache, which can then only grow."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import cache_utils as caches

from decodekit.backends.kv.texts import Text
from decodekit.backends.pytorch.encoder import Encoded

_RUNS = 2  # how many runs can alternate, and each keep its cache


class OwnCache(NamedTuple):
    rows: dict[tuple[Any, ...], int]  # by their labels
    cache: Any
    encoded: Encoded | None


class OwnCaches:
    def __init__(self) -> None:
        self._held: deque[OwnCache] = deque(maxlen=_RUNS)
        self._model_returns_cache = True

    def lacks_past(self, text: Text) -> bool:
        return self._model_returns_cache and self._find([text]) is None

    def take(self, texts: Sequence[Text]) -> OwnCache | None:
        """The cache of these texts without their last tokens. It is removed, as a pass edits it."""
        if (at := self._find(texts)) is None:
            return None
        held = self._held[at]
        del self._held[at]
        rows = [held.rows[text.labels[:-1]] for text in texts]
        if rows == list(range(len(held.rows))):
            return held
        if not _can_reorder(held.cache):
            return None
        held.cache.reorder_cache(torch.tensor(rows))
        return held._replace(encoded=held.encoded and held.encoded.rows(rows))

    def keep(self, texts: Sequence[Text], cache: Any, encoded: Encoded | None) -> None:
        rows = {text.labels: row for row, text in enumerate(texts)}
        self._model_returns_cache = isinstance(cache, caches.Cache)
        if self._model_returns_cache and len(rows) == len(texts):
            self._held.append(OwnCache(rows, cache, encoded))

    def _find(self, texts: Sequence[Text]) -> int | None:
        width = max(len(text.labels) for text in texts)
        for at, held in enumerate(self._held):
            # Padding for a longer row that has ended could push the others past the context.
            is_as_wide = max(map(len, held.rows)) == width - 1
            if is_as_wide and all(text.labels[:-1] in held.rows for text in texts):
                return at
        return None


def _can_reorder(cache: Any) -> bool:
    """A model's own subclass may hold more state, which its base's method would leave as it is."""
    return type(cache).__module__ == caches.__name__ or "reorder_cache" in vars(type(cache))
