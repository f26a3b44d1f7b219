"""What a backend is asked to load."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from decodekit.checks.values import unknown

Progress = Callable[[str, float | None], None]  # a message, and the fraction done if it is known
_DTYPES = ("auto", "float32", "float16", "bfloat16", "float64")


@dataclass(frozen=True)
class Checkpoint:
    name: str  # on the hub, or a folder
    tokenizer: Any  # the caller's own, if any
    device: torch.device
    dtype: str | torch.dtype
    tune: bool
    trust_remote_code: bool
    progress: Progress | None

    def report(self, message: str, fraction: float | None = None) -> None:
        if self.progress:
            self.progress(message, fraction)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"progress": None}


def read_dtype(dtype: str | torch.dtype) -> str | torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise unknown("dtype", name, _DTYPES)
    return name if name == "auto" else getattr(torch, name)
