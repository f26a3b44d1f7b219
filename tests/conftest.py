from functools import cache

import pytest
from helpers import DISTILGPT2

import decodekit as dk


@pytest.fixture(scope="session")
def real():
    """name -> a real model, loaded once and left untuned so that it is its own oracle."""
    return cache(lambda name: dk.load(name, tune=False))


@pytest.fixture
def distil(real):
    model = real(DISTILGPT2)
    model.clear_cache()
    return model
