"""The model that the loop sees: prefixes in, logits out, with a cache in between."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from decodekit.checks.values import expect, text
from decodekit.models.cache import Passes, PrefixCache, lasting_copy
from decodekit.models.turns import Turns
from decodekit.results.logits import PartialRow, Row
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import Vocabulary

CACHE_BYTES = 384 * 2**20
# The most that one pass along a text returns: 64 MiB of float32. glibc takes blocks under 32 MiB
# from the heap, where cached rows would split each freed one, and it would grow at every pass.
_PASS_LOGITS = 2**24


class ModelUnavailable(ConnectionError):
    """A model in another process gave no logits."""

    during: tuple[Any, Model] | None = None  # the run that was waiting for them, and its model


class Model(ABC):
    """A backend implements `forward`, and `reset` if it holds state between calls."""

    backend = "custom"
    batches_prompts = True  # whether one forward pass can hold different prompts
    dtype: str | None = None  # of its arithmetic, where that is known
    # Whether logits agree to float32 rounding however they are computed: in one pass or stepwise,
    # alone or in a batch. 16-bit and quantised models are not precise.
    precise = True
    fingerprint: str | None = None  # the latest result of `read_fingerprint`
    _state: Any = None  # where a backend keeps its KV state
    _turn: ref[Passes] | None = None  # the run whose passes that state has come through
    _done: Sequence[bytes] = ()  # and their keys

    def __init__(
        self,
        name: str,
        vocabulary: Vocabulary,
        generation_config: Mapping[str, Any],
        context_length: int | None = None,
        decoder_start_id: int | None = None,  # set for an encoder-decoder model
    ) -> None:
        self.name = text("name", str(name))
        self.vocabulary = vocabulary
        self.generation_config = dict(generation_config)
        self.context_length = context_length
        self.decoder_start_id = decoder_start_id
        self.cache = PrefixCache(CACHE_BYTES)
        self.forward_calls = 0
        self.turns = Turns()

    @abstractmethod
    def forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        """Logits at each prefix's last `keep` positions: [rows, keep, vocabulary]."""

    def reset(self) -> None:  # noqa: B027
        """Forget any state that `forward` keeps."""

    def read_fingerprint(self) -> str | None:
        """A cheap digest of the weights in force, the same on any machine. None if unknown.

        It is read before each run, so this is also where `dtype` and `precise` are kept true.
        """
        return None

    def interrupt(self) -> None:  # noqa: B027
        """From another thread, end a wait for logits with an error, if the backend can."""

    def can_rewind(self, prefix: Prefix) -> bool:
        """Whether `forward([prefix], 1)` would feed only the last token, on the state it holds."""
        return False

    def in_dtype(self, dtype: str) -> Model:
        """A copy with these same weights in another precision."""
        raise ValueError(f"The {self.backend} backend cannot change a model's precision.")

    def refresh(self) -> None:
        """Forget what was computed with other weights, as before training or an adapter."""
        with self.turns.take():
            if (now := self.read_fingerprint()) != self.fingerprint:
                self.clear_cache()
                self.fingerprint = now

    def conditions(self) -> object:
        """What must hold still for passes that nobody asked for. None rules them out."""
        self.refresh()
        return (self.fingerprint,)

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    def logits(self, prefixes: Sequence[Prefix], passes: Passes | None = None) -> list[Tensor]:
        """The next token's logits for each prefix. They belong to the cache: do not write.

        `passes` holds what the same run asked for before.
        """
        batch, passes = list(dict.fromkeys(prefixes)), passes or Passes()
        with self.turns.take():
            route, rows = self._look_up(batch, passes)
            if any(row is None for row in rows.values()):
                # Cached rows ride along. That is nearly free, and keeps their KV state in step.
                fresh = self._forward(batch, keep=1) if self.precise else self._catch_up(passes)
                self._remember(rows, batch, fresh[:, 0], route)
            return [row for prefix in prefixes if (row := rows[prefix]) is not None]

    def cached(self, prefixes: Sequence[Prefix], passes: Passes) -> list[Tensor | None]:
        """`logits`, with None for those that it would have to compute."""
        with self.turns.take():
            _, rows = self._look_up(list(dict.fromkeys(prefixes)), passes)
        return [rows[prefix] for prefix in prefixes]

    def rows(
        self, prefixes: Sequence[Prefix], passes: Passes | None = None, entries: int = 0
    ) -> Sequence[Row]:
        """`logits`, or partial rows where those cost less. `entries` is a guess at enough."""
        return self.logits(prefixes, passes)

    def fuller(self, prefix: Prefix, row: PartialRow, entries: int, offset: bool) -> PartialRow:
        """One of `rows`, nearer to that many entries and to true logits. Itself at the limit."""
        return row

    def rows_along(self, last: Prefix) -> Iterator[Row]:
        """`logits_along`, as `rows`."""
        return self.logits_along(last)

    def logits_along(self, last: Prefix) -> Iterator[Tensor]:
        """The logits from which each token of `last` was picked, as a run would get them."""
        self.refresh()
        prefixes, passes = last.before(), Passes()
        if not self.precise:
            yield from (self.logits([prefix], passes)[0] for prefix in prefixes)
            return
        size = max(_PASS_LOGITS // self.vocab_size, 1)
        for start in range(0, len(prefixes), size):
            with self.turns.take():
                rows = {p: self.cache.get(p.key) for p in prefixes[start : start + size]}
                if span := list(dropwhile(lambda p: rows[p] is not None, rows)):  # noqa: B023
                    self._remember(rows, span, self._forward(span[-1:], keep=len(span))[0])
            yield from (row for row in rows.values() if row is not None)

    def recompute(self, root: Prefix) -> Tensor:
        """The logits after a prompt, with no trust in anything that is held."""
        with self.turns.take():
            self.refresh()
            self.reset()
            return self._forward([root], keep=1)[0, 0].float()

    def clear_cache(self) -> None:
        with self.turns.take():
            self.cache.clear()
            self._done = ()
            self.reset()

    def _look_up(self, batch: list[Prefix], passes: Passes) -> tuple[bytes, dict[Prefix, Any]]:
        route = b"" if self.precise else passes.add(batch)
        return route, {prefix: self.cache.get(route + prefix.key) for prefix in batch}

    def _catch_up(self, passes: Passes) -> Tensor:
        """The last batch's logits, from the state that an undisturbed run would have reached."""
        done, other = self._done, self._turn and self._turn()
        self._done, self._turn = (), ref(passes)
        if other and other is not passes:
            other.parked, self._state, done = (self._state, list(done)), None, ()
        if passes.parked:
            (self._state, done), passes.parked = passes.parked, None
        keys = passes.keys
        start = bisect_left(
            range(min(len(done), len(keys) - 1)), True, key=lambda i: done[i] != keys[i]
        )
        first, *more = passes.batches[start]
        if start < len(done) and (more or not self.can_rewind(first)):
            start = 0
        if not start:
            self.reset()
        for at in range(start, len(keys)):
            if at > start:
                self.turns.give_way()
            logits = self._forward(passes.batches[at], keep=1)
            self._done = keys[: at + 1]
        return logits

    def _forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        self._done = ()
        with torch.inference_mode():
            logits = self.forward(prefixes, keep)
        self.forward_calls += 1
        return logits

    def _remember(
        self, rows: dict[Prefix, Any], batch: Sequence[Prefix], fresh: Tensor, route: bytes = b""
    ) -> None:
        for prefix, row in zip(batch, fresh.unbind(), strict=True):
            if rows[prefix] is None:
                rows[prefix] = lasting_copy(row)
                self.cache.put(route + prefix.key, rows[prefix])

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts with an empty cache, and has a lock of its own."""
        fresh = {"cache": type(self.cache)(self.cache.max_bytes), "_turn": None, "_done": ()}
        return vars(self) | fresh | {"turns": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, turns=Turns())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


def check_model(model: Any) -> None:
    expect(model, Model, "a model from dk.load or dk.FunctionModel")
