"""What the checks of other versions share: a new environment, and a tour of the explorer in it."""

import os
import subprocess
import sys
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import expect

CELL = """
import decodekit as dk
from decodekit_widgets import explore

explorer = explore(dk.load("distilbert/distilgpt2"), "The keeper saw", seed=0, max_new_tokens=8)
explorer
"""


@contextmanager
def environment(*requirements):
    """Yields a folder and its programs. uv links files from its cache, where pip copies them."""
    os.environ.pop("PYTHONPATH", None)
    with TemporaryDirectory() as name, chdir(name):
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--python", sys.executable, "env"], check=True)
        subprocess.run([*uv, "pip", "install", "--python", "env", *requirements], check=True)
        yield Path.cwd(), Path.cwd() / "env/bin"


def tour(lab):
    """Use the explorer that CELL opened, and close its page."""
    chips = lab.view.locator(".dk-ribbon .dk-chip")
    expect(chips).to_have_count(8)
    sampled = chips.all_text_contents()
    lab.slide("temperature", 0)
    expect(lab.box("temperature")).to_have_value("0.00")
    expect(chips).not_to_have_text(sampled)
    lab.type_value("temperature", 1)
    expect(chips).to_have_text(sampled)
    chips.nth(3).click()
    expect(lab.view.locator(".dk-heading")).to_contain_text("Step 3")

    for tab, part in (("Beams", "[data-from]"), ("Futures", "[data-tiles]")):
        lab.tab(tab)
        expect(lab.view.locator(part).first).to_be_visible()
    lab.tab("Compare")
    expect(lab.control("pin")).to_be_visible()
    lab.tab("Sampling")

    lab.control("import").click()
    lab.control("import_text").locator("textarea").fill('{"repeat_penalty": 1.3, "n_probs": 2}')
    lab.control("import_apply").click()
    expect(lab.box("repetition_penalty")).to_have_value("1.30")
    lab.upload("Modelfile", b"FROM x\nPARAMETER top_k 7\n")
    expect(lab.box("top_k")).to_have_value("7")
    expect(lab.view.locator("th[data-stage=top_k] small")).to_have_text("7")
    lab.settled()
    lab.control("share_sliders").locator("input").fill("seed")
    lab.control("share").click()
    expect(lab.view.locator(".dk-part-shared")).to_contain_text("Wrote lesson.html")
    lab.path.with_name("lesson.html").unlink()
    expect(lab.page.locator("[data-mime-type$=stderr], .output_stderr")).to_have_count(0)
    lab.page.close()
