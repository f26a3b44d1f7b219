"""`export_html`: one file that anyone can open, with no Python, model or network."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any
from warnings import warn

from decodekit.analysis.compare import Comparison
from decodekit.analysis.fidelity.report import ModelReport
from decodekit.analysis.futures.tree import Futures
from decodekit.checks.values import flag
from decodekit.recorders.logs.log import Log
from decodekit.trace import Trace
from decodekit_widgets.lesson.page import Lesson
from decodekit_widgets.viewer import Viewer
from decodekit_widgets.views.scene import Focus, scene_of


def export_html(
    trace: Trace | Comparison | Futures | Viewer,
    path: str | PathLike[str],
    sliders: Mapping[str, Iterable[Any] | None] | Iterable[str] | None = None,
    *,
    title: str | None = None,
    text: str = "",
    progress: bool = True,
) -> Path:
    """Write the page, and return its path.

    `sliders` maps keywords of `trace.rerun` to their values, such as `{"top_k": [1, 5, 40]}`. A
    list of names gets usual values. By default a trace has none, and an explorer those of "Share".
    `title` and `text` stand at the top, as plain text.
    """
    from tqdm.auto import tqdm

    quiet = not flag("progress", progress)
    if isinstance(trace, ModelReport | Log):
        one = "report.open(0), its worst step" if isinstance(trace, ModelReport) else "log[0]"
        raise ValueError(f"A page holds one run or comparison. Export one, such as {one}.")
    if isinstance(trace, Viewer):
        scene, focus, usual = trace._on_show()
    else:
        scene, focus, usual = scene_of(trace), Focus(getattr(trace, "focus", None) or 0), []
    sliders = usual if sliders is None else sliders
    lesson = Lesson(scene, focus, sliders, title, text)
    with (
        closing(lesson.write(path)) as work,
        tqdm(
            total=lesson.total, unit="position", delay=0 if lesson.has_sliders else 1, disable=quiet
        ) as bar,
    ):
        for done in work:
            if done > bar.n:
                bar.update(done - bar.n)
    for message in lesson.warnings:
        warn(message, stacklevel=2)
    return Path(path).expanduser()
