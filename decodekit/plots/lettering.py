"""Draw a model's or a user's text as it is: never as maths, and never as an empty box."""

from collections.abc import Sequence
from functools import cache
from typing import Any
from unicodedata import east_asian_width

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from decodekit.plots.style import INK

SANS, MONO = "DejaVu Sans", "DejaVu Sans Mono"  # matplotlib ships both
MOST_LABELS = 80  # more tokens than this do not fit along an axis

# These map characters to placeholders, bitmaps or unrelated symbols.
_UNUSABLE = ("Last Resort", "LastResort", "Emoji", "cm", "STIXNonUnicode", "dings", "Symbol")


def legible(text: str, width: int = 40, keep_end: bool = False) -> str:
    """The text within `width` columns, with an escape for what no installed font can draw."""
    pieces, used = [], 0
    for character in reversed(text) if keep_end else text:
        drawable = character.isprintable() and _family_with(character)
        pieces.append(character if drawable else ascii(character)[1:-1])
        used += columns(pieces[-1])
        if used > width:
            while used >= width and len(pieces) > 1:
                used -= columns(pieces.pop())
            pieces.append("…")
            break
    return "".join(reversed(pieces) if keep_end else pieces)


def columns(text: str) -> int:
    return sum(2 if east_asian_width(character) in "WF" else 1 for character in text)


def font(text: str, family: str = MONO) -> dict[str, Any]:
    """The `Text` properties that draw the result of `legible` literally."""
    found = filter(None, map(_family_with, text))
    families = list(dict.fromkeys([family, *sorted(set(found))]))
    return {"fontfamily": families, "parse_math": False, "usetex": False}


def write(axes: Axes, x: float, y: float, text: str, family: str = MONO, **options: Any) -> Text:
    return axes.text(x, y, text, va="center", **font(text, family), **options)


def write_title(axes: Axes, text: str) -> None:
    axes.set_title(text, fontsize=8.5, **font(text, SANS))


def label_tokens(axes: Axes, labels: Sequence[str], otherwise: str) -> None:
    """Write the tokens along the x axis. If they do not fit, number them under that title."""
    if len(labels) <= MOST_LABELS:
        shown = [legible(label, 14) for label in labels]
        axes.set_xticks(range(len(shown)), shown, rotation=90, color=INK, **font("".join(shown)))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_xlabel(otherwise)


@cache
def _family_with(character: str) -> str | None:
    for family in (SANS, MONO, *_installed()):
        path = font_manager.findfont(font_manager.FontProperties(family=[family], weight=400))
        try:
            face = font_manager.get_font(path)
        except (OSError, RuntimeError):  # matplotlib's list can hold fonts that FreeType refuses
            continue
        if face.scalable and face.get_char_index(ord(character)):
            return family
    return None


def _installed() -> list[str]:
    names = {
        entry.name
        for entry in font_manager.fontManager.ttflist
        if (entry.weight, entry.style) == (400, "normal")
        and not any(mark in entry.name for mark in _UNUSABLE)
    }
    return sorted(names, key=lambda name: ("Sans" not in name, name))
