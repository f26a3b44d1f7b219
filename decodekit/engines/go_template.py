"""The part of Go's text/template that Ollama's chat templates use. It can only produce text."""

from __future__ import annotations

import json
import operator
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from decodekit.checks import limits

_STRING = r'"(?:\\.|[^"\\])*+"|`[^`]*+`'
_ACTION = re.compile(
    rf"\{{\{{(?P<left>-\s)?\s*+(?P<code>/\*.*?\*/|(?:{_STRING}|[^\"`{{])*?)(?P<right>\s-)?\}}\}}",
    re.DOTALL,
)
_WORD = re.compile(rf"{_STRING}|:?=|[(),|]|[^\s(),|:=]+")
_SPACE = " \t\r\n"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "eq": lambda value, *others: value in others,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "not": operator.not_,
    "len": lambda value: len(value.encode() if isinstance(value, str) else value or ()),
    "index": operator.getitem,
    "slice": lambda items, start=0, end=None: list.__getitem__(items, slice(start, end)),
}

Scope = ChainMap[str, Any]  # the variables, with "." and "$"


@dataclass
class Action:
    """Text, or what stands between {{ and }}. An `if`, `with` or `range` holds its branches."""

    position: int  # in the source
    text: str = ""
    words: list[Any] = field(default_factory=list)  # a list inside it is a pair of brackets
    keyword: str = ""
    body: list[Action] = field(default_factory=list)
    otherwise: list[Action] = field(default_factory=list)


class _LoopJump(Exception):
    """A `continue` or a `break`, which the enclosing `range` catches."""


class GoTemplate:
    def __init__(self, source: str) -> None:
        limits.check("The length of the template", len(source), limits.TEMPLATE_CHARACTERS)
        actions = list(_actions(source))
        # Each field that it reads, in lower case -> where it first does.
        self.fields = {
            name.lower(): action.position
            for action in reversed(actions)
            for word in action.words
            if word[0] in ".$"
            for name in word.split(".")[1:]
        }
        self._root, self._steps = _nested(actions), 0

    def render(self, data: Mapping[str, Any], until: float = float("inf")) -> str:
        """Whatever stands in the source after the position `until` is left out."""
        pieces, length = [], 0
        try:
            for piece in self._run(self._root, ChainMap({".": data, "$": data}), until):
                pieces.append(piece)
                length += len(piece)
                limits.check("The length of the template's text", length, limits.PROMPT_CHARACTERS)
        except (TypeError, LookupError, AttributeError, RecursionError, _LoopJump) as error:
            raise ValueError(f"The template cannot be run here: {error}.") from None
        return "".join(pieces)

    def _run(self, actions: list[Action], scope: Scope, until: float) -> Iterator[str]:
        for action in (action for action in actions if action.position <= until):
            self._count_step()
            if action.words in (["continue"], ["break"]):
                raise _LoopJump(action.words[0])
            names, sign, expression = _split_assignment(action.words)
            value = _value(expression, scope) if expression else action.text
            if sign == "=":
                owner = next((level for level in scope.maps if names[0] in level), scope)
                owner[names[0]] = value
            elif not action.keyword and sign:
                scope[names[0]] = value
            elif not action.keyword:
                yield value if isinstance(value, str) else json.dumps(value)
            elif not value:
                yield from self._run(action.otherwise, scope.new_child(), until)
            else:
                for inner in _scopes(action.keyword, names, value):
                    self._count_step()
                    try:
                        yield from self._run(action.body, scope.new_child(inner), until)
                    except _LoopJump as jump:
                        if action.keyword != "range":
                            raise
                        if jump.args == ("break",):
                            break

    def _count_step(self) -> None:
        self._steps += 1
        limits.check("The number of steps in the template", self._steps, limits.TEMPLATE_STEPS)


def _actions(source: str) -> Iterator[Action]:
    at, trim = 0, False
    while True:
        start = source.find("{{", at)
        found = _ACTION.match(source, start) if start >= 0 else None
        if start >= 0 and not found:
            raise ValueError(f"The template does not close {source[start : start + 30]!r}.")
        text = source[at : start if found else None]
        text = text.lstrip(_SPACE) if trim else text
        yield Action(at - 1, text.rstrip(_SPACE) if found and found["left"] else text)
        if not found:
            return
        if not found["code"].startswith("/*"):
            yield Action(start, words=_WORD.findall(found["code"]))
        at, trim = found.end(), bool(found["right"])


def _nested(actions: list[Action]) -> list[Action]:
    root: list[Action] = []
    # For each open block: its latest `if`, and the list that holds the block.
    blocks: list[tuple[Action, list[Action]]] = []
    into = root
    for action in actions:
        first = action.words[0] if action.words else ""
        if first in ("else", "end") and not blocks:
            raise ValueError(f"The template has an {{{{ {first} }}}} outside any block.")
        if first == "end":
            into = blocks.pop()[1]
            continue
        outer = into
        if first == "else":
            into, outer, action.words = blocks[-1][0].otherwise, blocks[-1][1], action.words[1:]
            if not action.words:
                continue
            blocks.pop()  # "else if" shares the end of its block
        into.append(action)
        if action.words[:1] in (["if"], ["with"], ["range"]):
            action.keyword, into = action.words.pop(0), action.body
            blocks.append((action, outer))
        action.words = _bracketed(action.words)
    if blocks:
        raise ValueError(f"The template's {{{{ {blocks[-1][0].keyword} }}}} has no {{{{ end }}}}.")
    return root


def _bracketed(words: list[str]) -> list[Any]:
    levels: list[list[Any]] = [[]]
    for word in words:
        if word == "(":
            levels.append([])
        elif word == ")" and levels[1:]:
            levels[-2].append(levels.pop())
        else:
            levels[-1].append(word)
    if levels[1:]:
        raise ValueError("The template does not close a bracket.")
    return levels[0]


def _split_assignment(words: list[Any]) -> tuple[list[str], str, list[Any]]:
    """`$i, $x := EXPRESSION` as its names, its sign and the expression."""
    for place, word in enumerate(words):
        if word in (":=", "="):
            return words[:place:2], word, words[place + 1 :]
    return [], "", words


def _scopes(keyword: str, names: list[str], value: Any) -> Iterator[dict[str, Any]]:
    """The new variables for each time that a block's body runs."""
    if keyword != "range":
        yield dict.fromkeys([*names, *["."] * (keyword == "with")], value)
        return
    for place, item in enumerate(value):
        yield {".": item} | dict(zip(reversed(names), (item, place), strict=False))


def _value(words: list[Any], scope: Scope) -> Any:
    first, *rest = words
    if first in ("and", "or"):  # each gives the argument that decides it, and looks no further
        for word in rest[:-1]:
            if bool(value := _value([word], scope)) == (first == "or"):
                return value
        return _value(rest[-1:], scope)
    if isinstance(first, list):
        value = _value(first, scope)
    elif first in _FUNCTIONS:
        return _FUNCTIONS[first](*(_value([word], scope) for word in rest))
    elif first[0] in ".$":
        variable, *path = first.split(".")
        value = scope[variable or "."]
        for name in filter(None, path):
            value = value.get(name)
    elif first[0] == "`":
        value = first[1:-1]
    elif re.fullmatch(r'"[^\n]*|-?\d{1,18}|true|false', first):
        value = json.loads(first)
    else:
        raise TypeError(f"it uses {first}")
    if rest:
        raise TypeError(f"it uses {rest[0]}")
    return value
