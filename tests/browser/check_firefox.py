"""A short pass of random gestures in the installed Firefox: python check_firefox.py [PICTURE]."""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from gestures import CELL, GESTURES, Visitor
from helpers import toy
from lab import Notebook, serve
from playwright.sync_api import expect, sync_playwright

import decodekit as dk
from decodekit_widgets import export_html


def move_an_exported_slider(browser, folder):
    trace = dk.generate(toy(eos=None), [1], temperature=0.2, max_new_tokens=6, seed=0)
    page = browser.new_page()
    page.goto(export_html(trace, folder / "lesson.html", {"temperature": [0.2, 5]}).as_uri())
    page.locator("[name=temperature]:enabled").press("ArrowRight")
    expect(page.locator("#announcement")).to_contain_text(trace.rerun(temperature=5).text)


def main(picture=None):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    with TemporaryDirectory() as home, serve(Path(home)) as server, sync_playwright() as driver:
        browser = driver.firefox.launch(channel="moz-firefox", executable_path=program)
        lab = Notebook(browser, server, "firefox.ipynb", [CELL], permissions=[]).run_all()
        visitor = Visitor(lab, seed=1)
        visitor.visit(2 * len(GESTURES), GESTURES)
        if picture:
            lab.view.screenshot(path=picture)
        move_an_exported_slider(browser, Path(home))
        print(f"Firefox {browser.version} passed {len(visitor.log)} gestures.")
        browser.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
