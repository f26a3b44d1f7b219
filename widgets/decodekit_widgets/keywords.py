"""Settings as the text of keyword arguments, and back. Nothing is ever evaluated."""

import ast
from collections.abc import Mapping
from typing import Any

from decodekit.engines.call import as_written, literal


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
