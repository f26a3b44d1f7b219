"""A run on its way to becoming code. Text only ever enters that code as a literal."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from decodekit.trace import Trace


def literal(value: Any) -> str:
    """Python source for a plain value."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    return "-1e999" if value == -math.inf else repr(value)


def as_written(name: str, value: Any) -> Any:
    """A stored setting, in the form in which users pass it."""
    return dict(value) if name == "logit_bias" else value


@dataclass
class CodeCall:
    trace: Trace
    values: dict[str, Any]
