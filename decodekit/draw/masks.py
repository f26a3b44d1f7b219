"""Top-k and top-p as boolean masks along any axis."""

from typing import Any

import torch
from torch import Tensor

from decodekit.checks.values import bounded


def top_k_mask(x: Any, k: int | Tensor, dim: int = -1) -> Tensor:
    """True at the k largest entries and at any that tie with the last of them.

    A tensor `k` gives one value per slice.
    """
    values = _along_last(x, "x", dim)
    counts = _per_slice(k, "k", values)
    if counts.is_floating_point() or (counts < 0).any():
        raise ValueError(f"k must be a whole number, at least 0, not {k}.")
    ranked = values.sort(descending=True).values
    cut = ranked.gather(-1, (counts.long() - 1).clamp(0, values.shape[-1] - 1))
    return ((values >= cut) & (counts > 0)).movedim(-1, dim)


def top_p_mask(probs: Any, p: float | Tensor, one_more: bool = True, dim: int = -1) -> Tensor:
    """True at the most likely entries while their mass is at most p, and at one more if asked.

    A tensor `p` gives one value per slice.
    """
    values = _along_last(probs, "probs", dim)
    if (values < 0).any():
        raise ValueError("probs must be probabilities, but some are negative.")
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    mass = _per_slice(p, "p", values, values.dtype)
    if not ((mass >= 0) & (mass <= 1)).all():
        raise ValueError(f"p must be at least 0 and at most 1, not {p}.")
    ranked, ids = values.sort(descending=True, stable=True)
    count = (ranked.cumsum(-1) <= mass).sum(-1, keepdim=True) + int(one_more)
    kept = torch.arange(values.shape[-1], device=values.device) < count
    return torch.empty_like(kept).scatter(-1, ids, kept).movedim(-1, dim)


def _tensor(value: Any, name: str, dtype: torch.dtype | None = None) -> Tensor:
    bounded(name, value)
    try:
        return torch.as_tensor(value, dtype=dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a tensor or numbers, not {value!r:.80}.") from error


def _along_last(x: Any, name: str, dim: int) -> Tensor:
    values = _tensor(x, name)
    if not -values.ndim <= dim < values.ndim or values.shape[dim] == 0:
        raise ValueError(f"{name}, shaped {list(values.shape)}, has no entries along axis {dim}.")
    if values.isnan().any():
        raise ValueError(f"{name} contains NaN.")
    return values.movedim(dim, -1)


def _per_slice(value: Any, name: str, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """[..., 1]: a scalar or tensor, with one value for each slice of `values`."""
    tensor, slices = _tensor(value, name, dtype).to(values.device), values.shape[:-1]
    try:
        return (tensor if tensor.ndim == values.ndim else tensor[..., None]).expand(*slices, 1)
    except RuntimeError:
        raise ValueError(f"{name} is shaped {list(tensor.shape)}, not {list(slices)}.") from None
