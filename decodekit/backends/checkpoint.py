"""What a backend is asked to load."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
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
    # The rest go to transformers.
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    subfolder: str | None = None
    gguf_file: str | None = None
    device_map: Any = None
    quantization_config: Any = None
    local_files_only: bool | None = None

    @property
    def folder(self) -> Path:
        return Path(self.name, self.subfolder or "")

    @property
    def label(self) -> str:
        """The model's name. For local files, it is all that `load` needs to find them again."""
        is_inside = (self.subfolder or self.gguf_file) and Path(self.name).is_dir()
        return str(self.folder / (self.gguf_file or "")) if is_inside else self.name

    @property
    def access(self) -> dict[str, Any]:
        """The `from_pretrained` arguments that locate any of its files."""
        return self._given("revision", "token", "subfolder", "local_files_only")

    @property
    def reading(self) -> dict[str, Any]:
        """The arguments for reading its config, tokenizer or weights."""
        return self.access | self._given("gguf_file", "trust_remote_code")

    @property
    def placement(self) -> dict[str, Any]:
        return self._given("device_map", "quantization_config")

    def report(self, message: str, fraction: float | None = None) -> None:
        if self.progress:
            self.progress(message, fraction)

    def __getstate__(self) -> dict[str, Any]:
        """A model, and so a trace, can be pickled and passed around. A secret must not be."""
        return vars(self) | {"progress": None, "token": None}

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def read_dtype(dtype: str | torch.dtype) -> str | torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise unknown("dtype", name, _DTYPES)
    return name if name == "auto" else getattr(torch, name)
