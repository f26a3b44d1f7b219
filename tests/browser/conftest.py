import os
from functools import partial

import pytest
from lab import Notebook, chromium, find_chromium, serve


@pytest.fixture(scope="module")
def browser():
    """One per module, because its event loop would stop other tests from calling asyncio.run."""
    if not find_chromium():
        reason = "No Chromium was found on PATH or in $CHROMIUM, so the browser tests cannot run."
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.fixture(scope="module")
def notebook(browser, server):
    """Opens a notebook in a real JupyterLab."""
    return partial(Notebook, browser, server)
