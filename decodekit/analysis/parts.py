"""A prompt's messages or sentences, and the prompt without each of them."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from decodekit.analysis.findings.markup import turns_in
from decodekit.analysis.findings.symptoms import text_of
from decodekit.results.trace_data import TraceData

# A part ends with the space after it. A full stop after a digit or one letter ends no sentence.
_ENDS = {
    "message": re.compile(r"\n\s*\n\s*"),
    "sentence": re.compile(r"(?:(?<!\b\w)(?<!\b[A-Z][a-z])[.!?]+[\"”')]*\s|[。！？]|\n)\s*"),
}


class PromptPart(NamedTuple):
    text: str
    message: int | None  # its place in a chat
    role: str | None
    without: tuple[Any, ...]  # the prompt, and then others to try if its template refuses that


def parts_of(trace: TraceData, by: str) -> list[PromptPart]:
    """The "messages" of plain text are its paragraphs."""
    given: Any = trace.prompt.given
    if trace.prompt.is_chat and not trace.prompt.dropped:
        return [part for at in range(len(given)) for part in _in_message(given, at, by)]
    text = given
    if not isinstance(given, str) or trace.prompt.dropped:
        text = trace.vocabulary.spell(trace.prompt_ids).decode(errors="replace")
    parts = []
    # A template that is already written out keeps its markers, and so stays valid.
    turns = turns_in(text, trace.conventions.chat) or [("", 0, len(text))]
    for at, (role, start, end) in enumerate(turns):
        spans = [(start, end)] if role and by == "message" else _spans(text, start, end, by)
        for a, b in spans:
            without = _cut(text, a, b, is_last=b == end)
            parts.append(
                PromptPart(text[a:b].strip(), at if role else None, role or None, (without,))
            )
    return [part for part in parts if part.text]


def _in_message(chat: list[Mapping[str, Any]], at: int, by: str) -> Iterator[PromptPart]:
    text, role = text_of(chat[at]), chat[at]["role"]

    def with_text(content: str) -> list[Mapping[str, Any]]:
        return [*chat[:at], {**chat[at], "content": content}, *chat[at + 1 :]]

    spans = [] if by == "message" else _spans(text, 0, len(text), by)
    if spans[1:]:
        for a, b in spans:
            yield PromptPart(
                text[a:b].strip(), at, role, (with_text(_cut(text, a, b, b == len(text))),)
            )
        return
    rest = [*chat[:at], *chat[at + 1 :]]
    # The message can be dropped only if the model still starts a turn, or still continues one.
    can_go = rest and (rest[-1]["role"] == "assistant") == (chat[-1]["role"] == "assistant")
    yield PromptPart(text, at, role, (rest, with_text("")) if can_go else (with_text(""),))


def _spans(text: str, start: int, end: int, by: str) -> list[tuple[int, int]]:
    cuts = [start, *(found.end() for found in _ENDS[by].finditer(text, start, end)), end]
    return [(a, b) for a, b in pairwise(cuts) if text[a:b].strip()]


def _cut(text: str, start: int, end: int, is_last: bool) -> str:
    """The last part leaves no space behind, which would be a token of its own."""
    return (text[:start].rstrip(" ") if is_last else text[:start]) + text[end:]
