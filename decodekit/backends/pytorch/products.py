"""Float32 matrix products on a CPU, in the weight layout that this CPU reads fastest.

A step multiplies a few rows by every weight, so it runs at the speed at which weights are read.
"""

from collections.abc import Callable, Iterable
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

Product = Callable[[Tensor], Tensor]
Layout = Callable[[Tensor, Tensor | None], Product]  # from a weight [outputs, inputs] and its bias

_ROWS = 4  # oneDNN's layout for 4 rows also serves 1 and 16 best
_PANEL = 32  # output features in one panel
_TRIAL_BYTES = 2**27  # more than a CPU's caches hold, like a real step
_MAX_BYTES = 2**33  # larger weights get no packed copy
_MAX_BYTES_TWICE = 2**31  # larger weights get at most one
_CLEAR_WIN = 0.95  # a layout that needs another copy must take less than this share of the time


def plain(weight: Tensor, bias: Tensor | None) -> Product:
    return lambda x: nn.functional.linear(x, weight, bias)


def onednn(weight: Tensor, bias: Tensor | None) -> Product:
    blocks = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _ROWS)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, blocks, bias, "none", [], "")


def panels(weight: Tensor, bias: Tensor | None) -> Product:
    """For one row. Each thread reads whole panels from end to end, and sums in its registers."""
    outputs, inputs = weight.shape
    whole = nn.functional.pad(weight.detach(), (0, 0, 0, -outputs % _PANEL))
    stack = whole.reshape(-1, _PANEL, inputs).mT.contiguous()
    count = len(stack)

    def multiply(x: Tensor) -> Tensor:
        y = x.view(1, 1, -1).expand(count, 1, -1).bmm(stack).view(*x.shape[:-1], -1)
        y = y[..., :outputs] if outputs % _PANEL else y
        return y if bias is None else y.add_(bias)

    return multiply


class Packing(NamedTuple):
    one_row: Layout
    more_rows: Layout


UNPACKED = Packing(plain, plain)


def product(weight: Tensor, bias: Tensor | None, packing: Packing) -> Product:
    """A linear layer. Each layout but the plain one makes a copy of the weight."""
    more = packing.more_rows(weight, bias)
    if packing.one_row is packing.more_rows:
        return more
    one = packing.one_row(weight, bias)
    return lambda x: one(x) if x.numel() == x.shape[-1] else more(x)


def can_copy(weights: list[Tensor]) -> bool:
    return stored_as(weights) == torch.float32 and sum(w.nbytes for w in weights) <= _MAX_BYTES


def stored_as(weights: list[Tensor]) -> torch.dtype | None:
    """Their dtype, if they are ordinary tensors on the CPU and all have the same one."""
    kinds = {w.dtype if type(w) in (Tensor, nn.Parameter) and w.is_cpu else None for w in weights}
    return kinds.pop() if len(kinds) == 1 else None


@torch.inference_mode()
def best_packing(weights: Iterable[Tensor], nbytes: int) -> Packing:
    """The fastest layouts. They differ between CPUs, so the first few weights are timed."""
    trial, size = [], 0
    for weight in weights:
        trial.append(weight)
        if (size := size + weight.nbytes) >= _TRIAL_BYTES:
            break
    if size < _TRIAL_BYTES // 8:  # for a small model, the extra call costs more than it saves
        return UNPACKED
    layouts: list[Layout] = [plain]
    if torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        layouts.append(onednn)
    packed = {layout: [layout(weight, None) for weight in trial] for layout in [*layouts, panels]}

    def fastest(rows: int, choices: list[Layout]) -> Layout:
        """The first choice costs the least memory, so it wins a near tie."""
        inputs = [weight.new_ones(rows, weight.shape[1]) for weight in trial]
        rounds = [[_seconds(packed[layout], inputs) for layout in choices] for _ in range(5)]
        times = [min(seconds) for seconds in zip(*rounds, strict=True)]
        times[0] *= _CLEAR_WIN
        return choices[times.index(min(times))]

    more = fastest(_ROWS, layouts)
    has_room = more is plain or nbytes <= _MAX_BYTES_TWICE
    others: list[Layout] = [plain, panels]
    return Packing(fastest(1, [more, *others]) if has_room else more, more)


def _seconds(products: list[Product], inputs: list[Tensor]) -> float:
    start = perf_counter()
    for multiply, x in zip(products, inputs, strict=True):
        multiply(x)
    return perf_counter() - start
