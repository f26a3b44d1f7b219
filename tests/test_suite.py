"""The suite's own guards, from the root conftest.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CONFTEST = (Path(__file__).parents[1] / "conftest.py").read_text("utf-8")
STUCK = """
import threading
from concurrent.futures import ThreadPoolExecutor

def wait_for_ever():
    threading.Event().wait()

def test_it():
    {start}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=wait_for_ever).start()",
        "ThreadPoolExecutor().submit(wait_for_ever)",
    ],
    ids=["thread", "executor"],
)
def test_a_hang_at_exit_fails_with_the_stacks(tmp_path, start):
    (tmp_path / "conftest.py").write_text(f"{CONFTEST}\nEXIT_TIMEOUT = 0.2\n", "utf-8")
    (tmp_path / "test_stuck.py").write_text(STUCK.format(start=start))
    result = subprocess.run(
        [sys.executable, "-m", "pytest"],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "1 passed" in result.stdout
    assert result.returncode == 1
    assert "in wait_for_ever" in result.stderr
