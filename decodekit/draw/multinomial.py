"""Seeded draws from weights, with and without replacement."""

import math
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodekit.checks import limits
from decodekit.checks.values import SEED, Number, bounded, flag
from decodekit.draw.noise import key, new_seed, random_bits, to_gumbel

_DRAWS = Number(1, whole=True)


def multinomial(weights: Any, n: int, replacement: bool = False, seed: int | None = None) -> Tensor:
    """Draw n indices from each row of unnormalised weights: [n] or [rows, n]."""
    weights, n = _numbers("weights", weights), _DRAWS("n", n)
    if weights.ndim not in (1, 2) or weights.numel() == 0:
        raise ValueError(f"weights must have 1 or 2 non-empty axes, not {list(weights.shape)}.")
    if not (weights.isfinite() & (weights >= 0)).all():
        raise ValueError("weights must not be negative, infinite or NaN.")
    if not (weights > 0).any(-1).all():
        raise ValueError("weights are all zero in a row, so there is nothing to draw.")
    # MPS has no float64, which the far tail of a cumulative sum needs.
    rows = torch.atleast_2d(weights.cpu() if weights.is_mps else weights).double()
    limits.check("The number of draws", len(rows) * n, limits.DRAWS)
    if flag("replacement", replacement):
        cdf = (rows / rows.amax(-1, keepdim=True)).cumsum(-1)
        # A parallel sum can round a zero weight into a tiny step. This flattens it again.
        cdf = torch.where(rows > 0, cdf, 0.0).cummax(-1).values
        draws = _search(cdf / cdf[:, -1:], n, _seed(seed))
    else:
        draws = gumbel_top_k(rows.log(), n, seed=seed)
    return draws.reshape(*weights.shape[:-1], n).to(weights.device)


def gumbel_top_k(
    log_probs: Any,
    n: int,
    noise_scale: float | Tensor = 1.0,
    seed: int | None = None,
    dim: int | tuple[int, ...] = -1,
) -> Tensor:
    """The indices of the top n of log_probs + noise_scale · Gumbel, best first: [..., n].

    Scale 1 samples without replacement and scale 0 is top-k. A tensor scale has one value per
    slice, or broadcasts against `log_probs`. With several axes in `dim`, the indices count
    through them flattened.
    """
    values, n = _numbers("log_probs", log_probs), _DRAWS("n", n)
    if not (values < math.inf).all():
        raise ValueError("log_probs contains NaN or +inf.")
    axes = _axes(dim, values)
    last = tuple(range(-len(axes), 0))
    noise = to_gumbel(_bits(_seed(seed), values.shape, values.device))
    perturbed = values + _scale(noise_scale, values, axes) * noise
    perturbed = perturbed.movedim(axes, last).flatten(last[0])
    possible = int((perturbed > -math.inf).sum(-1).min())
    if n > possible:
        raise ValueError(
            f"Cannot draw {n} without replacement: only {possible} entries have a non-zero weight."
        )
    return perturbed.topk(n).indices


def _numbers(name: str, value: Any) -> Tensor:
    bounded(name, value)
    try:  # numpy reads Python floats as float64, where torch would round them to float32
        tensor = value.detach() if isinstance(value, Tensor) else torch.as_tensor(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a tensor, or numbers in rows of one length.") from error
    if tensor.is_complex():
        raise ValueError(f"{name} must be real, not complex.")
    return tensor


def _axes(dim: int | tuple[int, ...], values: Tensor) -> tuple[int, ...]:
    if values.ndim == 0 or values.numel() == 0:
        raise ValueError(f"log_probs, shaped {list(values.shape)}, has no entries to draw.")
    axis = Number(-values.ndim, values.ndim - 1, whole=True)
    given = dim if isinstance(dim, tuple | list) else (dim,)
    axes = tuple(axis("dim", item) % values.ndim for item in given)
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"dim must name one or more different axes, not {dim}.")
    return axes


def _scale(noise_scale: float | Tensor, values: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The scale of each entry, shaped like `values`."""
    scale = _numbers("noise_scale", noise_scale).float().to(values.device)
    if not (scale.isfinite() & (scale >= 0)).all():
        raise ValueError(f"noise_scale must be finite and at least 0, not {noise_scale}.")
    slices = [size for axis, size in enumerate(values.shape) if axis not in axes]
    if list(scale.shape) == slices:
        scale = scale.reshape([1 if i in axes else size for i, size in enumerate(values.shape)])
    try:
        return scale.expand_as(values)
    except RuntimeError:
        raise ValueError(f"noise_scale is shaped {list(scale.shape)}, not {slices}.") from None


def _has_kernel(cdf: Tensor) -> bool:
    return cdf.is_cuda and find_spec("triton") is not None  # Windows has CUDA but no Triton


def _search(cdf: Tensor, n: int, seed: int) -> Tensor:
    """For each uniform in [0, 1), the first index whose cumulative mass exceeds it."""
    if _has_kernel(cdf):
        from decodekit.draw import kernel

        return kernel.search(cdf, n, key(seed))
    uniform = (_bits(seed, (len(cdf), n), cdf.device) >> 10).double() * 2.0**-53
    return torch.searchsorted(cdf, uniform, right=True)


def _bits(seed: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
    counters = torch.arange(math.prod(shape), device=device).reshape(shape)
    return random_bits(counters.new_tensor(key(seed)), counters)


def _seed(seed: int | None) -> int:
    return new_seed() if seed is None else int(SEED("seed", seed))
