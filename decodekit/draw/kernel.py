"""The Triton kernel behind `multinomial` with replacement on CUDA."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit(do_not_specialize=["key"])
def search_kernel(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    cdf, draws, key, total, n, size, halvings: tl.constexpr, block: tl.constexpr
):
    draw = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    wanted = draw < total
    # 53 bits of Philox fill a float64 in [0, 1). It is neither shifted nor clamped, so both ends
    # of the distribution can be reached.
    # The counter goes in as halves, or Triton 3.2 would use another generator, with 64-bit words.
    zero = tl.zeros([block], tl.uint32)
    upper, lower, _, _ = tl.philox(key, draw.to(tl.uint32), (draw >> 32).to(tl.uint32), zero, zero)
    bits = (upper.to(tl.uint64) << 21) | (lower.to(tl.uint64) >> 11)
    uniform = bits.to(tl.float64) * 2.0**-53

    # The first entry above the uniform. A zero weight repeats the entry before it, so is never it.
    row = cdf + (draw // n) * size
    low = tl.zeros([block], tl.int64)
    high = low + size - 1
    for _halving in range(halvings):
        middle = (low + high) >> 1
        above = tl.load(row + middle, mask=wanted, other=1.0) > uniform
        high = tl.where(above, middle, high)
        low = tl.where(above, low, middle + 1)
    tl.store(draws + draw, low, mask=wanted)


def search(cdf: Tensor, n: int, key: int) -> Tensor:
    """[rows, n] draws from float64 cumulative masses [rows, size], which end at exactly 1."""
    rows, size = cdf.shape
    draws = cdf.new_empty((rows, n), dtype=torch.long)
    arguments = cdf.contiguous(), draws, key, rows * n, n, size, size.bit_length(), BLOCK
    # There is nothing to fuse, but Triton warns when the choice is left to it.
    with torch.cuda.device_of(cdf):
        search_kernel[(triton.cdiv(rows * n, BLOCK),)](*arguments, enable_fp_fusion=False)
    return draws
