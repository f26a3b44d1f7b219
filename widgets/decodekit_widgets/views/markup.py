"""The template environment, and how numbers and names are written."""

import math
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from decodekit.stages.base import Stage

_SHORT = {
    "temperature": "temp",
    "repetition_penalty": "repetition",
    "frequency_penalty": "frequency",
    "presence_penalty": "presence",
    "no_repeat_ngram_size": "n-gram",
    "typical_p": "typical",
    "epsilon_cutoff": "epsilon",
    "eta_cutoff": "eta",
    "xtc_probability": "XTC",
    "dry_multiplier": "DRY",
    "mirostat": "Mirostat",
    "min_new_tokens": "min tokens",
    "min_length": "min length",
    "ban_first_eos": "ban EOS",
    "greedy_first_token": "greedy 1st",
    "force_last_eos": "force EOS",
}


def stage_label(name: str) -> str:
    return _SHORT.get(name, name.replace("_", "-" if name[:4] in ("top_", "min_") else " "))


def stage_value(stage: Stage | None) -> str:
    """The number that a stage is set to, if it has just one."""
    value = stage.parameters.get(stage.name) if stage else None
    return f"{value:g}" if isinstance(value, int | float) else ""


def percent(p: float) -> str:
    """Never 0% or 100% for a probability that is not."""
    if p <= 0 or p >= 1:
        return "0%" if p <= 0 else "100%"
    if p < 1e-4 or p > 0.999:
        return "<.01%" if p < 1e-4 else ">99.9%"
    return f"{p:.{2 if p < 0.01 else 1}%}"


def number(value: float, digits: int = 2, sign: str = "") -> str:
    text = f"{value:{sign}.{digits}f}" if math.isfinite(value) else str(value).replace("inf", "∞")
    return text.replace("-", "−")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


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
    percent=percent, number=number, plural=plural, ending=ending, stage_label=stage_label
)


def render(template: str, /, **values: Any) -> Markup:
    return Markup(_environment.get_template(f"{template}.html").render(values))
