"""The template environment, and how numbers and names are written."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from decodekit.checks import wording
from decodekit.stages import stage_label
from decodekit_widgets.views.labels import changes_in_words, in_words

_MOST_DIGITS = 6

percent = partial(wording.percent, aligned=True)


def number(value: float, digits: int = 2, sign: str = "") -> str:
    return wording.number(value, f"{sign}.{digits}f")


def exact(value: float) -> str:
    return "unknown" if math.isnan(value) else f"{value:.6g}"


def largest(values: Iterable[float]) -> float:
    """Of those that are known, and 0 if none is."""
    return max((value for value in values if not math.isnan(value)), default=0.0)


def digits(values: Iterable[float], least: int) -> int:
    """How many decimals it takes to tell different values apart, as far as float32 can."""
    distinct = {round(value, _MOST_DIGITS) for value in values if math.isfinite(value)}
    enough = (
        d
        for d in range(least, _MOST_DIGITS)
        if len({round(v, d) for v in distinct}) == len(distinct)
    )
    return next(enough, _MOST_DIGITS)


def ending(reason: str | None) -> str:
    return {
        None: "running",
        "eos": "ended by the model",
        "length": "hit the length limit",
        "stop": "met a stop condition",
        "context": "filled the context",
        "cancelled": "stopped",
        "unknown": "not known how it ended",
        "content_filter": "cut off by a content filter",
        "error": "ended by an error",
    }.get(reason, str(reason))


_environment = Environment(
    loader=PackageLoader("decodekit_widgets.views"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.tests.update(unknown=math.isnan)
_environment.filters.update(
    exact=exact,
    brief=lambda value: wording.number(value, ".3g"),
    figure=wording.figure,
    percent=percent,
    number=number,
    plural=wording.plural,
    ending=ending,
    stage_label=stage_label,
    in_words=in_words,
    changes_in_words=changes_in_words,
)


def render(template: str, /, **values: Any) -> Markup:
    return Markup(_environment.get_template(f"{template}.html").render(values))
