"""What the figures share: colours, type, number formats and a figure that displays itself."""

from contextlib import AbstractContextManager
from io import BytesIO
from typing import Any

from matplotlib import figure, style
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, NullLocator

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, SKY, RED = "#0072b2", "#56b4e9", "#d55e00"
SERIES = (BLUE, RED, "#009e73", "#cc79a7", "#e69f00", SKY, "#000000")
INK, MUTED, GREY, FAINT, PALE_BLUE = "#1c2128", "#636c76", "#aab2bb", "#e7eaee", "#dcecf6"

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.labelsize": 8.5,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "grid.color": FAINT,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


class Figure(figure.Figure):
    """IPython shows a plain figure only once pyplot has been set up. This one needs no pyplot."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        data = BytesIO()
        self.savefig(data, format="png", dpi=150)
        return data.getvalue(), {"width": round(self.get_figwidth() * 96)}


def styled() -> AbstractContextManager[None]:
    """The same look under any rcParams, which are put back afterwards."""
    return style.context(["default", _STYLE])


def panels(width: float, height: float, *shape: int, **options: Any) -> tuple[Figure, Any]:
    """A figure, and its axes as a [rows, columns] array."""
    page = Figure((width, height), layout="constrained")
    grid = page.subplots(*shape, squeeze=False, **options)
    for axes in grid.flat:
        # Ticks are made when drawing, outside `styled`, so their look is set here.
        axes.tick_params(which="both", color=GREY, labelcolor=MUTED, labelsize=8, grid_color=FAINT)
    return page, grid


def count_ticks(axis: Axis, largest: float) -> None:
    """Plain numbers on a log axis of counts."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if largest <= 100 else (1,)))
    axis.set_major_formatter(lambda n, _: f"{n / 1000:g}k" if n >= 1000 else f"{n:g}")
    axis.set_minor_locator(NullLocator())
