"""Seeded draws from weights, with and without replacement."""

import math
from typing import Any

import torch
from torch import Tensor

from decodekit import limits
from decodekit.draw.noise import key, new_seed, random_bits, to_gumbel
from decodekit.values import SEED, Number

_DRAWS = Number(1, whole=True)


def multinomial(weights: Any, n: int, replacement: bool = False, seed: int | None = None) -> Tensor:
    """Draw n indices from each row of unnormalised weights: [n] or [rows, n]."""
    weights, n = torch.as_tensor(weights), _DRAWS("n", n)
    if weights.ndim not in (1, 2) or weights.numel() == 0:
        raise ValueError(f"weights must have 1 or 2 non-empty axes, not {list(weights.shape)}.")
    if not (weights.isfinite() & (weights >= 0)).all():
        raise ValueError("weights must not be negative, infinite or NaN.")
    if not (weights > 0).any(-1).all():
        raise ValueError("weights are all zero in a row, so there is nothing to draw.")
    # MPS has no float64, which the far tail of a cumulative sum needs.
    rows = torch.atleast_2d(weights.cpu() if weights.is_mps else weights).double()
    limits.check("The number of draws", len(rows) * n, limits.DRAWS)
    if replacement:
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

    Scale 1 samples without replacement and scale 0 is top-k. A tensor scale broadcasts against
    `log_probs`. With several axes in `dim`, the indices count through them flattened.
    """
    values, n = torch.as_tensor(log_probs), _DRAWS("n", n)
    if not (values < math.inf).all():
        raise ValueError("log_probs contains NaN or +inf.")
    scale = torch.as_tensor(noise_scale, device=values.device)
    if not (scale.isfinite() & (scale >= 0)).all():
        raise ValueError(f"noise_scale must be finite and at least 0, not {noise_scale}.")
    if scale.ndim and scale.shape == values.shape[:-1]:
        scale = scale[..., None]  # one value per row
    noise = to_gumbel(_bits(_seed(seed), values.shape, values.device))
    axes = (dim,) if isinstance(dim, int) else dim
    last = tuple(range(-len(axes), 0))
    perturbed = (values + scale * noise).movedim(axes, last).flatten(last[0])
    possible = int((perturbed > -math.inf).sum(-1).min())
    if n > possible:
        raise ValueError(
            f"Cannot draw {n} without replacement: only {possible} entries have a non-zero weight."
        )
    return perturbed.topk(n).indices


def _search(cdf: Tensor, n: int, seed: int) -> Tensor:
    """For each uniform in [0, 1), the first index whose cumulative mass exceeds it."""
    uniform = (_bits(seed, (len(cdf), n), cdf.device) >> 10).double() * 2.0**-53
    return torch.searchsorted(cdf, uniform, right=True)


def _bits(seed: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
    counters = torch.arange(math.prod(shape), device=device).reshape(shape)
    return random_bits(counters.new_tensor(key(seed)), counters)


def _seed(seed: int | None) -> int:
    return new_seed() if seed is None else int(SEED("seed", seed))
