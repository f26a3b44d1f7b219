"""Installs decodekit in a new environment and uses it: python check_install.py WHEEL_OR_URL."""

import os
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

from lab import NOTEBOOKS, Notebook, chromium, serve
from playwright.sync_api import expect

CELL = """
import decodekit as dk
from decodekit_widgets import explore

model = dk.load("distilbert/distilgpt2")
text = dk.generate(model, "Hello, my name", do_sample=False, max_new_tokens=1).text
explore(model, "Hello, my name", do_sample=False, max_new_tokens=8)
"""


def main(package):
    package = package if "://" in package else Path(package).resolve()
    with TemporaryDirectory() as name:
        folder = Path(name).resolve()
        os.chdir(folder)
        venv.create("env", with_pip=True)
        programs, pins = folder / "env/bin", NOTEBOOKS.parent / "constraints.txt"
        subprocess.run([programs / "pip", "install", "-q", "-c", pins, package], check=True)
        with serve(folder, programs, examples=False) as server, chromium() as browser:
            copied = {path.name for path in (folder / "notebooks").glob("*.ipynb")}
            assert copied == {path.name for path in NOTEBOOKS.glob("*.ipynb")}
            lab = Notebook(browser, server, "new.ipynb", [CELL]).run_all()
            assert lab.execute("print(dk.__file__)").startswith(str(folder))
            assert lab.execute("print(text)") == " is\n"
            lab.type_value("max_new_tokens", 3)
            expect(lab.view.locator(".dk-ribbon .dk-chip")).to_have_count(3)
    print(f"{package} installs, generates and opens the explorer.")


if __name__ == "__main__":
    main(sys.argv[1])
