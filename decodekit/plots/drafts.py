"""What a draft model would gain, by draft length and temperature."""

from itertools import cycle

import pandas as pd
from matplotlib.ticker import MaxNLocator

from decodekit.checks.values import expect
from decodekit.plots import style
from decodekit.plots.style import SERIES, Figure


def drafts(table: pd.DataFrame) -> Figure:
    """Tokens for each pass of the target, from `dk.predict_drafts`."""
    expect(table, pd.DataFrame, "the DataFrame from dk.predict_drafts")
    if not {"temperature", "length", "acceptance", "tokens_per_pass"} <= set(table.columns):
        raise ValueError("This table is not from dk.predict_drafts.")
    with style.styled():
        page, grid = style.panels(6.8, 3.6, 1, 1)
        axes = grid[0, 0]
        for (temperature, rows), colour in zip(table.groupby("temperature"), cycle(SERIES)):
            rows = rows.sort_values("length")
            name = f"temperature {rows['temperature'].iloc[0]:g}" if temperature else "greedy"
            label = f"{name}: {rows['acceptance'].iloc[0]:.0%} accepted"
            axes.plot(rows["length"], rows["tokens_per_pass"], "o-", color=colour, label=label)
        axes.set(xlabel="tokens drafted a round", ylabel="tokens for each pass of the target")
        axes.set_ylim(bottom=1)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid()
        page.legend(loc="outside right upper")
    return page
