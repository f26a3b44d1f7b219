"""The template environment, and how numbers and names are written."""

from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from decodekit.checks import wording
from decodekit.stages import stage_label

percent = partial(wording.percent, aligned=True)


def number(value: float, digits: int = 2, sign: str = "") -> str:
    return wording.number(value, f"{sign}.{digits}f")


def ending(reason: str | None) -> str:
    return {
        None: "running",
        "eos": "ended on EOS",
        "length": "hit the length limit",
        "stop": "met a stop condition",
        "context": "filled the context",
        "cancelled": "stopped",
    }.get(reason, str(reason))


_environment = Environment(
    loader=PackageLoader("decodekit_widgets.views"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters.update(
    percent=percent, number=number, plural=wording.plural, ending=ending, stage_label=stage_label
)


def render(template: str, /, **values: Any) -> Markup:
    return Markup(_environment.get_template(f"{template}.html").render(values))
