"""How warnings are raised, and how figures and lists are written."""

import inspect
import math
import warnings
from pathlib import Path


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep in the library this is called."""
    package, level, frame = str(Path(__file__).parents[1]), 1, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def percent(p: float, aligned: bool = False) -> str:
    """Two digits for a sentence, or fixed decimals for a table, which never rounds to 0 or 100%."""
    if math.isnan(p):
        return "?" if aligned else "an unknown share"
    if not aligned:
        return "under 0.01%" if p < 1e-4 else f"{100 * p:.{2 if p < 0.995 else 3}g}%"
    if p <= 0 or p >= 1:
        return "0%" if p <= 0 else "100%"
    if p < 1e-4 or p > 0.999:
        return "<.01%" if p < 1e-4 else ">99.9%"
    return f"{p:.{2 if p < 0.01 else 1}%}"


def number(value: float, pattern: str = ".2f") -> str:
    return format(value, pattern).replace("nan", "?").replace("inf", "∞").replace("-", "−")


def figure(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def plural(count: int | None, noun: str) -> str:
    return f"{figure(count)} {noun}{'' if count == 1 else 's'}"


def listing(items: list[str]) -> str:
    return " and ".join([", ".join(items[:-1]), items[-1]] if len(items) > 2 else items)


def shortened(text: str, length: int = 80) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"
