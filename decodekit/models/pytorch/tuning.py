"""The tuned CPU path: the same float32 arithmetic, with weights laid out for oneDNN.

A step multiplies a few rows by every weight, so it runs at the speed at which weights are read.
"""

from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

_ROWS = 4  # the layout for 4 rows also serves 1 and 16 best
_TRIAL_BYTES = 2**27  # more than a CPU's caches hold, like a real step
_MAX_BYTES = 2**33  # packed weights are a second copy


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
    for layer in layers:
        layer.forward = _packed(layer)  # `weight` stays, because some architectures read it
    for module in hf_model.modules():
        if type(module) is NewGELUActivation:  # the same formula in one kernel instead of eight
            module.forward = partial(nn.functional.gelu, approximate="tanh")
    return True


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
