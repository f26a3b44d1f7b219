"""Settings as the text of keyword arguments, and back. Nothing is ever evaluated."""

import ast
import re
import warnings
from collections.abc import Mapping
from typing import Any

from decodekit.checks import limits
from decodekit.engines.call import as_written, literal

_JSON_NAMES = {"true": True, "false": False, "null": None}
# A number of a user's stage, such as Recency.alpha=, is no Python keyword. Strings are passed over.
_DOTTED = re.compile(r""""(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|\b([^\W\d]\w*+)\.(\w++)(?=\s*=)""")
_DOT = "__dot__"


def write_keywords(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={literal(as_written(name, v))}" for name, v in values.items())


def read_keywords(text: str) -> dict[str, Any]:
    """The values are Python's literals, or JSON. A regex keeps its backslashes."""
    limits.check("The length of the settings", len(text), limits.SETTINGS_BYTES)
    source = f"f({_DOTTED.sub(_joined, text)}\n)"
    try:
        with warnings.catch_warnings(action="ignore"):  # of an escape such as \d
            call = _JsonNames().visit(ast.parse(source, mode="eval")).body
        if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
            raise SyntaxError
        return {
            str(keyword.arg).replace(_DOT, "."): _value(keyword, source)
            for keyword in call.keywords
        }
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError(
            f'Could not read {text[:60]!r}. Write settings like top_k=5, stop_strings=["."].'
        ) from None


def _joined(match: re.Match[str]) -> str:
    return f"{match[1]}{_DOT}{match[2]}" if match[1] else match[0]


def read_value(text: str) -> Any:
    return read_keywords(f"value={text}")["value"]


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node


def _value(keyword: ast.keyword, source: str) -> Any:
    value = ast.literal_eval(keyword.value)
    if keyword.arg == "regex" and isinstance(value, str):
        typed = ast.get_source_segment(source, keyword.value) or ""
        # Python would read \b as a backspace. Doubled backslashes are meant for Python.
        if "\\\\" not in typed and re.match(r"""["'][^"']""", typed):
            return ast.literal_eval(f"r{typed}")
    return value
