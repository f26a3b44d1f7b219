"""Installs decodekit beside Colab's packages and uses it: python check_colab.py WHEEL.

Colab's page cannot be run outside Google, so two others stand in for it.
"""

import json
import subprocess
import sys
from pathlib import Path

from installed import CELL, environment, tour
from lab import Notebook, chromium, serve

PINS = Path(__file__).with_name("colab.txt").resolve()
EXTRAS = "server,constraints,onnx,ctranslate2,peft,accelerate,gguf,dask,triton"
# Once anywidget has switched on Colab's custom widget manager, the kernel's ipywidgets 7 is drawn
# by a prerelease of 8, whatever version it asks for. JupyterLab does the same if it is asked for 8.
AS_IN_COLAB = """
import sys
from unittest.mock import Mock
import ipywidgets

output = sys.modules["google.colab.output"] = Mock()
output._widgets._installed_url = "manager.js"  # anywidget puts it into each output's metadata
sys.modules["google.colab"] = Mock(output=output, __spec__=Mock())
own_state = ipywidgets.Widget.get_state

def get_state(*args, **options):
    state = own_state(*args, **options)
    for part in ("model", "view"):
        if str(state.get(f"_{part}_module")).startswith("@jupyter-widgets/"):
            state[f"_{part}_module_version"] = "2.0.0"
    return state

ipywidgets.Widget.get_state = get_state
"""


class Classic(Notebook):
    """Notebook 6's page, which draws ipywidgets 7 with its own controls."""

    ready = """window.Jupyter?.notebook?.kernel?.info_reply?.status === "ok"
        && Jupyter.notebook.kernel.widget_manager"""

    def run_all(self):
        self.page.evaluate("Jupyter.notebook.execute_all_cells()")
        self.settled()
        return self


def versions(programs):
    listing = subprocess.check_output([programs / "pip", "list", "--format=json"])
    return {package["name"]: package["version"] for package in json.loads(listing)}


def main(wheel):
    with environment("-r", PINS, "pip") as (folder, programs):
        before = versions(programs)
        # With pip and no pins, as a user would.
        subprocess.run([programs / "pip", "install", "-q", f"{wheel}[{EXTRAS}]"], check=True)
        replaced = before.items() - versions(programs).items()
        assert not replaced, replaced
        with serve(folder, programs, examples=False) as server, chromium() as browser:
            lab = Notebook(browser, server, "colab.ipynb", [AS_IN_COLAB + CELL]).run_all()
            assert lab.execute("print(dk.__file__)").startswith(str(folder))
            lab.execute("output.enable_custom_widget_manager.assert_called()")
            tour(lab)
            tour(Classic(browser, server | {"app": "notebooks"}, "six.ipynb", [CELL]).run_all())
    print(f"{wheel.name} replaces none of {len(before)} packages, and the explorer runs there.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
