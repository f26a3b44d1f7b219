"""Float32 products on a CPU, with the weights as they are or laid out for oneDNN.

A step multiplies a few rows by every weight, so it runs at the speed at which weights are read.
"""

from collections.abc import Callable, Iterable
from time import perf_counter

import torch
from torch import Tensor, nn

_ROWS = 4  # the layout for 4 rows also serves 1 and 16 best
_TRIAL_BYTES = 2**27  # more than a CPU's caches hold, like a real step
_MAX_BYTES = 2**33  # of weights that are worth a second copy


def product(weight: Tensor, bias: Tensor | None, packed: bool) -> Callable[[Tensor], Tensor]:
    """A linear layer of `weight` [outputs, inputs]. Packing makes a copy of it."""
    if not packed:
        return lambda x: nn.functional.linear(x, weight, bias)
    blocks = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _ROWS)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, blocks, bias, "none", [], "")


def can_copy(weights: list[Tensor]) -> bool:
    plain = all(
        type(w) in (Tensor, nn.Parameter) and w.is_cpu and w.dtype == torch.float32 for w in weights
    )
    return plain and 0 < sum(weight.nbytes for weight in weights) <= _MAX_BYTES


@torch.inference_mode()
def packing_wins(weights: Iterable[Tensor]) -> bool:
    """Timed on the first of these weights, because it differs between CPUs."""
    mkldnn = torch.backends.mkldnn.is_available()
    if not (mkldnn and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")):
        return False
    trial, size = [], 0
    for weight in weights:
        trial.append(weight)
        if (size := size + weight.nbytes) >= _TRIAL_BYTES:
            break
    if size < _TRIAL_BYTES // 8:  # a call into oneDNN costs more than a small model's product
        return False
    inputs = [weight.new_ones(rows, weight.shape[1]) for rows in (1, _ROWS) for weight in trial]

    def seconds(products: list[Callable[[Tensor], Tensor]]) -> float:
        start = perf_counter()
        for multiply, x in zip(products * 2, inputs, strict=True):
            multiply(x)
        return perf_counter() - start

    plain, packed = ([product(weight, None, pack) for weight in trial] for pack in (False, True))
    rounds = [(seconds(plain), seconds(packed)) for _ in range(3)]
    return min(fast for _, fast in rounds) < min(slow for slow, _ in rounds)
