import os
from functools import partial

import pytest
from lab import Notebook, chromium, find_chromium, serve


@pytest.fixture(scope="session")
def browser():
    if not find_chromium():
        reason = "No Chromium was found on PATH or in $CHROMIUM, so the browser tests cannot run."
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with chromium() as running:
        yield running


@pytest.fixture(scope="session")
def server(browser, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.fixture(scope="session")
def notebook(browser, server):
    """Opens a notebook in a real JupyterLab."""
    return partial(Notebook, browser, server)
