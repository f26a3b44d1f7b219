"""Tests decodekit with the oldest versions that pyproject.toml allows.

python check_floors.py WHEEL [PYTEST_ARGUMENTS]
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from installed import CELL, environment, tour
from lab import Notebook, chromium, serve
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
# ipywidgets 7 does not say that it needs the page and the kernel of its own time.
COMPANIONS = ["jupyterlab_widgets<2", "ipykernel<6.18", "ipython<8"]
# A test would skip an extra that is installed but cannot be imported.
IMPORT_EXTRAS = """from decodekit.checks.extras import EXTRAS
[__import__(module) for modules in EXTRAS.values() for module in modules]"""
# The tests that lean most on other packages.
TESTS = [
    "tests/backends",
    "tests/recorders",
    "tests/draw",
    "tests/storage",
    "tests/plots",
    "tests/test_oracle.py",
    "tests/stages/test_constraints.py",
    "tests/analysis/test_sweep.py",
    "tests/widgets/test_bringing.py",
    "tests/widgets/test_lab.py",
]


def floors():
    """Every requirement, pinned to its lower bound. The tests' own tools have none."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    lines = [line for name in extras.keys() - {"dev"} for line in extras[name]]
    for requirement in map(Requirement, project["dependencies"] + lines):
        yield str(requirement).replace(">=", "==")


def main(wheel, *arguments):
    with environment(wheel, *floors(), *COMPANIONS) as (folder, programs):
        subprocess.run([programs / "python", "-c", IMPORT_EXTRAS], cwd=folder, check=True)
        offline = ["-m", "not download and not browser", "-p", "no:cacheprovider"]
        subprocess.run(
            [programs / "pytest", *offline, *TESTS, *arguments],
            cwd=ROOT,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
            check=True,
        )
        with serve(folder, programs, examples=False) as server, chromium() as browser:
            tour(Notebook(browser, server, "floors.ipynb", [CELL]).run_all())
    print(f"{wheel.name} works with the oldest versions that it allows.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
