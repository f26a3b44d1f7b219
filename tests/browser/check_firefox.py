"""A short pass of random gestures in the installed Firefox: python check_firefox.py [PICTURE]."""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from gestures import CELL, GESTURES, Visitor
from lab import Notebook, serve
from playwright.sync_api import sync_playwright


def main(picture=None):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    with TemporaryDirectory() as home, serve(Path(home)) as server, sync_playwright() as driver:
        browser = driver.firefox.launch(channel="moz-firefox", executable_path=program)
        lab = Notebook(browser, server, "firefox.ipynb", [CELL], permissions=[]).run_all()
        visitor = Visitor(lab, seed=1)
        visitor.visit(2 * len(GESTURES), GESTURES)
        if picture:
            lab.view.screenshot(path=picture)
        print(f"Firefox {browser.version} passed {len(visitor.log)} gestures.")
        browser.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
