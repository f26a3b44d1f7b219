"""pytest runs the notebooks through nbval. One of them needs optional extras."""

from importlib.util import find_spec

import pytest


def pytest_collection_modifyitems(items):
    if not all(map(find_spec, ["onnxscript", "ctranslate2"])):
        for item in (item for item in items if item.path.name == "08-backends.ipynb"):
            item.add_marker(pytest.mark.skip("It needs the onnx and ctranslate2 extras."))
