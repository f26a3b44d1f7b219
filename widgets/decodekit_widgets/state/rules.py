"""A JSON schema or a regular expression, read from text as people paste it."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import NamedTuple

from decodekit.checks import values
from decodekit_widgets.state.keywords import read_value

RULES = {"json_schema": "JSON schema", "regex": "regex"}  # setting -> label


class RuleText(NamedTuple):
    text: str = ""  # what the box holds
    value: str | None = None  # the setting that it stands for
    problem: str = ""  # or why it stands for none

    @classmethod
    def of(cls, name: str, value: str) -> RuleText:
        if name == "json_schema":
            return cls(json.dumps(json.loads(value), indent=2, ensure_ascii=False), value)
        return cls(value, value)

    @classmethod
    def typed(cls, name: str, text: str) -> RuleText:
        fenced = re.fullmatch(r"(?s)```\w*\r?\n(.*)```", text.strip())
        source = (fenced[1] if fenced else text).strip("\r\n\ufeff")
        if not source.strip():
            return cls(text)
        try:
            return cls(text, _schema(source) if name == "json_schema" else _pattern(source))
        except ValueError as error:
            return cls(text, problem=str(error))


def _schema(source: str) -> str:
    try:
        return values.schema("The schema", source)
    except ValueError as error:
        with suppress(ValueError):  # as Python prints it
            return values.schema("The schema", read_value(source))
        raise error from None


def _pattern(source: str) -> str:
    raw_string = re.fullmatch(r"""(?s)r("{3}|'{3}|["'])(.*)\1""", source.strip())
    return values.pattern("The regex", raw_string[2] if raw_string else source)
