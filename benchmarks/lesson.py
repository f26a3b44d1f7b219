"""An exported page with sliders: the time to make it, its size, and a move in Chromium."""

import random
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import decodekit as dk
from benchmarks import common as c
from decodekit_widgets import export_html
from decodekit_widgets.lesson.grid import make_grid
from tests.browser.lab import chromium, find_chromium

MOVES = 100
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
# Hot, with no top-k: few positions share a prefix, and every chart spans the vocabulary.
WILD = {
    "temperature": [0.9, 1.0, 1.1, 1.2, 1.4, 1.6],
    "top_p": [0.7, 0.8, 0.9, 0.95, 0.98, 0.99],
    "repetition_penalty": [1.0, 1.1, 1.2, 1.3, 1.5, 2.0],
}
CASES = {
    "temperature, top-k and top-p, by name": (SAMPLING, list(SAMPLING)),
    "temperature from 0.9, top-p and a penalty": ({}, WILD),
    "beam width and length penalty": ({"num_beams": 4}, ["num_beams", "length_penalty"]),
}
# Resolves once the frame with the change is painted.
_MOVE = """(slider, shift) => new Promise((resolve) => {
    const [start, count] = [performance.now(), Number(slider.max) + 1];
    slider.value = (slider.valueAsNumber + 1 + shift % (count - 1)) % count;
    slider.dispatchEvent(new Event("input"));
    const done = () => resolve((performance.now() - start) / 1000);
    requestAnimationFrame(() => scheduler.postTask(done, {priority: "user-blocking"}));
})"""


def in_browser(path: Path) -> list[str]:
    if not find_chromium():
        return ["no Chromium"] * 3
    with chromium() as browser:
        page, rng, times = browser.new_page(), random.Random(0), []
        start = perf_counter()
        page.goto(path.as_uri())
        page.locator("#step:enabled").wait_for()
        opening = perf_counter() - start
        page.locator("#step").fill("10")
        for _ in range(MOVES):
            page.wait_for_timeout(50)
            slider = rng.choice(page.locator(".dk-sliders input").all())
            times.append(slider.evaluate(_MOVE, rng.randrange(100)))
    within = sum(seconds <= 0.05 for seconds in times)
    return [f"{opening:.1f} s", c.ms(median(times)), f"{within} of {MOVES}"]


def run() -> None:
    columns = ("positions", "size", "made in", "÷ a rerun each", "opens in", "a move", "in 50 ms")
    c.table("A page with sliders: distilgpt2, 24 tokens", "sliders", *columns)
    model = dk.load(c.DISTILGPT2)
    for case, (settings, sliders) in CASES.items():
        trace = dk.generate(model, c.PROMPT, max_new_tokens=24, seed=3, **settings)
        positions = len(make_grid(trace, sliders).positions)
        one = c.race({"rerun": partial(c.cold, model, c.PROMPT, max_new_tokens=24, **settings)})
        model.clear_cache()
        with TemporaryDirectory() as folder:
            start = perf_counter()
            path = export_html(trace, Path(folder) / "lesson.html", sliders, progress=False)
            seconds, size = perf_counter() - start, path.stat().st_size / 1e6
            ratio = seconds / (one["rerun"] * positions)
            c.row(
                case,
                positions,
                f"{size:.1f} MB",
                f"{seconds:.0f} s",
                f"{ratio:.2f}",
                *in_browser(path),
            )
