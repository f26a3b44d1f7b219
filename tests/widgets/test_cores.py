"""Keeping torch's helper threads out of the way changes nothing for anyone else."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from decodekit_widgets.session.cores import free_cores, one_core


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_one_core_is_for_this_thread_and_ends_even_on_an_error():
    with pytest.raises(KeyError), one_core(), ThreadPoolExecutor() as pool:
        raise KeyError(
            seen := (torch.get_num_threads(), pool.submit(torch.get_num_threads).result())
        )
    assert seen == (1, 2)
    assert torch.get_num_threads() == 2


def test_torch_goes_on_as_before_once_its_helpers_have_ended():
    values = torch.rand(1_000_000)
    total, threads = values.sum(), psutil.Process().num_threads()
    free_cores()
    deadline = time.monotonic() + 30  # the system takes a moment to count them out
    while psutil.Process().num_threads() >= threads:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert (values.sum(), torch.get_num_threads()) == (total, 2)
