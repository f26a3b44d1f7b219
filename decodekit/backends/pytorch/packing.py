"""The tuned path for any architecture: transformers' own pass, on packed weights."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from decodekit.backends.pytorch import products

_packed_from: WeakKeyDictionary[Any, object] = WeakKeyDictionary()  # model -> its weights' digest


class _Packed:
    """Stands in for a module's `forward`. Training, and any other dtype, get the plain one."""

    def __init__(self, module: Any, packing: products.Packing) -> None:
        self.module, self.packing = module, packing
        self.packed: Any = None

    def __call__(self, x: Tensor) -> Tensor:
        plain = x.dtype != torch.float32 or not x.is_cpu or torch.is_autocast_enabled("cpu")
        if plain or not torch.is_inference_mode_enabled():
            return type(self.module).forward(self.module, x)
        return (self.packed or self.pack())(x)

    def pack(self) -> Any:
        module = self.module
        if type(module) is NewGELUActivation:
            self.packed = _gelu
        else:
            self.packed = products.product(_matrix(module), module.bias, self.packing)
        return self.packed

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"packed": None}  # a copy packs its own weights


def pack(hf_model: Any) -> bool:
    """Speed up a model that decodekit owns, in place. False if it was left as it was."""
    weights = [
        _matrix(module) for module in hf_model.modules() if type(module) in (nn.Linear, Conv1D)
    ]
    if not products.can_copy(weights):
        return False
    packing = products.best_packing(weights, sum(weight.nbytes for weight in weights))
    if packing == products.UNPACKED:
        return False
    for module in hf_model.modules():
        if type(module) in (nn.Linear, Conv1D, NewGELUActivation):
            # `weight` stays, because some architectures read it.
            module.forward = _Packed(module, packing)
            module.forward.pack()
    return True


def is_packed(module: Any) -> bool:
    return isinstance(vars(module).get("forward"), _Packed)


def follow(hf_model: Any, digest: object) -> None:
    """Drop the packed copies if the weights have changed. The next pass packs them again."""
    if _packed_from.get(hf_model) != digest:
        known, _packed_from[hf_model] = hf_model in _packed_from, digest
        for module in filter(is_packed, hf_model.modules() if known else ()):
            module.forward.packed = None


def _gelu(x: Tensor) -> Tensor:
    """GPT-2's formula in one kernel instead of eight."""
    return nn.functional.gelu(x, approximate="tanh")


def _matrix(layer: Any) -> Tensor:
    """[outputs, inputs]"""
    return layer.weight.detach().T if type(layer) is Conv1D else layer.weight.detach()
