"""Whether a model is still the same. Caches, traces and workers all ask `Identity.matches`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class ModelFacts:
    """What a model's state shows with no pass, for `diagnose` and `compare`."""

    dropout: float = 0.0  # the highest rate that was in force
    # "trained" in this process or by an adapter, or from a "folder", which may hold a fine-tune.
    weights: Literal["published", "folder", "trained"] = "published"
    lora_matrices: int = 0  # the B matrices of active adapters, and how many of them are zero
    zero_matrices: int = 0
    config: Mapping[str, str] = field(default_factory=dict)  # each value as Python writes it


@dataclass(frozen=True)
class Identity:
    """All that decides a model's logits. The default is that of a model that cannot change."""

    weights: str | None = None  # a digest, with any adapters, that is the same on every machine
    dtype: str | None = None  # of its arithmetic
    # A digest of the rest, such as attributes that a user can set or what a server answers.
    # None if that cannot be read, as with a user's hook, or was not kept, as in a saved trace.
    setup: str | None = ""
    facts: ModelFacts = field(default_factory=ModelFacts, compare=False, repr=False)

    def matches(self, other: Identity) -> bool:
        """Whether both are sure to give the same logits."""
        return self == other and self.setup is not None


UNKNOWN_IDENTITY = Identity(setup=None)
