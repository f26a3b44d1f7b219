"""A trace as one safetensors file. docs/reference/trace-format.md describes the layout."""

import json
from os import PathLike

import torch
from torch import Tensor

from decodekit.results.trace_data import TraceData
from decodekit.storage import container
from decodekit.storage.files import as_path
from decodekit.storage.reading import unpack
from decodekit.storage.writing import pack


def save(trace: TraceData, path: str | PathLike[str]) -> None:
    container.write(as_path(path), *pack(trace))


def load(path: str | PathLike[str]) -> TraceData:
    file = as_path(path)
    document, tensors = container.read(file)
    try:
        return unpack(document, tensors)
    except ValueError as error:
        raise ValueError(f"{file} is not a valid trace: {error}") from error


def flatten(trace: TraceData) -> tuple[str, dict[str, Tensor]]:
    """What a file would hold, for pickle."""
    document, tensors = pack(trace)
    joined = {name: torch.cat([part.cpu() for part in parts]) for name, parts in tensors.items()}
    return container.to_json(document), joined


def restore(text: str, tensors: dict[str, Tensor]) -> TraceData:
    return unpack(json.loads(text), tensors)
