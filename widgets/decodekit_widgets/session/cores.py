"""Keep torch's helper threads out of the way. Both calls act on the calling thread alone.

torch has no such calls, so these are OpenMP's. Where they are missing, only speed is lost.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_openmp = ctypes.CDLL(torch._C.__file__)


def free_cores() -> None:
    """End the idle helpers, which start again at need.

    Each thread has its own. With more of them than cores, all sleep between operations, and the
    worker's small ones take three times as long.
    """
    if hasattr(_openmp, "omp_pause_resource_all"):
        _openmp.omp_pause_resource_all(1)  # the soft kind, which keeps the settings


@contextmanager
def one_core() -> Iterator[None]:
    """For the views. Each small operation would wait for a helper whose core the browser has."""
    count, use = torch.get_num_threads(), getattr(_openmp, "omp_set_num_threads", lambda _: None)
    try:
        use(1)
        yield
    finally:
        use(count)
