"""The tuned CPU path: the same float32 arithmetic, with weights laid out for oneDNN.

A step multiplies a few rows by every weight, so it runs at the speed at which weights are read.
"""

from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

_ROWS = 4  # the layout for 4 rows also serves 1 and 16 best
_TRIAL_BYTES = 2**27  # more than a CPU's caches hold, like a real step
_MAX_BYTES = 2**33  # packed weights are a second copy
_packed_from: WeakKeyDictionary[Any, object] = WeakKeyDictionary()  # model -> its weights' stamp


class _Tuned:
    """Stands in for a module's `forward`. Training, and any other dtype, get the plain one."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.packed: Any = None

    def __call__(self, x: Tensor) -> Tensor:
        plain = x.dtype != torch.float32 or not x.is_cpu or torch.is_autocast_enabled("cpu")
        if plain or not torch.is_inference_mode_enabled():
            return type(self.module).forward(self.module, x)
        return (self.packed or self.pack())(x)

    def pack(self) -> Any:
        self.packed = _gelu if type(self.module) is NewGELUActivation else _packed(self.module)
        return self.packed

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"packed": None}  # a copy packs its own weights


def tune(hf_model: Any) -> bool:
    """Speed up a model that decodekit owns, in place. False if it was left as it was."""
    layers = [module for module in hf_model.modules() if type(module) in (nn.Linear, Conv1D)]
    if not (
        torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and all(layer.weight.is_cpu and layer.weight.dtype == torch.float32 for layer in layers)
        and 0 < sum(layer.weight.nbytes for layer in layers) <= _MAX_BYTES
        and _packing_wins(layers)
    ):
        return False
    for module in hf_model.modules():
        if type(module) in (nn.Linear, Conv1D, NewGELUActivation):
            module.forward = _Tuned(module)  # `weight` stays, because some architectures read it
            module.forward.pack()
    return True


def is_tuned(module: Any) -> bool:
    return isinstance(vars(module).get("forward"), _Tuned)


def follow(hf_model: Any, stamp: object) -> None:
    """Have the weights packed again, if their stamp is not the one last seen."""
    if _packed_from.get(hf_model) != stamp:
        known, _packed_from[hf_model] = hf_model in _packed_from, stamp
        for module in filter(is_tuned, hf_model.modules() if known else ()):
            module.forward.packed = None


def _gelu(x: Tensor) -> Tensor:
    """GPT-2's formula in one kernel instead of eight."""
    return nn.functional.gelu(x, approximate="tanh")


def _matrix(layer: Any) -> Tensor:
    """[outputs, inputs]"""
    return layer.weight.detach().T if type(layer) is Conv1D else layer.weight.detach()


def _packed(layer: Any) -> Any:
    weight = torch.ops.mkldnn._reorder_linear_weight(_matrix(layer).contiguous(), _ROWS)
    bias, linear = layer.bias, torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, weight, bias, "none", [], "")


@torch.inference_mode()
def _packing_wins(layers: list[Any]) -> bool:
    trial: list[Any] = []
    size = 0
    while size < _TRIAL_BYTES and len(trial) < len(layers):
        trial.append(layers[len(trial)])
        size += trial[-1].weight.nbytes
    if size < _TRIAL_BYTES // 8:  # a call into oneDNN costs more than a small model's product
        return False
    inputs = [torch.ones(rows, _matrix(layer).shape[1]) for rows in (1, _ROWS) for layer in trial]

    def seconds(forwards: list[Any]) -> float:
        start = perf_counter()
        for forward, x in zip(forwards * 2, inputs, strict=True):
            forward(x)
        return perf_counter() - start

    plain, packed = [layer.forward for layer in trial], [_packed(layer) for layer in trial]
    rounds = [(seconds(plain), seconds(packed)) for _ in range(3)]
    return min(fast for _, fast in rounds) < min(slow for slow, _ in rounds)
