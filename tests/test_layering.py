"""Which module may import which. Every import counts, even inside a function."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
JUPYTER = ("IPython", "anywidget", "ipykernel", "ipywidgets", "jupyter", "notebook", "traitlets")
ON_DEMAND = ("matplotlib", "nbformat", "sacrebleu", "transformers", "yaml")
TOP = {"generation", "lazy", "loop", "trace"}
CORE = {"checks", "config", "draw", "models", "results", "search", "stages", "tokens"}
LEAVES = {"analysis", "backends", "engines", "plots", "recorders", "storage"}


def imports(path):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            # `from package import module` depends on the module, not on the package's own code.
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if name in FILES else node.module


FILES = {
    ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"): path
    for base, package in [(ROOT, "decodekit"), (ROOT / "widgets", "decodekit_widgets")]
    for path in (base / package).rglob("*.py")
}


def part(name):
    """The folder or top module of the library that a module lies in."""
    package, *rest = name.split(".")
    return rest[0] if package == "decodekit" and rest else None


@pytest.fixture(scope="module")
def graph():
    return {name: set(imports(path)) for name, path in FILES.items()}


@pytest.mark.slow
def test_there_is_no_import_cycle(graph):
    order = list(TopologicalSorter(graph).static_order())  # raises CycleError, naming the cycle
    assert order.index("decodekit.loop") < order.index("decodekit")


def test_the_library_imports_no_widget_and_no_jupyter_package(graph):
    for name, used in graph.items():
        if name.split(".")[0] == "decodekit":
            assert not [m for m in used if m.startswith((*JUPYTER, "decodekit_widgets"))], name


def test_every_module_has_its_place_in_the_layout():
    assert {path.stem for path in (ROOT / "decodekit").glob("[!_]*.py")} == TOP
    assert {part(name) for name in FILES} == {None, *TOP, *CORE, *LEAVES}


def test_the_core_imports_no_leaf_but_for_a_traces_file_and_a_fork_to_words(graph):
    for_a_trace = {"decodekit.storage", "decodekit.recorders.text.tokens"}
    for name, used in graph.items():
        if part(name) in TOP | CORE:
            leaves = {m for m in used if part(m) in LEAVES}
            assert leaves == (for_a_trace if name == "decodekit.trace" else set()), name


@pytest.mark.slow
def test_a_plain_run_loads_no_leaf_and_no_pandas_yet_every_name_is_there():
    code = (
        "import sys, decodekit as dk\n"
        "trace = dk.generate(dk.FunctionModel(lambda ids: [0.0, 1.0], 2), [0], top_p=0.9)\n"
        "trace.fork(1, 0).steps[0].distribution()\n"
        "assert set(dk.__all__) <= set(dir(dk))\n"
        "print(*sys.modules)\n"
        "dk.engines.reading.import_settings, dk.analysis.stable.stable_spans\n"
        "assert all(getattr(dk, name).__name__ == name for name in dk.__all__)\n"
        "assert not hasattr(dk, 'nothing')"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, text=True)
    assert not [name for name in run.stdout.split() if part(name) in LEAVES or name == "pandas"]


def test_the_state_the_session_and_the_views_hold_no_widget(graph):
    for name, used in graph.items():
        if name.startswith(tuple(f"decodekit_widgets.{n}" for n in ("state", "session", "views"))):
            assert not [m for m in used if m.startswith((*JUPYTER, "decodekit_widgets.controls"))]


def extra_modules():
    """The top modules of every package that an extra installs."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = (lines for name, lines in project["optional-dependencies"].items() if name != "dev")
    packages = {re.match(r"[\w-]+", line)[0] for lines in extras for line in lines}
    installed = packages_distributions().items()
    return packages | {module for module, owners in installed if packages & set(owners)}


@pytest.mark.slow
def test_importing_the_packages_loads_nothing_slow_or_optional():
    code = (
        "import sys, decodekit; print(*sys.modules); import decodekit_widgets; print(*sys.modules)"
    )
    command = [sys.executable, "-c", code]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, check=True, text=True)
    library, widgets = ({m.split(".")[0] for m in line.split()} for line in run.stdout.splitlines())
    extras = extra_modules()
    assert {"dask", "httpx2", "llguidance", "onnx", "peft", "triton"} <= extras
    assert "torch" in library
    assert not [name for name in library if name.startswith((*JUPYTER, "decodekit_widgets"))]
    assert not widgets & {*extras, *ON_DEMAND}  # which holds all that the library loaded


@pytest.mark.slow
def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in FILES.values())
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
