"""What could have been said, and which token decided it."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import PercentFormatter

from decodekit.analysis.futures.icicle import icicle
from decodekit.analysis.futures.tree import Futures
from decodekit.checks.values import Number, expect
from decodekit.checks.wording import percent
from decodekit.plots import style
from decodekit.plots.lettering import SANS, label_tokens, legible, write
from decodekit.plots.style import BLUE, FAINT, GREY, INK, MUTED, PALE_BLUE, RED, SERIES, Figure

_WIDTH, _LETTER = 9.0, 0.066  # inches
_LOOKS: dict[str, dict[str, Any]] = {
    "open": {"fc": (BLUE, 0.22), "ec": "white", "label": "goes on"},
    "finished": {"fc": (BLUE, 0.5), "ec": "white", "label": "finished"},
    "narrow": {"fc": FAINT, "ec": "white", "label": "too thin to draw"},
    "unexplored": {"fc": "white", "ec": GREY, "hatch": "////", "lw": 0, "label": "unexplored"},
}


def futures(tree: Futures, rows: int = 8) -> Figure:
    """An icicle chart: each box is as wide as the share of outputs that start with its tokens."""
    expect(tree, Futures, "the result of dk.futures")
    if tree.target is not None:
        raise ValueError("Spellings leave most outputs out, so they have no chart. Use dk.futures.")
    slabs = icicle(tree, None, Number(1, 100, whole=True)("rows", rows), 0.004)
    depth = 1 + max(slab.row for slab in slabs)
    with style.styled():
        page, grid = style.panels(_WIDTH, 0.9 + 0.42 * depth, 1, 1)
        axes = grid[0, 0]
        for slab in slabs:
            look = _LOOKS[slab.kind]
            colour = GREY if slab.family is None else SERIES[slab.family % (len(SERIES) - 1)]
            if slab.run:
                look = look | {"fc": (colour, 0.5 if slab.kind == "finished" else 0.22)}
            axes.add_patch(Rectangle((slab.left, slab.row), slab.width, 0.94, **look))
            room = int(slab.width * (_WIDTH - 0.4) / _LETTER) - 1
            if slab.run and room >= 2:
                ids = (node.branch.prefix.token_id for node in slab.run)
                label = legible("".join(map(tree.plan.vocabulary.label, ids)), room)
                x = slab.left + 0.003
                write(axes, x, slab.row + 0.32, label, fontsize=7.5, color=INK)
                if len(share := percent(slab.prob)) <= room:
                    write(axes, x, slab.row + 0.7, share, SANS, fontsize=6.5, color=MUTED)
        axes.set(xlim=(0, 1), ylim=(depth, 0), yticks=[])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.spines["left"].set_visible(False)
        shown = [
            Patch(**look) for kind, look in _LOOKS.items() if any(s.kind == kind for s in slabs)
        ]
        page.legend(handles=shown, loc="outside upper right", ncols=4, labelcolor=MUTED)
    return page


def pivots(table: pd.DataFrame) -> Figure:
    """The outcome's probability after each token, with its interval and its largest change."""
    expect(table, pd.DataFrame, "the DataFrame from dk.pivots")
    if "prob_after_low" not in table or table.empty:
        raise ValueError("The table has no prob_after_low column, or no rows. Pass dk.pivots(...).")
    prob, low, high = (
        np.append(table[f"prob_before{end}"].iloc[0], table[f"prob_after{end}"])
        for end in ("", "_low", "_high")
    )
    x, changes = np.arange(len(prob)), np.abs(np.nan_to_num(np.diff(prob)))
    with style.styled():
        page, grid = style.panels(float(np.clip(1.2 + 0.2 * len(x), 5.5, 11)), 3.4, 1, 1)
        axes = grid[0, 0]
        axes.fill_between(x, low, high, color=PALE_BLUE, label="95% interval")
        axes.plot(x, prob, "o-", color=BLUE, ms=3.5, lw=1, clip_on=False)
        if changes.any():
            span = slice(at := int(changes.argmax()), at + 2)
            axes.plot(x[span], prob[span], color=RED, lw=2.5, label="largest change")
        axes.set(ylim=(-0.03, 1.03), ylabel="probability of the outcome\nafter the token")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y")
        label_tokens(axes, ["(prompt)", *map(str, table["token"])], "tokens generated")
        page.legend(loc="outside upper right", ncols=2, labelcolor=MUTED)
    return page
