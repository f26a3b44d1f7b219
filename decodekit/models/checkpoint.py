"""What a backend is asked to load."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Progress = Callable[[str, float | None], None]  # a message, and the fraction done if it is known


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
