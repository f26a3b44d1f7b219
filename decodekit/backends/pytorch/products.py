"""Float32 products on a CPU, with the weights as they are or laid out for oneDNN.

A step multiplies a few rows by every weight, so it runs at the speed at which weights are read.
"""

from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Literal

import torch
from torch import Tensor, nn

# Which passes use the oneDNN layout. On some CPUs it wins on several rows, and loses on one.
Packing = Literal["never", "batches", "always"]

_ROWS = 4  # the layout for 4 rows also serves 1 and 16 best
_TRIAL_BYTES = 2**27  # more than a CPU's caches hold, like a real step
_MAX_BYTES = 2**33  # of weights that are worth a second copy


def product(weight: Tensor, bias: Tensor | None, packing: Packing) -> Callable[[Tensor], Tensor]:
    """A linear layer of `weight` [outputs, inputs]. Packing makes a copy of it."""
    if packing == "never":
        return lambda x: nn.functional.linear(x, weight, bias)
    blocks = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _ROWS)
    linear = torch.ops.mkldnn._linear_pointwise.default
    if packing == "always":  # and `weight` is let go
        return lambda x: linear(x, blocks, bias, "none", [], "")
    return lambda x: (
        nn.functional.linear(x, weight, bias)
        if x.numel() == x.shape[-1]
        else linear(x, blocks, bias, "none", [], "")
    )


def can_copy(weights: list[Tensor]) -> bool:
    plain = all(
        type(w) in (Tensor, nn.Parameter) and w.is_cpu and w.dtype == torch.float32 for w in weights
    )
    return plain and 0 < sum(weight.nbytes for weight in weights) <= _MAX_BYTES


@torch.inference_mode()
def best_packing(weights: Iterable[Tensor]) -> Packing:
    """Timed on the first of these weights, because it differs between CPUs."""
    mkldnn = torch.backends.mkldnn.is_available()
    if not (mkldnn and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")):
        return "never"
    trial, size = [], 0
    for weight in weights:
        trial.append(weight)
        if (size := size + weight.nbytes) >= _TRIAL_BYTES:
            break
    if size < _TRIAL_BYTES // 8:  # a call into oneDNN costs more than a small model's product
        return "never"
    sides = [product(w, None, "never") for w in trial], [product(w, None, "always") for w in trial]

    def wins(rows: int) -> bool:
        inputs = [weight.new_ones(rows, weight.shape[1]) for weight in trial]
        rounds = [[_seconds(side, inputs) for side in sides] for _ in range(3)]
        return min(packed for _, packed in rounds) < min(plain for plain, _ in rounds)

    if not wins(_ROWS):
        return "never"
    return "always" if wins(1) else "batches"


def _seconds(products: list[Callable[[Tensor], Tensor]], inputs: list[Tensor]) -> float:
    start = perf_counter()
    for multiply, x in zip(products, inputs, strict=True):
        multiply(x)
    return perf_counter() - start
