"""Reading and running copied code."""

import ast
import contextlib
import io
import re

from decodekit.engines.snippets import CAVEAT, snippet


def executed(code, **names):
    exec(code, names)
    return names


def printed(code):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        executed(code)
    return out.getvalue().removesuffix("\n")


def arguments(code, call):
    calls = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call))
    found = next(node for node in calls if ast.unparse(node.func) == call)
    return {
        keyword.arg: ast.literal_eval(keyword.value)
        for keyword in found.keywords
        if keyword.arg not in ("attention_mask", "tokenizer")
    }


def body(trace, engine="llama.cpp"):
    code = snippet(trace, engine).replace("os.environ['OLLAMA_MODEL']", "'any'")
    return executed(re.split("(?m)^(?:request|host) =", code)[0])["body"]


def notes(code):
    """All but the one about random numbers."""
    return [line for line in code.split("\n") if line.startswith(CAVEAT) and "random" not in line]
