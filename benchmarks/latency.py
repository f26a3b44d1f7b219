"""From a key press on a slider to the redrawn table, in JupyterLab in Chromium."""

from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

from benchmarks import common as c
from tests.browser.lab import Notebook, chromium, find_chromium, serve

MOVES = 40
# Resolves, in the frame after the table names the new value, with the time taken.
_PRESS = """(handle, [key, wanted]) => new Promise((resolve) => {
    const view = handle.closest(".dk"), start = performance.now();
    const streaming = !!view.querySelector("[data-state=running]");
    const watch = new MutationObserver(() => {
        if (view.querySelector("th[data-stage=temperature] small")?.textContent !== wanted) return;
        watch.disconnect();
        requestAnimationFrame(() => resolve([performance.now() - start, streaming]));
    });
    watch.observe(view, {childList: true, subtree: true});
    handle.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true, cancelable: true}));
})"""


def measure(lab: Notebook, streaming: bool) -> list[float]:
    handle, times = lab.control("temperature").locator(".noUi-handle"), []
    length = 500 if streaming else 32
    for move in range(MOVES):
        if move % 8 == 0:
            lab.execute(f"explorer.set(seed={move}, max_new_tokens={length}, eos_token_id=None)")
        if not streaming:
            lab.execute("explorer.wait(bands=True)")
        lab.page.wait_for_timeout(400)
        press = ["ArrowLeft", "0.8"] if move % 2 else ["ArrowRight", "0.85"]
        milliseconds, was_streaming = handle.evaluate(_PRESS, press)
        if was_streaming == streaming:
            times.append(milliseconds / 1e3)
    return times


def run() -> None:
    c.table("From a slider to the table, in Chromium", "", "median", "90th percentile", "moves")
    if not find_chromium():
        return c.row("not run: there is no Chromium", "", "", "")
    with TemporaryDirectory() as home, serve(Path(home)) as server, chromium() as browser:
        lab = Notebook(browser, server, "01-explore.ipynb").run_all()
        lab.page.set_viewport_size({"width": 1400, "height": 1000})
        lab.execute("explorer.select(5)")
        for case, streaming in (("at rest", False), ("while text is streaming", True)):
            times = measure(lab, streaming)
            c.row(case, c.ms(median(times)), c.ms(quantiles(times, n=10)[-1]), len(times))
    return None
