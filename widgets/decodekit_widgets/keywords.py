"""Settings as the text of keyword arguments, and back. Nothing is ever evaluated."""

import ast
import math
from collections.abc import Mapping
from typing import Any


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


def write_keywords(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={literal(as_written(name, v))}" for name, v in values.items())


def read_keywords(text: str) -> dict[str, Any]:
    problem = ValueError(
        f'Could not read {text[:60]!r}. Write settings like top_k=5, stop_strings=["."].'
    )
    try:
        call = ast.parse(f"f({text}\n)", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
            raise problem
        return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise problem from None
