"""Whether a model is still the same. Caches, traces and workers all ask `Identity.matches`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Identity:
    """All that decides a model's logits. The default is that of a model that cannot change."""

    weights: str | None = None  # a digest, with any adapters, that is the same on every machine
    dtype: str | None = None  # of its arithmetic
    # A digest of the rest, such as attributes that a user can set or what a server answers.
    # None if that cannot be read, as with a user's hook, or was not kept, as in a saved trace.
    setup: str | None = ""

    def matches(self, other: Identity) -> bool:
        """Whether both are sure to give the same logits."""
        return self == other and self.setup is not None


UNKNOWN_IDENTITY = Identity(setup=None)
