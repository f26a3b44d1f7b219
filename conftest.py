"""Marks the tests that need a download or a browser, and keeps a run from waiting for ever."""

import faulthandler
import gc
import inspect
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest

BROWSER_TESTS = Path(__file__).parent / "tests" / "browser"
HUB_MODELS = {"DISTILGPT2", "GPT2", "SMOL", "NEO", "FLAN"}  # the constants of tests/helpers.py
HUB_FIXTURES = {"real", "llama_server", "ollama"}
NOTEBOOK_NEEDS = {
    "11-backends.ipynb": ["onnxscript", "ctranslate2"],
    "04-what-could-it-have-said.ipynb": ["llguidance"],
}
LONG_TIMEOUT = 1800  # seconds; below faulthandler_timeout in pyproject.toml
EXIT_TIMEOUT = 60
WORKER_EXIT_TIMEOUT = 9  # after 10, xdist kills a worker without a word


def needs_download(item):
    if not isinstance(item, pytest.Function):
        return item.path.suffix == ".ipynb"
    names = inspect.unwrap(item.function).__code__.co_names
    return not (HUB_FIXTURES.isdisjoint(item.fixturenames) and HUB_MODELS.isdisjoint(names))


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if needs_download(item):
            item.add_marker("download")
        if item.path.is_relative_to(BROWSER_TESTS):
            item.add_marker("browser")
        if item.get_closest_marker("download") or item.get_closest_marker("browser"):
            item.add_marker(pytest.mark.timeout(LONG_TIMEOUT))
        if missing := [m for m in NOTEBOOK_NEEDS.get(item.path.name, ()) if not find_spec(m)]:
            item.add_marker(pytest.mark.skip(f"It needs {' and '.join(missing)}."))


def pytest_collection_finish(session):
    """The imports made millions of lasting objects, which every full collection would visit."""
    gc.freeze()


def pytest_unconfigure(config):
    """If Python then hangs on its way out, print every thread's stack and end the process."""
    seconds = WORKER_EXIT_TIMEOUT if hasattr(config, "workerinput") else EXIT_TIMEOUT
    # Unlike atexit's hooks, this one runs before Python waits for threads and executors.
    threading._register_atexit(
        lambda: faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    )
