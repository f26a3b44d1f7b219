"""Which module may import which. Every import counts, even inside a function."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
JUPYTER = ("IPython", "anywidget", "ipykernel", "ipywidgets", "jupyter", "notebook", "traitlets")
ON_DEMAND = ("ctranslate2", "dask", "matplotlib", "onnxruntime", "sacrebleu", "transformers")
LEAVES = ("analysis", "recorders", "plots", "loading", "models.")
CORE_MODELS = {"decodekit.models.base", "decodekit.models.cache"}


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


@pytest.fixture(scope="module")
def graph():
    return {name: set(imports(path)) for name, path in FILES.items()}


def test_there_is_no_import_cycle(graph):
    order = list(TopologicalSorter(graph).static_order())  # raises CycleError, naming the cycle
    assert order.index("decodekit.loop") < order.index("decodekit")


def test_the_library_imports_no_widget_and_no_jupyter_package(graph):
    for name, used in graph.items():
        if name.split(".")[0] == "decodekit":
            assert not [m for m in used if m.startswith((*JUPYTER, "decodekit_widgets"))], name


def test_the_core_imports_no_leaf(graph):
    core, waiting = set(), ["decodekit.generation", "decodekit.sequence_generator"]
    while waiting:
        core.add(name := waiting.pop())
        waiting += (graph[name] & set(graph)) - core
    assert {"decodekit.trace", "decodekit.stages.filters"} <= core
    leaves = {name for name in core if name.removeprefix("decodekit.").startswith(LEAVES)}
    assert leaves == CORE_MODELS


def test_importing_the_library_loads_nothing_slow_or_optional():
    code = "import sys, decodekit; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True)
    loaded = {name.split(".")[0] for name in run.stdout.decode().split()}
    assert "decodekit" in loaded
    assert not loaded & {*JUPYTER, *ON_DEMAND, "decodekit_widgets"}
