"""A user's object as it was at one moment, from which copies are made.

It is pickled, but classes, functions and large things such as models are only referred to. So a
class that is local, or has been redefined since, works too. These bytes never go into a file.
"""

from __future__ import annotations

import copyreg
import pickle
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from hashlib import blake2b
from io import BytesIO
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodekit.tokens.vocabulary import Vocabulary

_LARGE = 2**22  # entries, past which an array counts as weights and not as state
_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)


@dataclass(frozen=True)
class Frozen:
    """Two are equal if the objects' contents were."""

    data: bytes = field(repr=False)
    held: tuple[Any, ...] = field(repr=False, compare=False)  # what the bytes refer to
    kind: type = field(compare=False)
    uncopied: tuple[str, ...] = field(compare=False)  # the types of parts that cannot be copied
    nbytes: int = field(compare=False)

    @classmethod
    def of(cls, value: Any) -> Frozen:
        freezer = _Freezer(value)
        data = freezer.stream.getvalue()
        size = len(data) + freezer.tensor_bytes
        return cls(data, tuple(freezer.held), type(value), tuple(freezer.uncopied), size)

    def thaw(self, kind: type | None = None) -> Any:
        """A new copy, perhaps of another class."""
        held = [kind if kind and item is self.kind else item for item in self.held]
        return _Thawer(self.data, held).load()


def _refer(place: int, is_copy: bool, mark: Any) -> Any:
    """Only its name is pickled. `mark` makes the bytes differ where the things do."""
    raise NotImplementedError


class _Freezer(pickle.Pickler):
    def __init__(self, root: Any) -> None:
        self.stream, self.root, self.tensor_bytes = BytesIO(), root, 0
        self.held: list[Any] = []
        self.uncopied: list[str] = []
        self.copies: dict[Any, Any] = {}  # shared by all tensors, so that views stay views
        super().__init__(self.stream, 4)
        self.dump(root)

    def reducer_override(self, value: Any) -> Any:
        if value is _refer or type(value) in copyreg.dispatch_table:
            return NotImplemented
        if isinstance(value, torch.Generator):
            return _generator, (value.device, value.get_state())
        if isinstance(value, _Reference):
            return self._held(value.function, False, id(value.function))
        if isinstance(value, FunctionType) and (places := _cells_holding(value, self.root)):
            original = vars(value).get("_original", value)
            return _rebound, (_Reference(original), places, self.root)
        if isinstance(value, _CODE) or (value is not self.root and _is_shared(value)):
            return self._held(value, False, id(value))
        if isinstance(value, Tensor):
            self.tensor_bytes += value.nbytes
            content = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            mark = blake2b(content.data).digest(), str(value.dtype), tuple(value.shape)
            return self._held(deepcopy(value.detach(), self.copies), True, mark)
        try:
            return value.__reduce_ex__(2)
        except Exception:  # such as a lock, a file or an object of an extension
            self.uncopied.append(type(value).__name__)
            return self._held(value, False, id(value))

    def _held(self, value: Any, is_copy: bool, mark: Any) -> Any:
        self.held.append(value)
        return _refer, (len(self.held) - 1, is_copy, mark)


class _Thawer(pickle.Unpickler):
    def __init__(self, data: bytes, held: list[Any]) -> None:
        super().__init__(BytesIO(data))
        self.held = held
        self.copies: dict[Any, Any] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (__name__, _refer.__name__):
            return super().find_class(module, name)
        held, copies = self.held, self.copies
        return lambda at, is_copy, _: deepcopy(held[at], copies) if is_copy else held[at]


@dataclass
class _Reference:
    function: FunctionType


def _cells_holding(function: FunctionType, owner: Any) -> list[int]:
    """Where a function that was made in a method, such as a lambda, keeps its `self`."""
    places = []
    for place, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # the cell is empty
            places += [place] * (cell.cell_contents is owner)
    return places


def _rebound(function: FunctionType, places: list[int], owner: Any) -> FunctionType:
    old = enumerate(function.__closure__ or ())
    cells = tuple(CellType(owner) if place in places else cell for place, cell in old)
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__, vars(copy)["_original"] = function.__kwdefaults__, function
    return copy


def _is_shared(value: Any) -> bool:
    """Models, tokenizers and weights are used by a stage, but are not its state."""
    if isinstance(value, torch.nn.Module | Vocabulary):
        return True
    if isinstance(value, Tensor | np.ndarray):
        return bool(np.prod(value.shape) > _LARGE)
    return any(hasattr(type(value), name) for name in ("get_vocab", "clear_cache"))


def _generator(device: torch.device, state: Tensor) -> torch.Generator:
    return torch.Generator(device).set_state(state)
