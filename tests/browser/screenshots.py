"""Takes the pictures in the README and the docs: python screenshots.py FOLDER [WIDTH]."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from lab import Notebook, chromium, serve
from playwright.sync_api import expect

LESSON = Path(__file__).parents[2] / "lesson.html"  # from `make lesson`
CHAT = """
from decodekit_widgets import explore

chat = [{"role": "user", "content": "Which is the largest planet?"}]
settings = {"temperature": 0.8, "top_p": 0.9, "max_new_tokens": 12, "stop_strings": ".", "seed": 0}
explorer = explore("HuggingFaceTB/SmolLM2-135M-Instruct", chat, **settings)
explorer
"""
WRONG = """
from decodekit_widgets import explore

prompt = "The keeper climbed to the top of the "
explorer = explore("distilbert/distilgpt2", prompt, do_sample=False, max_new_tokens=12)
explorer
"""
NOTES = """
from decodekit_widgets import explore

notes = "Ann has a dog. The key is under the blue pot. It rained all day. Where is the key?"
chat = [{"role": "user", "content": notes}]
explorer = explore("HuggingFaceTB/SmolLM2-135M-Instruct", chat, do_sample=False, max_new_tokens=9)
explorer
"""


def capture(lab, path):
    lab.execute("explorer.wait(bands=True)")
    lab.settled()
    lab.page.mouse.move(0, 0)
    lab.page.evaluate("document.activeElement.blur()")
    lab.page.wait_for_timeout(1000)
    lab.view.screenshot(path=path)


def main(folder, width="1400"):
    folder = Path(folder)
    with TemporaryDirectory() as home, serve(Path(home)) as server, chromium() as browser:

        def run(name, cells=None):
            lab = Notebook(browser, server, name, cells, width=int(width), device_scale_factor=1.5)
            lab.page.evaluate("jupyterapp.shell.collapseLeft()")
            return lab.run_all()

        lab = run("01-explore.ipynb")
        lab.execute("explorer.set(top_p=0.8)")
        expect(lab.view.locator("[data-keep=findings]")).to_contain_text("Tried")
        lab.settled()
        lab.view.locator(".dk-ribbon .dk-change").click()
        capture(lab, folder / "sampling.png")

        lab.tab("Compare")
        lab.execute("explorer.set(temperature=1.3, top_k=0, top_p=0.9, max_new_tokens=10)")
        lab.control("preset_b").locator("select").select_option("llama.cpp")
        expect(lab.view.locator("[data-keep=findings]")).to_contain_text("llama.cpp")
        lab.execute("explorer.wait()")
        lab.view.locator(".dk-verdict .dk-jump").click()
        capture(lab, folder / "compare.png")

        lab.page.emulate_media(color_scheme="dark")
        lab.tab("Beams")
        expect(lab.view.locator(".dk-lattice")).to_be_visible()
        lab.execute("explorer.set(eos_token_id=13, max_new_tokens=14, no_repeat_ngram_size=2)")
        lab.execute("explorer.wait()")
        lab.control("follow").locator("input").fill(" a young woman")
        lab.page.keyboard.press("Enter")
        expect(lab.view.locator(".dk-follow .dk-badge")).to_be_visible()
        capture(lab, folder / "beams.png")

        lab = run("chat.ipynb", [CHAT])
        lab.tab("Futures")
        expect(lab.view.locator(".dk-icicle")).to_be_visible()
        capture(lab, folder / "futures.png")

        lab = run("wrong.ipynb", [WRONG])
        expect(lab.view.locator("[data-keep=findings]")).to_contain_text("Tried")
        capture(lab, folder / "diagnosis.png")

        lab = run("notes.ipynb", [NOTES])
        lab.control("shade").locator("select").select_option(label="prompt's sentences")
        lab.view.locator(".dk-ribbon .dk-chip", has_text="blue").click()
        expect(lab.view.locator(".dk-effects th code")).to_contain_text("blue")
        capture(lab, folder / "attribution.png")

        page = browser.new_page(viewport={"width": 1280, "height": 980}, device_scale_factor=1.25)
        page.goto(LESSON.as_uri())
        page.locator("[name=temperature]:enabled").press("ArrowRight")
        page.locator(".dk-ribbon .dk-change").click()
        page.mouse.move(0, 0)
        page.evaluate("document.activeElement.blur()")
        page.screenshot(path=folder / "lesson.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
