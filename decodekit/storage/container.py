"""The file around a trace: its version, its checksum, and a write that cannot half happen."""

import json
import os
import secrets
import shutil
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from decodekit.checks import limits
from decodekit.checks.values import expect

FORMAT, VERSION = "decodekit-trace", 1
# Name -> (dtype, dimensions).
_TENSORS = {
    "document": ("U8", 1),
    "logits": ("F32", 2),
    "piece_bytes": ("U8", 1),
    "piece_ends": ("I64", 1),
    "top_ids": ("I64", 2),
    "top_tail": ("F32", 2),
    "top_values": ("F32", 2),
}


def as_path(path: Any) -> Path:
    expect(path, str | os.PathLike, "the path of a trace file")
    file = Path(path).expanduser()
    if file.exists() and not file.is_file():
        raise ValueError(f"{file} is {'a folder, ' if file.is_dir() else ''}not a file.")
    return file


def byte_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def to_json(document: Any) -> str:
    # A chat message may hold any object. Its tokens are stored anyway, so its text will do.
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"), default=str)


def write(file: Path, document: Any, tensors: Mapping[str, Tensor]) -> None:
    target = file.resolve()  # write through a link, rather than over it
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {file}: there is no folder {target.parent}.")
    tensors = {**tensors, "document": byte_tensor(to_json(document).encode())}
    data = save(tensors, {"format": FORMAT, "version": str(VERSION), "sha256": _digest(tensors)})
    limits.check("The size of the trace file in bytes", len(data), limits.TRACE_FILE_BYTES)
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as out:
            out.write(data)
            out.flush()
            os.fsync(out.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(file: Path) -> tuple[Any, dict[str, Tensor]]:
    limits.check(f"The size of {file} in bytes", file.stat().st_size, limits.TRACE_FILE_BYTES)
    try:
        # This checks the declared sizes against the file's, and allocates nothing for them.
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
            _check_version(file, metadata)
            parts = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            if {name: (p.get_dtype(), len(p.get_shape())) for name, p in parts.items()} != _TENSORS:
                raise ValueError(f"{file} is damaged: its tensors are not those of a trace.")
            # Copies, because the originals map a file that may change.
            tensors = {name: opened.get_tensor(name).clone() for name in parts}
    except (SafetensorError, RuntimeError, TypeError, OverflowError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"{file} is not a trace file, or is damaged or incomplete ({reason})."
        ) from error
    if metadata.get("sha256") != _digest(tensors):
        raise ValueError(f"{file} is damaged: its contents do not match its checksum.")
    try:
        document = json.loads(tensors.pop("document").numpy().tobytes())
        json.dumps(document, ensure_ascii=False).encode()  # a lone surrogate would break a view
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is damaged: its document is not JSON text ({error}).") from error
    return document, tensors


def _check_version(file: Path, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{file} is a safetensors file, but not a trace from Trace.save.")
    version = metadata.get("version", "")
    if not version.isdecimal() or len(version) > 9 or int(version) < 1:
        raise ValueError(f"{file} is damaged: its format version is {version!r:.20}.")
    if int(version) > VERSION:
        raise ValueError(
            f"{file} has format version {version}, which is newer than this decodekit reads (up to "
            f"{VERSION}). Upgrade decodekit."
        )


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update(tensor.flatten().numpy().data)
    return digest.hexdigest()
