from functools import cache

import pytest

# The fixtures import what they need, because xdist's controller loads this file before it starts
# any worker, and would take seconds over torch.


@pytest.fixture(scope="session")
def real():
    """name -> a real model, loaded once and left untuned so that it is its own oracle."""
    import decodekit as dk

    return cache(lambda name: dk.load(name, tune=False))


@pytest.fixture
def distil(real):
    from helpers import DISTILGPT2

    model = real(DISTILGPT2)
    model.clear_cache()
    return model


@pytest.fixture(params=["bfloat16", "float64"])
def change_default_dtype(request):
    """Call it to do what a script does, and transformers too while it loads 16-bit weights."""
    import torch

    yield lambda: torch.set_default_dtype(getattr(torch, request.param))
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def llama_server():
    """The URL of a llama-server that runs SmolLM2-135M-Instruct in float32."""
    from llama_server import running

    with running() as url:
        yield url


@pytest.fixture(scope="session")
def ollama():
    """The host and port of an Ollama with the same model."""
    from ollama_server import running

    with running() as host:
        yield host
