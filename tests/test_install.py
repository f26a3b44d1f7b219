"""What the project says about installing is true to pyproject.toml."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from decodekit.checks.extras import EXTRAS

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CORE = {r.name: r for r in map(Requirement, PROJECT["dependencies"])}
OPTIONAL = {
    extra: {r.name for r in map(Requirement, lines)} - set(CORE)
    for extra, lines in PROJECT["optional-dependencies"].items()
    if extra not in ("test", "dev")
}
CONDA_NAMES = {"pytorch-cpu": "torch", "matplotlib-base": "matplotlib"}


def named_by_pip(text):
    """The packages of each `pip install` in backticks."""
    commands = re.findall(r"`%?pip install ([^`]+)`", text.replace('\\"', '"'))
    return [{Requirement(word).name for word in shlex.split(command)} for command in commands]


def test_messages_name_the_packages_of_their_extra():
    assert {extra: set(names) for extra, names in EXTRAS.items()}.items() <= OPTIONAL.items()


def test_the_table_of_extras_gives_each_ones_packages():
    page = (ROOT / "docs/install.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)` \|(.*`pip install.*)$", page, re.M)
    assert {extra: named_by_pip(row)[0] for extra, row in rows} == OPTIONAL


@pytest.mark.parametrize(
    ("number", "extras"),
    [("11", ["onnx", "ctranslate2"]), ("08", ["server"]), ("04", ["constraints"])],
)
def test_a_notebook_names_the_packages_of_its_extras(number, extras):
    (path,) = ROOT.glob(f"notebooks/{number}-*.ipynb")
    assert named_by_pip(path.read_text("utf-8")) == [set().union(*map(OPTIONAL.get, extras))]


def test_no_command_asks_an_index_for_decodekit():
    places = ("*.md", "docs/**/*.md", "notebooks/*.ipynb", "decodekit/**/*.py", "widgets/**/*.py")
    asking = re.compile(r"""pip install[^`\n]*[ "']decodekit(\[[^]]*\])?(?! @|[-\w\[])""")
    assert asking.search('pip install -q "decodekit[dask]"')
    paths = [path for place in places for path in ROOT.glob(place)]
    assert [path.name for path in paths if asking.search(path.read_text("utf-8"))] == []


def test_conda_is_given_the_same_ranges():
    lines = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    conda = [Requirement(line) for line in lines if isinstance(line, str)]
    ranges = {CONDA_NAMES.get(r.name, r.name).replace("_", "-"): r.specifier for r in conda}
    assert {name: ranges.get(name) for name in CORE} == {n: r.specifier for n, r in CORE.items()}


def test_make_lab_installs_all_that_the_notebooks_ask_for():
    (extras,) = re.findall(r"^LAB := .venv/\.(.*)$", (ROOT / "Makefile").read_text(), re.M)
    texts = (path.read_text("utf-8") for path in ROOT.glob("notebooks/*.ipynb"))
    asked = set().union(*(names for text in texts for names in named_by_pip(text)))
    assert asked == set().union(*map(OPTIONAL.get, extras.split(",")))
