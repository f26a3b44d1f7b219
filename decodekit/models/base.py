"""What a backend implements: prefixes in, logits out.

The rest of the library does not call `forward`. It asks `model.cache`, which adds the lock and
remembers the answers.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from decodekit.checks.values import expect, text
from decodekit.models.cache import RowCache
from decodekit.models.identity import Identity
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import Vocabulary

KV_BYTES = 2**30


class ModelUnavailable(ConnectionError):
    """A model in another process gave no logits."""

    during: tuple[Any, Model] | None = None  # the run that was waiting for them, and its model


class Model(ABC):
    """Only `forward` is required."""

    backend = "custom"
    batches_prompts = True  # whether one forward pass can hold different prompts
    dtype: str | None = None  # of its arithmetic, where that is known
    # Whether logits agree to float32 rounding however they are computed: in one pass or stepwise,
    # alone or in a batch. 16-bit and quantised models are not precise.
    precise = True
    served_name: str | None = None  # what its server calls it, if it runs on one
    kv_state: Any = None  # where `forward` keeps its KV cache between calls; None starts afresh
    kv_bytes = KV_BYTES  # its budget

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
        self.forward_calls = 0
        self.cache = RowCache(self)

    @abstractmethod
    def forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        """Logits at each prefix's last `keep` positions: [rows, keep, vocabulary]."""

    def reset(self) -> None:
        """Forget any state that `forward` keeps."""
        self.kv_state = None

    def identity(self) -> Identity:
        """Read before each run. A backend whose logits can change overrides it."""
        return Identity(dtype=self.dtype)

    def lacks_past(self, prefix: Prefix) -> bool:
        """Whether the KV cache lacks the step before this one. Asked if it is not `precise`."""
        return False

    def can_run_in_background(self) -> bool:
        """False if a pass that nobody asked for would disturb the model's owner."""
        return True

    def interrupt(self) -> None:  # noqa: B027
        """From another thread, end a wait for logits with an error, if the backend can."""

    def in_dtype(self, dtype: str) -> Model:
        """A copy with these same weights in another precision."""
        raise ValueError(f"The {self.backend} backend cannot change a model's precision.")

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    @property
    def pads_rows(self) -> bool:
        """Whether any prefixes may share a pass, whatever their lengths, and come out as alone."""
        return self.precise and self.batches_prompts and self.decoder_start_id is None

    def clear_cache(self) -> None:
        self.cache.clear()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts with an empty cache, and has a lock of its own."""
        return vars(self) | {"cache": (type(self.cache), self.cache.max_bytes), "kv_state": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind, max_bytes = state["cache"]
        vars(self).update(state, cache=kind(self, max_bytes))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


def check_model(model: Any) -> None:
    expect(model, Model, "a model from dk.load or dk.FunctionModel")
