"""The fused decoder's attention, over the store's pool."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as attend

from decodekit.backends.kv.pool import Columns, locate

_WORTH_SHARING = 256  # shared tokens × rows, from which reading them in place beats a copy


class Attention:
    """What all layers of one pass share."""

    def __init__(self, columns: Columns, positions: Tensor) -> None:
        """`positions` [rows, width] is each column's position, and negative in the padding."""
        slots, new = columns.slots, columns.width - columns.past
        self._columns, self._own, self._common = columns, locate(slots), None
        if new == 1 and not isinstance(self._own, slice):
            # A step reads the longest stretch that all rows share, such as a prompt, in place.
            padding = -positions[:, :1].numpy()
            start, end = _longest_stretch(slots, padding)
            if (end - start) * len(slots) >= _WORTH_SHARING:
                is_own = (positions < start) | (positions >= end)
                self._common = locate(slots[0, ~is_own[0].numpy()])
                self._own = locate(slots[is_own.numpy()])
                positions = positions[is_own].view(len(slots), -1)
        self._mask = _mask(positions, new)

    def __call__(self, layer: Hashable, queries: Tensor, kv: Tensor, scale: float) -> Tensor:
        """Both are [rows, new, heads, size], and so is the result. `kv` has the keys first."""
        (rows, new, heads, size), columns = queries.shape, self._columns
        columns.write(layer, kv, columns.past)
        held = columns.by_token(layer, self._own).view(rows, -1, *kv.shape[2:])
        keys, values = held.transpose(1, 2).chunk(2, 1)
        if new > 1:
            keys, values = (t.repeat_interleave(heads // t.shape[1], 1) for t in (keys, values))
            mask, queries = self._mask, queries.transpose(1, 2)
            mixed = attend(queries, keys, values, mask, is_causal=mask is None, scale=scale)
            return mixed.transpose(1, 2)
        # Heads that share keys are stacked as one head's queries, so the keys are read once.
        queries = queries.view(rows, keys.shape[1], -1, size)
        if self._common is None:
            return attend(queries, keys, values, self._mask, scale=scale)
        first_keys, first_values = columns.by_token(layer, self._common).chunk(2, 1)
        first = torch.einsum("rhgd,chd->rhgc", queries, first_keys)
        later = queries @ keys.mT
        later = later if self._mask is None else later.add_(self._mask)
        weights = torch.cat([first, later], -1).mul_(scale).softmax(-1)
        first, later = weights.split([first.shape[-1], later.shape[-1]], -1)
        return torch.einsum("rhgc,chd->rhgd", first, first_values) + later @ values


def _longest_stretch(slots: np.ndarray, padding: np.ndarray) -> tuple[int, int]:
    """The start and end of the longest run of consecutive slots that all rows share."""
    starts = np.take_along_axis(slots, padding + np.arange(slots.shape[1] - padding.max()), 1)
    shared = starts[0, : (starts == starts[0]).all(0).cumprod()[:-1].sum()]
    edges = np.r_[0, np.flatnonzero(np.diff(shared) != 1) + 1, len(shared)]
    longest = np.diff(edges).argmax()
    return int(edges[longest]), int(edges[longest + 1])


def _mask(positions: Tensor, new: int) -> Tensor | None:
    """[rows, 1, new, width], added to the scores. None for full or plain causal attention."""
    width = positions.shape[1]
    if new in (1, width) and positions.min() >= 0:
        return None
    columns = torch.arange(width)
    own = columns[-new:, None]
    # Padding sees itself, because a row with nothing to see would be NaN.
    seen = (columns <= own) & (positions[:, None, None] >= 0) | (columns == own)
    return torch.where(seen, 0.0, -torch.inf).float()
