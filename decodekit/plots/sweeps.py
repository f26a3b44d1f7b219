"""The cells of a sweep, as one measure against another."""

import math
from itertools import cycle

import pandas as pd
from matplotlib.collections import LineCollection

from decodekit.analysis.sweep.recommend import Recommendation
from decodekit.analysis.sweep.summary import summarize
from decodekit.checks import limits
from decodekit.checks.values import expect, unknown
from decodekit.plots import style
from decodekit.plots.lettering import SANS, columns, font, legible
from decodekit.plots.style import FAINT, GREY, INK, MUTED, SERIES, Figure

_MARKERS = "osD^vPX*"
_CELLS = len(SERIES) * len(_MARKERS)  # past this, two cells would look the same
_AXES = {
    "logprob_per_token": "log-probability per token (higher is more likely)",
    "self_bleu": "self-BLEU (lower is more diverse)",
    "ends_in_loop": "share of samples that end in a loop",
    **{f"distinct_{n}": f"distinct-{n} (higher is more diverse)" for n in (1, 2, 3)},
}


def tradeoff(
    table: pd.DataFrame | Recommendation, x: str | None = None, y: str | None = None
) -> Figure:
    """Two measures with their intervals, from a sweep's rows, their summary or a recommendation.

    By default they are likelihood against diversity, or a recommendation's metric and limit.
    """
    if isinstance(table, Recommendation):
        return _recommended(table, x, y or table.metric)
    x, y = x or "distinct_2", y or "logprob_per_token"
    expect(table, pd.DataFrame, "the DataFrame from dk.sweep, or its summary")
    summary = table if "samples" in table.columns else summarize(table)
    limits.check("The number of cells in one plot", len(summary), _CELLS)
    measures = [name for name in summary.columns if f"{name}_low" in summary.columns]
    for name in (x, y):
        if name not in measures:
            raise unknown("measure", name, measures)
        if summary[name].isna().all():
            raise ValueError(f"{name} has no value in any cell. It needs more or longer samples.")
    keys = summary.index.to_frame().astype(str)
    labels = [
        legible(", ".join(v if k == "cell" else f"{k}={v}" for k, v in cell.items()), 60)
        for _, cell in keys.iterrows()
    ]
    with style.styled():
        size = 5.6 + 0.062 * max(map(columns, labels)), max(3.9, 0.5 + 0.2 * len(labels))
        page, grid = style.panels(*size, 1, 1)
        axes, points = grid[0, 0], []
        for (_, cell), colour, marker in zip(summary.iterrows(), cycle(SERIES), cycle(_MARKERS)):
            bar = {"color": colour, "alpha": 0.45, "linewidth": 1.3}
            axes.plot([cell[f"{x}_low"], cell[f"{x}_high"]], [cell[y]] * 2, **bar)
            axes.plot([cell[x]] * 2, [cell[f"{y}_low"], cell[f"{y}_high"]], **bar)
            look = {"color": colour, "ms": 8, "mec": "white", "mew": 0.7, "zorder": 3}
            points += axes.plot(cell[x], cell[y], marker, **look)
        along, curves = _curves(summary)
        paths = [summary.iloc[places][[x, y]].to_numpy(float) for places in curves]
        axes.add_collection(LineCollection(paths, color=GREY, linewidth=1, zorder=1))
        axes.set_title(f"Lines follow {along}" if curves else "", color=MUTED, fontsize=8)
        axes.grid()
        for name, axis in ((x, axes.xaxis), (y, axes.yaxis)):
            text = legible(_AXES.get(name, str(name)), 60)
            axis.set_label_text(text, **font(text, SANS))
        # Filled in afterwards, because a legend drops labels that start with an underscore.
        legend = page.legend(points, ["-"] * len(points), loc="outside right upper")
        for entry, label in zip(legend.get_texts(), labels, strict=True):
            entry.set(text=label, **font(label, SANS))
    return page


def _recommended(found: Recommendation, x: str | None, y: str) -> Figure:
    """What a limit rules out is shaded. The best cell has a ring, and its ties dotted ones."""
    x = x or next(name for name in (*found.limits, "ends_in_loop", "distinct_2") if name != y)
    summary = summarize(found.rows, measures=[x, y], confidence=found.confidence)
    page, marks = tradeoff(summary, x, y), {found.cell: "best"} | dict.fromkeys(found.ties, "tie")
    axes = page.axes[0]
    for name, (start, end), shade in (
        (x, axes.get_xlim(), axes.axvspan),
        (y, axes.get_ylim(), axes.axhspan),
    ):
        least, most = found.limits.get(name, (-math.inf, math.inf))
        for span in ((start, least), (most, end)):
            if span[0] < span[1]:
                shade(*span, color=FAINT, alpha=0.7, linewidth=0, zorder=0)
        axes.set(**{"xlim" if name == x else "ylim": (start, end)})
    for (cell, row), entry in zip(summary.iterrows(), page.legends[0].get_texts(), strict=True):
        if mark := marks.get(str(cell)):
            line = "solid" if mark == "best" else "dotted"
            axes.scatter(row[x], row[y], 260, "none", edgecolors=INK, linestyle=line, zorder=4)
            entry.set(
                text=f"{entry.get_text()} ({mark})", weight="bold" if mark == "best" else "normal"
            )
    if found.limits.keys() & {x, y}:
        axes.set_title("Shaded: outside the limit", loc="right", color=MUTED, fontsize=8)
    return page


def _curves(summary: pd.DataFrame) -> tuple[str, list[list[int]]]:
    """The numeric setting that joins the most cells, and the rows that differ in it alone."""
    cells = [summary.attrs.get("settings", {}).get(label, {}) for label in summary.index]
    found: dict[str, list[list[int]]] = {"": []}
    for name in dict.fromkeys(name for cell in cells for name in cell):
        lines: dict[str, dict[float, int]] = {}
        for place, cell in enumerate(cells):
            if type(value := cell.get(name)) in (int, float):
                at = math.inf if name == "top_k" and value <= 0 else value  # off keeps the most
                lines.setdefault(repr(cell | {name: None}), {})[at] = place
        found[name] = [[line[v] for v in sorted(line)] for line in lines.values() if len(line) > 1]
    return max(found.items(), key=lambda item: sum(len(line) - 1 for line in item[1]))
