"""The Triton kernel against `torch.multinomial`. It needs a GPU."""

import torch

import decodekit as dk
from benchmarks import common as c


def run() -> None:
    c.table(
        "64 rows of 50,257 weights, 4,096 draws each", "`torch.multinomial`", "`dk.multinomial`"
    )
    if not torch.cuda.is_available():
        return c.row("not run: there is no CUDA device", "")
    weights = torch.rand(64, 50_257, device="cuda")
    sides = {  # reading a draw waits for the device
        "torch": lambda: int(torch.multinomial(weights, 4_096, replacement=True)[0, 0]),
        "ours": lambda: int(dk.multinomial(weights, 4_096, replacement=True, seed=0)[0, 0]),
    }
    times = c.race(sides, 21)
    return c.row(c.ms(times["torch"]), c.versus(times["torch"], times["ours"]))
