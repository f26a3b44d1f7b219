"""A transformers cache whose keys and values are in the store's pool.

A layer is given just the tensors that its stock class would give it, so the logits are identical.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as caches

from decodekit.backends.kv.checkpoints import Saved
from decodekit.backends.kv.pool import Columns
from decodekit.backends.kv.store import Feed

_ATTENTION = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
_RECURRENT = (
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
_POOLED = ("cumulative_length", "is_initialized", "_columns", "_layer_index")  # never checkpointed


class UnsupportedCache(Exception):
    """The model uses its cache in a way that the pool cannot follow."""


class CacheLayout:
    """The cache that `generate` would start from, as a pattern for those of each pass."""

    def __init__(self, generator: Any) -> None:
        self._blank = caches.DynamicCache(config=generator.config)
        kinds = [type(layer).__name__ for layer in self._blank.layers]
        self._recurrent = [at for at, kind in enumerate(kinds) if kind in _RECURRENT]
        self.is_recurrent = bool(self._recurrent)
        self.attends_only = all(kind in _ATTENTION for kind in kinds)
        self.is_stock = (
            bool(kinds)
            and all(kind in _ATTENTION + _RECURRENT for kind in kinds)
            and generator._supports_default_dynamic_cache()
            # In early versions, RecurrentGemma keeps its state in its modules.
            and (self.is_recurrent or not getattr(generator, "_is_stateful", False))
        )

    def cache_for(self, feed: Feed) -> Any:
        cache = copy(self._blank)
        cache.layers = [
            _pooled(layer, at, feed.columns) for at, layer in enumerate(self._blank.layers)
        ]
        for index, at in enumerate(self._recurrent):
            states = [row[index] for row in feed.resumed] or [vars(self._blank.layers[at])]
            own = vars(cache.layers[at])
            own |= _combined(states, torch.cat) | {n: own[n] for n in _POOLED if n in own}
        return cache

    def check(self, cache: Any, feed: Feed) -> None:
        """After a pass. The model must have fed its layers once, and kept nothing else."""
        lengths = {layer.cumulative_length for layer in cache.layers if isinstance(layer, _Pooled)}
        is_fed = self.is_recurrent or feed.columns.width in lengths
        has_more = vars(cache).keys() != vars(self._blank).keys()
        if has_more or not is_fed or lengths - {feed.past, feed.columns.width}:
            raise UnsupportedCache

    def checkpoints(self, cache: Any, rows: int) -> list[Saved]:
        """Each row's recurrent state."""
        if not self.is_recurrent:
            return []
        layers = (vars(cache.layers[at]) for at in self._recurrent)
        states = [{n: v for n, v in own.items() if n not in _POOLED} for own in layers]
        nbytes = sum(tensor.nbytes for state in states for tensor in _tensors(state)) // rows
        if rows == 1:
            return [Saved(states, nbytes)]
        return [Saved([_row_of(state, row) for state in states], nbytes) for row in range(rows)]


class _Pooled:
    """A mixin for a stock cache layer, which reads and writes the pool instead."""

    cumulative_length: int
    _columns: Columns
    _layer_index: int

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        columns, held = self._columns, self.cumulative_length
        self.cumulative_length += keys.shape[-2]
        if (
            keys.ndim != 4
            or (len(keys), keys.shape[2]) != (len(columns.slots), values.shape[-2])
            or self.cumulative_length > columns.width
        ):
            raise UnsupportedCache
        columns.write((self._layer_index, "keys"), keys.transpose(1, 2), held)
        columns.write((self._layer_index, "values"), values.transpose(1, 2), held)
        return self._read("keys", held), self._read("values", held)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def _read(self, part: str, held: int) -> Tensor:
        # A sliding window sees only its last cached tokens.
        start = max(held - getattr(self, "sliding_window", held + 1) + 1, 0)
        return self._columns.by_head((self._layer_index, part), start, self.cumulative_length)

    @property
    def keys(self) -> Tensor:
        raise UnsupportedCache

    values = keys


def _pooled(blank: Any, index: int, columns: Columns) -> Any:
    if not isinstance(blank, caches.DynamicLayer):
        return copy(blank)
    stock: type = type(blank)
    layer: Any = object.__new__(_pooled_class(stock))
    own = {"cumulative_length": columns.past, "_columns": columns, "_layer_index": index}
    vars(layer).update(vars(blank), is_initialized=bool(columns.past), **own)
    return layer


@cache
def _pooled_class(stock: type) -> type:
    return type(f"Pooled{stock.__name__}", (_Pooled, stock), {})


def _combined(states: Sequence[Any], join: Callable[[Any], Tensor]) -> Any:
    """A copy of the first state, with each batched tensor replaced by `join` of all states'."""
    first = states[0]
    if isinstance(first, dict):
        return copy(first) | {key: _combined([s[key] for s in states], join) for key in first}
    if isinstance(first, Tensor):
        return join(states) if first.ndim else first.clone()
    return first


def _row_of(state: Any, row: int) -> Any:
    return _combined([state], lambda tensors: tensors[0][row : row + 1].clone())


def _tensors(state: Any) -> Iterator[Tensor]:
    if isinstance(state, Tensor):
        yield state
    for value in state.values() if isinstance(state, dict) else ():
        yield from _tensors(value)
