"""The name of a model, and the backend that runs it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from decodekit.backends.server.connecting import is_url
from decodekit.models.base import Model

# No name on the hub looks like this.
_ADDRESS = re.compile(r"(?i)(\S*@)?(localhost|\d+(\.\d+){3}|\[[\da-f:]+\]):\d+([/?].*)?")


@dataclass(frozen=True)
class ModelSource:
    name: str
    backend: str = "torch"

    @classmethod
    def named(cls, name: str) -> ModelSource:
        name = f"http://{name}" if _ADDRESS.fullmatch(name) else name
        if is_url(name) and any(mark in name for mark in "@?"):
            raise ValueError(
                "The notebook would save a key that is part of a URL. Use "
                "explore(dk.connect(url, api_key=...))."
            )
        return cls(name, "server" if is_url(name) else "torch")

    @classmethod
    def of(cls, model: Model) -> ModelSource:
        return cls(model.name, model.backend)
