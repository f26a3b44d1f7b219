"""From a key press on a slider to the redrawn page, in JupyterLab in Chromium."""

import random
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

from benchmarks import common as c
from benchmarks.tour import START
from tests.browser.lab import Notebook, chromium, find_chromium, serve

MOVES, PAUSE_MS = 40, 4_000
SLIDERS = ("temperature", "top_k", "top_p", "repetition_penalty")
_OPEN = f"""from decodekit_widgets import explore
explorer = explore(seed=0, **{START | c.LENGTH})
explorer"""
# Resolves once the frame with the change is painted: the table's heading for this slider or, with
# `whole`, the settings of the text on show, which must be finished.
_PRESS = """(handle, [key, name, whole]) => new Promise((resolve) => {
    const view = handle.closest(".dk"), find = (selector) => view.querySelector(selector);
    const read = () => find(whole ? ".dk-origins" : `th[data-stage=${name}] small`)?.textContent;
    const text = () => [...view.querySelectorAll(".dk-chip")].map((c) => c.textContent).join();
    const [before, old, streaming] = [read(), text(), !!find("[data-state=running]")];
    const watch = new MutationObserver(() => {
        if (read() === before || (whole && !find("[data-state=done]"))) return;
        watch.disconnect();
        requestAnimationFrame(() => scheduler.postTask(() => resolve({
            seconds: (performance.now() - start) / 1000,
            streaming,
            changed: text() !== old,
            free: find("[data-state]").textContent.includes(" 0 model calls"),
        }), {priority: "user-blocking"}));
    });
    watch.observe(view, {childList: true, subtree: true});
    const start = performance.now();
    handle.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true, cancelable: true}));
})"""


def press(lab: Notebook, name: str, up: bool, whole: bool) -> dict[str, float]:
    handle = lab.control(name).locator(".noUi-handle")
    return handle.evaluate(_PRESS, ["ArrowRight" if up else "ArrowLeft", name, whole])


def after_pauses(lab: Notebook) -> list[dict[str, float]]:
    """Any of four sliders, in either direction."""
    rng, moves = random.Random(0), []
    for _ in range(MOVES):
        lab.page.wait_for_timeout(PAUSE_MS)
        moves.append(press(lab, rng.choice(SLIDERS), rng.random() < 0.5, whole=True))
    return moves


def while_streaming(lab: Notebook) -> list[dict[str, float]]:
    moves = []
    for move in range(MOVES):
        if move % 8 == 0:
            lab.execute(f"explorer.set(seed={move}, max_new_tokens=500, min_new_tokens=500)")
        lab.page.wait_for_timeout(400)
        moves.append(press(lab, "temperature", move % 2 == 0, whole=False))
    return [move for move in moves if move["streaming"]]


def report(case: str, moves: list[dict[str, float]], whole: bool = True) -> None:
    times = [move["seconds"] for move in moves]
    free = sum(move["free"] for move in moves) if whole else ""
    spread = median(times), quantiles(times, n=10, method="inclusive")[-1]
    c.row(case, len(moves), free, sum(seconds <= 0.1 for seconds in times), *map(c.ms, spread))


def run() -> None:
    columns = ("moves", "no model call", "within 100 ms", "median", "90th percentile")
    c.table("From a slider to the page, in Chromium", "", *columns)
    if not find_chromium():
        return c.row("not run: there is no Chromium", *[""] * len(columns))
    with TemporaryDirectory() as home, serve(Path(home)) as server, chromium() as browser:
        lab = Notebook(browser, server, "latency.ipynb", cells=[_OPEN]).run_all()
        lab.page.set_viewport_size({"width": 1400, "height": 1000})
        lab.execute("explorer.select(5)")
        report("the whole text, after a pause", moves := after_pauses(lab))
        if len(changed := [move for move in moves if move["changed"]]) > 1:
            report("those moves that changed it", changed)
        report("the table, while text is streaming", while_streaming(lab), whole=False)
    return None
