"""A small chart with a slot per step: one series as bars and one as a line."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from decodekit_widgets.views.markup import render


@dataclass(frozen=True)
class Series:
    name: str
    top: str  # the value at full height
    values: Sequence[float]  # 0 to 1, or NaN where unknown
    meaning: str  # shown on hover

    @property
    def known(self) -> dict[int, str]:
        """Each known step's height in the chart."""
        values = enumerate(self.values)
        return {t: f"{100 - 94 * value:.0f}" for t, value in values if not math.isnan(value)}

    @property
    def scale(self) -> str:
        count = len(self.known)
        if count == len(self.values):
            return f"up to {self.top}"
        return f"up to {self.top}; unknown in the gaps" if count else "unknown"


def strip(
    keys: Sequence[str], titles: Sequence[str], bars: Series, line: Series, slots: int = 0
) -> Markup:
    heights = line.known
    return render(
        "strip",
        slots=max(slots, len(keys)),
        steps=zip(keys, titles, strict=True),
        bars=bars,
        line=line,
        bar_path="".join(f"M{t}.12 100V{y}h.76V100" for t, y in bars.known.items()),
        line_path="".join(f"{'ML'[t - 1 in heights]}{t} {y}h1" for t, y in heights.items()),
    )
