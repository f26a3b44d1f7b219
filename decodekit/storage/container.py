"""The safetensors file around a trace: its version and its checksum.

Tensors pass through a piece at a time, since safetensors' own calls would hold the logits twice.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from decodekit.checks import limits
from decodekit.storage.files import explained, replacing

FORMAT, VERSION = "decodekit-trace", 3
_DTYPES = {"I64": torch.int64, "F32": torch.float32, "I32": torch.int32, "U8": torch.uint8}
_SHARED = {"document": "U8 1", "logits": "F32 2", "piece_bytes": "U8 1", "piece_ends": "I64 1"}
_PARTIAL = {"piece_ids": "I32 1", "partial_ids": "I32 1", "partial_values": "F32 1"}
_TENSORS = {  # version -> name -> dtype and dimensions
    1: _SHARED | {"top_ids": "I64 2", "top_tail": "F32 2", "top_values": "F32 2"},
    2: _SHARED | _PARTIAL,
    3: _SHARED | _PARTIAL,
}

Parts = Sequence[Tensor]  # one tensor, split along its first axis


def byte_tensor(data: bytes, dtype: Any = np.uint8) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, dtype).copy())


def to_json(document: Any) -> str:
    # A chat message may hold any object. Its tokens are stored anyway, so its text will do.
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"), default=str)


def write(file: Path, document: Any, tensors: Mapping[str, Parts]) -> None:
    tensors = {**tensors, "document": [byte_tensor(to_json(document).encode())]}
    metadata = {"format": FORMAT, "version": str(VERSION), "sha256": _digest(tensors)}
    header: dict[str, Any] = {"__metadata__": metadata}
    names, end = {dtype: name for name, dtype in _DTYPES.items()}, 0
    ordered = sorted(tensors, key=lambda name: -tensors[name][0].itemsize)  # so that all align
    for name in ordered:
        parts = tensors[name]
        span = [end, end := end + sum(part.nbytes for part in parts)]
        header[name] = {
            "dtype": names[parts[0].dtype],
            "shape": _shape(parts),
            "data_offsets": span,
        }
    head = to_json(header).encode()
    head += b" " * (-len(head) % 8)
    limits.check("The size of the trace file in bytes", len(head) + end, limits.TRACE_FILE_BYTES)
    with replacing(file) as out:
        out.write(len(head).to_bytes(8, "little") + head)
        out.writelines(data for name in ordered for data in _bytes(tensors[name]))


def read(file: Path) -> tuple[Any, dict[str, Tensor]]:
    with explained("open", file), file.open("rb") as source:
        limits.check(f"The size of {file} in bytes", file.stat().st_size, limits.TRACE_FILE_BYTES)
        try:
            # This checks the declared sizes against the file's, and allocates nothing for them.
            with safe_open(file, "pt") as opened:
                metadata = opened.metadata() or {}
                parts = {name: opened.get_slice(name) for name in opened.offset_keys()}
                kinds = {name: f"{p.get_dtype()} {len(p.get_shape())}" for name, p in parts.items()}
                if _TENSORS[_version(file, metadata)] != kinds:
                    raise ValueError(f"{file} is damaged: its tensors are not those of a trace.")
                tensors = {
                    name: torch.empty(part.get_shape(), dtype=_DTYPES[part.get_dtype()])
                    for name, part in parts.items()
                }
        except (SafetensorError, RuntimeError, TypeError, OverflowError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"{file} is not a trace file, or is damaged or incomplete ({reason})."
            ) from error
        source.seek(8 + int.from_bytes(source.read(8), "little"))
        for tensor in tensors.values():
            source.readinto(tensor.view(-1).numpy().data)
    if metadata.get("sha256") != _digest({name: [tensor] for name, tensor in tensors.items()}):
        raise ValueError(f"{file} is damaged: its contents do not match its checksum.")
    try:
        document = json.loads(tensors.pop("document").numpy().tobytes())
        json.dumps(document, ensure_ascii=False).encode()  # a lone surrogate would break a view
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is damaged: its document is not JSON text ({error}).") from error
    return document, tensors


def _version(file: Path, metadata: Mapping[str, str]) -> int:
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
    return int(version)


def _shape(parts: Parts) -> list[int]:
    return [sum(map(len, parts)), *parts[0].shape[1:]]


def _bytes(parts: Parts) -> Iterator[memoryview]:
    return (part.detach().cpu().contiguous().view(-1).numpy().data for part in parts)


def _digest(tensors: Mapping[str, Parts]) -> str:
    digest = sha256()
    for name, parts in sorted(tensors.items()):
        digest.update(f"{name}{_shape(parts)}".encode())
        for data in _bytes(parts):
            digest.update(data)
    return digest.hexdigest()
