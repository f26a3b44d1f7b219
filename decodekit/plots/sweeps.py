"""The cells of a sweep, as one measure against another."""

import math
from itertools import cycle

import pandas as pd
from matplotlib.collections import LineCollection

from decodekit.analysis.sweep.summary import summarize
from decodekit.checks import limits
from decodekit.checks.values import expect, unknown
from decodekit.plots import style
from decodekit.plots.lettering import SANS, columns, font, legible
from decodekit.plots.style import GREY, MUTED, SERIES, Figure

_MARKERS = "osD^vPX*"
_CELLS = len(SERIES) * len(_MARKERS)  # past this, two cells would look the same
_AXES = {
    "logprob_per_token": "log-probability per token (higher is more likely)",
    "self_bleu": "self-BLEU (lower is more diverse)",
    "ends_in_loop": "share of samples that end in a loop",
    **{f"distinct_{n}": f"distinct-{n} (higher is more diverse)" for n in (1, 2, 3)},
}


def tradeoff(table: pd.DataFrame, x: str = "distinct_2", y: str = "logprob_per_token") -> Figure:
    """Likelihood against diversity, with intervals, from a sweep's rows or their summary."""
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
