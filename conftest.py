"""Marks the tests that need a download or a browser, so that `make quick` can leave them out."""

import inspect
from importlib.util import find_spec
from pathlib import Path

import pytest

BROWSER_TESTS = Path(__file__).parent / "tests" / "browser"
HUB_MODELS = {"DISTILGPT2", "GPT2", "SMOL", "NEO", "FLAN"}  # the constants of tests/helpers.py


def needs_download(item):
    if not isinstance(item, pytest.Function):
        return item.path.suffix == ".ipynb"
    names = inspect.unwrap(item.function).__code__.co_names
    return "real" in item.fixturenames or not HUB_MODELS.isdisjoint(names)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    has_backends = all(map(find_spec, ["onnxscript", "ctranslate2"]))
    for item in items:
        if needs_download(item):
            item.add_marker("download")
        if item.path.is_relative_to(BROWSER_TESTS):
            item.add_marker("browser")
        if item.path.name == "08-backends.ipynb" and not has_backends:
            item.add_marker(pytest.mark.skip("It needs the onnx and ctranslate2 extras."))
