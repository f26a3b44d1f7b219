"""`load`: a hub name, a folder or a transformers model becomes a `Model`."""

import re
from importlib import import_module
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch

from decodekit.backends.checkpoint import Checkpoint, Progress, read_dtype
from decodekit.backends.server.connecting import connect, is_url
from decodekit.backends.server.model import LOGGED, SERVED
from decodekit.checks import extras
from decodekit.checks.values import COUNT, flag, unknown
from decodekit.models.base import KV_BYTES, Model
from decodekit.models.cache import CACHE_BYTES

DEFAULT_MODEL = "distilbert/distilgpt2"
# Name -> the module whose `load` turns a `Checkpoint` into a `Model`. It is imported when wanted.
BACKENDS = {
    "torch": "decodekit.backends.pytorch.loading",
    "onnx": "decodekit.backends.onnx.loading",
}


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
    kv_bytes: int = KV_BYTES,
    progress: Progress | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    subfolder: str | None = None,
    gguf_file: str | None = None,
    device_map: Any = None,
    quantization_config: Any = None,
) -> Model:
    """Load a model by hub name, folder or .gguf file, or wrap a transformers model unaltered.

    A URL goes to `connect`, with `token` as its API key.
    The default is float32 on the CPU, and the checkpoint's own dtype on another device.
    `backend="onnx"` runs it in ONNX Runtime, after exporting it once into a cache folder.
    `progress` is given a message and the fraction done, or None where that is unknown.
    The arguments after it are those of transformers' `from_pretrained`.
    """
    if backend not in BACKENDS and not (backend == "server" and isinstance(model, str)):
        raise unknown("backend", backend, BACKENDS)
    cache_bytes, kv_bytes = COUNT("cache_bytes", cache_bytes), COUNT("kv_bytes", kv_bytes)
    tune, trust_remote_code = flag("tune", tune), flag("trust_remote_code", trust_remote_code)
    if not (progress is None or callable(progress)):
        raise ValueError(f"progress must be a function, not {type(progress).__name__}.")
    if not (tokenizer is None or hasattr(tokenizer, "convert_ids_to_tokens")):
        raise ValueError(f"Expected a transformers tokenizer, not {type(tokenizer).__name__}.")
    files = {"revision": revision, "token": token, "subfolder": subfolder, "gguf_file": gguf_file}
    placement = {"device_map": device_map, "quantization_config": quantization_config}
    if isinstance(model, str) and model.strip().endswith((SERVED, LOGGED)):
        raise ValueError(
            f"{model.strip()} cannot be loaded by name. Give its server's URL, or its name on the "
            "hub."
        )
    passed: dict[str, Any] = {k: v for k, v in (files | placement).items() if v is not None}
    loaded: Model
    if is_url(model):
        unused = [name for name in passed if name != "token"]
        if unused or device is not None or dtype is not None or backend == "onnx":
            names = ", ".join([*unused, "device", "dtype"])
            raise ValueError(f"{names} and backend do not apply to a server's URL.")
        loaded = connect(model, token if isinstance(token, str) else None, tokenizer)
    elif isinstance(model, str | PathLike):
        if backend == "server":
            raise ValueError("The server backend needs a URL that starts with http:// or https://.")
        _check_passed(passed, device)
        name, place = _name(model), _device(device)
        if gguf_file is None and name.lower().endswith(".gguf") and not Path(name).is_dir():
            name, passed["gguf_file"] = _split_file(name)
        if "gguf_file" in passed:
            extras.require("gguf")
        elif device_map is not None or quantization_config is not None:
            extras.require("accelerate")
        on_cpu = place.type == "cpu" and _stays_on_cpu(device_map)
        precision = read_dtype(dtype or ("float32" if on_cpu else "auto"))
        source = Checkpoint(
            name, tokenizer, place, precision, tune, trust_remote_code, progress, **passed
        )
        loaded = import_module(BACKENDS[backend]).load(source)
    elif not (isinstance(model, Model) or hasattr(model, "can_generate")):
        kind = type(model).__name__
        raise ValueError(f"Expected a hub name, a folder or a transformers model, not {kind}.")
    elif device is not None or dtype is not None or backend != "torch" or passed:
        names = ", ".join([*passed, "device", "dtype"])
        raise ValueError(
            f"{names} and backend apply to a name or a folder. Your own model is used as is."
        )
    elif isinstance(model, Model):
        return model
    else:
        from decodekit.backends.pytorch.model import TorchModel  # transformers is slow to import

        loaded = TorchModel(model, tokenizer)
    loaded.cache.max_bytes, loaded.kv_bytes = cache_bytes, kv_bytes
    return loaded


def _name(model: str | PathLike[str]) -> str:
    name = fspath(model).strip()
    if not name:
        raise ValueError("The model name is empty.")
    if re.fullmatch(r"[^/\\\s]+:\d+(/.*)?", name) and not Path(name).exists():
        raise ValueError("That looks like a server's address. Put http:// in front of it.")
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _split_file(name: str) -> tuple[str, str]:
    path = Path(name)
    if not path.is_file():
        raise ValueError(
            f"Could not load the model {name!r}. There is no such file. For one on the hub, "
            "give the repository's name, and the file's as gguf_file."
        )
    return str(path.parent), path.name


def _check_passed(passed: dict[str, Any], device: str | torch.device | None) -> None:
    for name in ("revision", "subfolder", "gguf_file"):
        if not isinstance(passed.get(name, ""), str):
            raise ValueError(f"{name} must be a string, not {type(passed[name]).__name__}.")
    # An HTTP library would quote a malformed token in its own error.
    token = passed.get("token", False)
    if not (isinstance(token, bool) or (isinstance(token, str) and re.fullmatch("[!-~]+", token))):
        raise ValueError("token must be True, False or an access token, with no space or newline.")
    if not isinstance(passed.get("device_map", ""), str | int | torch.device | dict):
        raise ValueError("device_map must be a name such as 'auto', a device or a dict.")
    config = passed.get("quantization_config", {})
    if not (isinstance(config, dict) or hasattr(config, "quant_method")):
        raise ValueError("quantization_config must be one of transformers' configs, or a dict.")
    if "device_map" in passed and device is not None:
        raise ValueError("Pass device or device_map, not both.")


def _stays_on_cpu(device_map: Any) -> bool:
    if device_map in (None, "auto", "balanced", "balanced_low_0", "sequential"):
        return device_map is None or not torch.accelerator.is_available()
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    return {_device(place).type for place in places if place != "disk"} <= {"cpu"}


def _device(device: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device="cpu" if device in (None, "") else device).device
    except (RuntimeError, AssertionError, NotImplementedError, ImportError, TypeError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"The device {str(device)!r} is not available: {reason}.") from error
