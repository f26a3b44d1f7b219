"""The syntax of Ollama's Modelfile, read and written."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

_NAMED = "PARAMETER|MESSAGE"  # a name comes before their value
_OTHERS = "FROM|TEMPLATE|SYSTEM|ADAPTER|LICENSE|REQUIRES|RENDERER|PARSER|DRAFT"
COMMANDS = f"{_NAMED}|{_OTHERS}"
_GAP = re.compile(r"(?:\s+|#.*)*+")
_COMMAND = re.compile(
    rf'''(?:(?P<command>{_NAMED})[ \t]+(?P<name>\w+)|(?P<other>{_OTHERS}))[ \t]+
    (?: """(?P<block>(?s:.*?))""" | "(?!"")(?P<quoted>(?s:.*?))" | (?P<bare>[^"\s].*) )
    [ \t]*\r?$\n?''',
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_NO_MODEL = "# Name the model in a FROM line.\n"


def is_modelfile(text: str) -> bool:
    return bool(re.match(rf"(?i){_GAP.pattern}({COMMANDS})[ \t]+[^:\s]", text))


def read_modelfile(text: str) -> dict[str, Any]:
    """As the request that means the same."""
    options: dict[str, Any] = {}
    request: dict[str, Any] = {"options": options}
    for found in _commands(text):
        value = found["block"] or found["quoted"] or (found["bare"] or "").strip()
        command = (found["command"] or found["other"]).upper()
        if command == "MESSAGE":
            message = {"role": found["name"].lower(), "content": value}
            request.setdefault(command, []).append(message)
        elif command != "PARAMETER":
            request[command] = value
        elif found["name"] == "stop":
            options.setdefault("stop", []).append(value)
        else:
            options[found["name"]] = {"true": True, "false": False}.get(value.lower(), value)
    return request


def with_parameters(text: str, values: Mapping[str, Any], stale: Collection[str]) -> str:
    """Each value takes the place of its old lines, or goes at the end. `stale` ones are removed."""
    if "format" in values:
        raise ValueError("A Modelfile cannot hold json_schema. It is a request's `format`.")
    newline, pending = "\r\n" if "\r\n" in text else "\n", dict(values)

    def lines(name: str) -> str:
        value = pending.pop(name, [])
        items = map(_quoted, value) if isinstance(value, list) else [value]
        return "".join(f"PARAMETER {name} {item}{newline}" for item in items)

    text = text if text.strip() else _NO_MODEL
    result, at = "", 0
    for found in _commands(text):
        if (found["command"] or "").upper() == "PARAMETER" and found["name"] in stale:
            result += text[at : found.start()] + lines(found["name"])
            at = found.end()
    result += text[at:]
    result += "" if result.endswith("\n") or not result else newline
    return result + "".join(map(lines, list(pending)))


def _quoted(stop: str) -> str:
    """There are no escapes. A value ends at the first line that ends in its closing quotes."""
    is_dropped = any(not (c.isprintable() or c in "\n\t") for c in stop)
    if is_dropped or re.search(r'"""\s*\n', stop):
        raise ValueError(
            f"A Modelfile cannot spell the stop string {stop!r:.80}. Send it with the request."
        )
    quotes = '"""' if '"' in stop else '"'
    return f"{quotes}{stop}{quotes}"


def _commands(text: str) -> Iterator[re.Match[str]]:
    at = 0
    while (gap := _GAP.match(text, at)) and (at := gap.end()) < len(text):
        if not (found := _COMMAND.match(text, at)):
            line, start = text.count("\n", 0, at) + 1, text[at : at + 60].partition("\n")[0]
            raise ValueError(
                f"Line {line} of the Modelfile cannot be read: {start!r}. Write a command such as "
                "PARAMETER top_k 40, and close any quotes."
            )
        yield found
        at = found.end()
