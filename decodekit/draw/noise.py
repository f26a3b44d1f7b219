"""Noise as a pure function of (seed, sample, position, token id).

Nothing is consumed from a stream, so a token's noise is the same alone or in a batch, and
whichever other tokens survived.
"""

import secrets
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor

# SplitMix64's constants, as signed integers.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def new_seed() -> int:
    return secrets.randbelow(1_000_000_000)


def key(*parts: int | str) -> int:
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest(), signed=True)


def coin(seed: int, sample: int, position: int) -> float:
    """One uniform number in [0, 1), independent of the tokens' noise."""
    return (key("coin", seed, sample, position) % 2**24) / 2**24


def random_bits(keys: Tensor, counters: Tensor) -> Tensor:
    """63 random bits for each pair of int64 key and counter, broadcast together."""
    # NumPy runs the same operators with a fraction of torch's cost per call.
    key, counter = (t.numpy() if t.is_cpu else t for t in (keys, counters))
    bits: Any = counter * _STRIDE + key
    for shift, multiplier in _ROUNDS:
        # The shift brings the sign bit in; the mask makes it logical.
        bits ^= (bits >> shift) & (2 ** (64 - shift) - 1)
        bits *= multiplier
    return torch.as_tensor(bits & (2**63 - 1))


def to_gumbel(bits: Tensor) -> Tensor:
    # Small uniforms become the large values that let a rare token win. Floats are dense near 0,
    # so that tail keeps all 63 bits even in float32.
    minus_uniform = bits.float().mul_(-(2.0**-63)).clamp_(-1 + 2.0**-24, -(2.0**-64))
    return minus_uniform.log1p_().neg_().log_().neg_()


def gumbel(seed: int, samples: Sequence[int], position: int, token_ids: Tensor) -> Tensor:
    """Standard Gumbel noise, [samples, tokens]."""
    keys = token_ids.new_tensor([[key(seed, sample, position)] for sample in samples])
    return to_gumbel(random_bits(keys, token_ids))
