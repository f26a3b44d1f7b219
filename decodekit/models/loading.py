"""`load`: a hub name, a folder or a transformers model becomes a `Model`."""

from importlib import import_module
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch

from decodekit.checks.values import COUNT, flag, unknown
from decodekit.models.base import CACHE_BYTES, Model
from decodekit.models.checkpoint import Checkpoint, Progress, read_dtype

DEFAULT_MODEL = "distilbert/distilgpt2"
# Name -> the module whose `load` turns a `Checkpoint` into a `Model`. It is imported when wanted.
BACKENDS = {"torch": "decodekit.models.pytorch.loading", "onnx": "decodekit.models.onnx.loading"}


def load(
    model: Any = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    backend: str = "torch",
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    tune: bool = True,
    trust_remote_code: bool = False,
    cache_bytes: int = CACHE_BYTES,
    progress: Progress | None = None,
) -> Model:
    """Load a model by hub name or folder, or wrap a transformers model without altering it.

    The default is float32 on the CPU, and the checkpoint's own dtype on another device.
    `backend="onnx"` runs it in ONNX Runtime, after exporting it once into a cache folder.
    `progress` is given a message and the fraction done, or None where that is unknown.
    """
    if backend not in BACKENDS:
        raise unknown("backend", backend, BACKENDS)
    cache_bytes = COUNT("cache_bytes", cache_bytes)
    tune, trust_remote_code = flag("tune", tune), flag("trust_remote_code", trust_remote_code)
    if not (progress is None or callable(progress)):
        raise ValueError(f"progress must be a function, not {type(progress).__name__}.")
    if not (tokenizer is None or hasattr(tokenizer, "convert_ids_to_tokens")):
        raise ValueError(f"Expected a transformers tokenizer, not {type(tokenizer).__name__}.")
    loaded: Model
    if isinstance(model, str | PathLike):
        name, place = _name(model), _device(device)
        precision = read_dtype(dtype or ("float32" if place.type == "cpu" else "auto"))
        loaded = import_module(BACKENDS[backend]).load(
            Checkpoint(name, tokenizer, place, precision, tune, trust_remote_code, progress)
        )
    elif not (isinstance(model, Model) or hasattr(model, "can_generate")):
        kind = type(model).__name__
        raise ValueError(f"Expected a hub name, a folder or a transformers model, not {kind}.")
    elif device is not None or dtype is not None or backend != "torch":
        raise ValueError(
            "device, dtype and backend apply to a name or a folder. Your own model is used as is."
        )
    elif isinstance(model, Model):
        return model
    else:
        from decodekit.models.pytorch.model import TorchModel  # transformers is slow to import

        loaded = TorchModel(model, tokenizer)
    loaded.cache.max_bytes = cache_bytes
    return loaded


def _name(model: str | PathLike[str]) -> str:
    name = fspath(model).strip()
    if not name:
        raise ValueError("The model name is empty.")
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _device(device: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=device or "cpu").device
    except (RuntimeError, AssertionError, NotImplementedError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"The device {str(device)!r} is not available: {reason}.") from error
