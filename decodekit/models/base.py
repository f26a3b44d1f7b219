"""The model that the loop sees: prefixes in, logits out, with a cache in between."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from decodekit.checks.values import expect
from decodekit.models.cache import PrefixCache
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import Vocabulary

CACHE_BYTES = 2**29


class Model(ABC):
    """A backend implements `forward`, and `reset` if it holds state between calls."""

    backend = "custom"
    batches_prompts = True  # whether one forward pass can hold different prompts
    dtype: str | None = None  # of its arithmetic, where that is known
    # Whether logits agree to float32 rounding however they are computed: in one pass or stepwise,
    # alone or in a batch. 16-bit and quantised models are not precise.
    precise = True
    fingerprint: str | None = None  # the latest result of `read_fingerprint`

    def __init__(
        self,
        name: str,
        vocabulary: Vocabulary,
        generation_config: Mapping[str, Any],
        context_length: int | None = None,
        decoder_start_id: int | None = None,  # set for an encoder-decoder model
    ) -> None:
        self.name = name
        self.vocabulary = vocabulary
        self.generation_config = dict(generation_config)
        self.context_length = context_length
        self.decoder_start_id = decoder_start_id
        self.cache = PrefixCache(CACHE_BYTES)
        self.forward_calls = 0
        self._lock = RLock()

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

    def can_rewind(self, prefix: Prefix) -> bool:
        """Whether `forward([prefix], 1)` would feed only the last token, on the state it holds."""
        return False

    def in_dtype(self, dtype: str) -> Model:
        """A copy with these same weights in another precision."""
        raise ValueError(f"The {self.backend} backend cannot change a model's precision.")

    def refresh(self) -> None:
        """Forget what was computed with other weights, as before training or an adapter."""
        with self._lock:
            if (now := self.read_fingerprint()) != self.fingerprint:
                self.clear_cache()
                self.fingerprint = now

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    def logits(self, prefixes: Sequence[Prefix]) -> list[Tensor]:
        """The next token's logits for each prefix. They belong to the cache: do not write."""
        with self._lock:
            rows = {prefix: self.cache.get(prefix.key) for prefix in prefixes}
            # Cached rows ride along. That is nearly free, and keeps their KV state in step.
            batch = list(rows) if any(row is None for row in rows.values()) else []
            fresh = self._forward(batch, keep=1)[:, 0].unbind() if batch else ()
            return self._remember(dict(zip(batch, fresh, strict=True)), rows, prefixes)

    def logits_along(self, last: Prefix) -> list[Tensor]:
        """The logits from which each token of `last` was picked, in at most one forward pass."""
        prefixes = [Prefix.root(last.prompt), *last.path()][:-1]
        with self._lock:
            rows = {prefix: self.cache.get(prefix.key) for prefix in prefixes}
            missing = [prefix for prefix in prefixes if rows[prefix] is None]
            span = prefixes[missing[0].position :] if missing else []
            fresh = self._forward(span[-1:], keep=len(span))[0].unbind() if span else ()
            return self._remember(dict(zip(span, fresh, strict=True)), rows, prefixes)

    def clear_cache(self) -> None:
        with self._lock:
            self.cache.clear()
            self.reset()

    def _forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        with torch.inference_mode():
            logits = self.forward(prefixes, keep)
        self.forward_calls += 1
        return logits

    def _remember(
        self,
        fresh: Mapping[Prefix, Tensor],
        cached: Mapping[Prefix, Tensor | None],
        wanted: Sequence[Prefix],
    ) -> list[Tensor]:
        rows = {}
        for prefix, row in cached.items():
            if row is None:
                # A copy, so that one row does not keep its whole batch alive.
                row = fresh[prefix].to(torch.float32, copy=True)
                self.cache.put(prefix.key, row)
            rows[prefix] = row
        return [rows[prefix] for prefix in wanted]

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts with an empty cache, and has a lock of its own."""
        return vars(self) | {"cache": PrefixCache(self.cache.max_bytes), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=RLock())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


def check_model(model: Any) -> None:
    expect(model, Model, "a model from dk.load or dk.FunctionModel")
