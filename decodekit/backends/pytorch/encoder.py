"""An encoder-decoder model's sources: each is encoded once, and joins any batch after that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import cache_utils as caches

from decodekit.backends.kv.checkpoints import Saved
from decodekit.backends.pytorch import wrappers


class Encoded(NamedTuple):
    hidden: Tensor  # [rows, width, size], padded on the right
    mask: Tensor

    def rows(self, rows: list[int]) -> Encoded:
        return Encoded(self.hidden[rows], self.mask[rows])


def encode(generator: Any, peft: Any, sources: Sequence[Sequence[int]], device: Any) -> Encoded:
    ids = [torch.tensor(source, device=device) for source in sources]
    mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True)
    inputs = wrappers.first_inputs(peft, pad_sequence(ids, batch_first=True))
    if "inputs_embeds" in inputs:
        mask = torch.nn.functional.pad(mask, (wrappers.virtual_tokens(peft), 0), value=1)
    return Encoded(generator.get_encoder()(**inputs, attention_mask=mask)[0], mask)


def checkpoints(encoded: Encoded, cross: Any) -> list[Saved]:
    """For each row, the encoder's output and then each layer's keys and values: [length, ...]."""
    states = [t.transpose(1, 2) for layer in cross.layers for t in (layer.keys, layer.values)]
    rows = (
        [tensor[row, :length].clone() for tensor in (encoded.hidden, *states)]
        for row, length in enumerate(encoded.mask.sum(1).tolist())
    )
    return [Saved(row, sum(tensor.nbytes for tensor in row)) for row in rows]


def resume(rows: Sequence[list[Tensor]]) -> tuple[Encoded, Any]:
    """From `checkpoints`: the encoder's output, and the cache of the attention to it."""
    hidden, *states = (pad_sequence(list(t), batch_first=True) for t in zip(*rows, strict=True))
    ones = [hidden.new_ones(len(row[0]), dtype=torch.long) for row in rows]
    cross = caches.DynamicCache()
    for at, (keys, values) in enumerate(zip(states[::2], states[1::2], strict=True)):
        cross.update(keys.transpose(1, 2), values.transpose(1, 2), at)
    return Encoded(hidden, pad_sequence(ones, batch_first=True)), cross
