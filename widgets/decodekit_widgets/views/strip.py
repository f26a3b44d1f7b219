"""A small chart with a slot per step: one series as bars and one as a line."""

from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from decodekit_widgets.views.markup import render


@dataclass(frozen=True)
class Series:
    name: str
    scale: str
    values: Sequence[float]  # 0 to 1


def strip(
    keys: Sequence[str], titles: Sequence[str], bars: Series, line: Series, slots: int = 0
) -> Markup:
    def y(value: float) -> str:
        return f"{100 - 94 * value:.0f}"

    return render(
        "strip",
        slots=max(slots, len(keys)),
        steps=zip(keys, titles, strict=True),
        bars=bars,
        line=line,
        bar_path="".join(f"M{t}.12 100V{y(v)}h.76V100" for t, v in enumerate(bars.values)),
        line_path="M" + "L".join(f"{t} {y(v)}h1" for t, v in enumerate(line.values)),
    )
