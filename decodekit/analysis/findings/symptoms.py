"""What shows in a text and its ending alone. `diagnose` and a log's table both use these checks."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from decodekit.analysis.findings.repeats import find_repeat
from decodekit.checks.wording import plural, shortened
from decodekit.tokens.vocabulary import visible

_ENDED, _CUT = ("eos", "stop"), ("length", "context")
_MARKER = re.compile(
    r"<[|｜][\w▁]{1,40}[|｜]>|<(?:start|end)_of_turn>|\[/?INST\]|<</?SYS>>|</s>|<eos>"
    r"|\Aassistant\n|\nuser\n(?=(?s:.*)\nassistant\n)"  # a template whose markers were hidden
)
_THOUGHT = re.compile(r"\s*(<(think|thinking|thought|reasoning)>|\[THINK\])")
_OPENS_THOUGHT = re.compile(_THOUGHT.pattern + r"\s*\Z")
_JSON_START = re.compile(r'\s*(?:```(?:json)?\s*)?(?=\[?\s*\{\s*")')
_CALL = re.compile(r'(?m)(?:<tool_call>\s*(?=\{)|^(?=\{"name": ))')
_OBJECT = re.compile(r"""(?:\[\s*)?\{\s*(?:["']|\w+\s*:)""")
_ELIDED = re.compile(r"\.\.\.|…|(?<!:)//|/\*")  # an illustration, which is not meant to parse
_ASKS_AGAIN = re.compile(r"(?i)repeat|again|once more|verbatim")
_SHORTEST_COPY = 24  # bytes
_decode = json.JSONDecoder().raw_decode


class Written(NamedTuple):
    """A reply's text, and what is known of its request."""

    text: str
    finish_reason: str | None
    messages: Sequence[Mapping[str, Any]] = ()  # the chat that it answers
    before: str = ""  # the end of the prompt, as far as the text carries it on
    must_be_json: bool = False
    marked: str = ""  # the text with its special tokens, where they are known

    @property
    def asked(self) -> str:
        """The instructions and the last message, or else the prompt."""
        turns = (*(m for m in self.messages[:-1] if m["role"] == "system"), *self.messages[-1:])
        return "\n".join(map(text_of, turns)) or self.before


class Symptom(NamedTuple):
    kind: str
    message: str
    span: tuple[int, int] | None = None  # in the text's UTF-8. None is its end.
    detail: Any = None  # what a cure needs


def first_symptom(written: Written) -> Symptom | None:
    for check in _CHECKS:
        if symptom := check(written):
            return symptom
    return None


def broken_off(w: Written) -> Symptom | None:
    if w.finish_reason == "content_filter":
        return Symptom("content_filter", "The provider's content filter ended the reply.")
    if w.finish_reason == "error":
        return Symptom("server_error", "The server ended the reply with an error.")
    if w.finish_reason == "cancelled":
        message = "The reply breaks off with no ending, as when a connection drops or times out."
        return Symptom("broken_off", message)
    return None


def leaked_markup(w: Written) -> Symptom | None:
    text = w.text
    if not ("<" in text or "[" in text or "assistant\n" in text):
        return None
    for found in _MARKER.finditer(text):
        marker, head = found[0], text[: found.start()]
        is_quoted = head.count("`") % 2 or (marker == "</s>" and "<s>" in head)
        if not is_quoted and not (w.messages and marker in text_of(w.messages[-1])):
            message = f"The text holds “{visible(marker.encode())}”, a marker of a chat template. "
            message += (
                "Nothing stopped at it: check the model's end tokens and its template."
                if head.strip()
                else "The model had to open its own turn, so check the template."
            )
            return Symptom("leaked_markup", message, _span(text, *found.span()), head and marker)
    return None


def loop(w: Written) -> Symptom | None:
    if not (found := find_repeat(w.text, w.finish_reason not in _ENDED)):
        return None
    phrase = found.phrase
    if found.is_exact and (phrase[-1] + phrase[0]).isalpha():  # its start is inside a word
        head, space, tail = phrase.rpartition(" ")
        phrase = space + tail + head
    phrase = shortened(visible(phrase.encode()), 60)
    how = (
        "comes {} times in a row"
        if found.is_exact
        else "starts {} sentences, and much else repeats"
    )
    return Symptom("loop", f"“{phrase}” {how.format(found.rounds)}.", found[:2], found)


def unclosed_thinking(w: Written) -> Symptom | None:
    text = w.marked or w.text
    opened = _THOUGHT.match(text) or _OPENS_THOUGHT.search(w.before[-40:])
    if not opened or f"{opened[1][0]}/{opened[1][1:]}" in text or w.finish_reason is None:
        return None
    why = "the length limit came" if w.finish_reason in _CUT else "the text ended"
    return Symptom("unclosed_thinking", f"{opened[1]} is never closed: {why} before any answer.")


def empty_reply(w: Written) -> Symptom | None:
    is_empty = not _answer(w.text) or _answer(w.text).isspace()
    if not is_empty or w.finish_reason not in (*_ENDED, "unknown"):
        return None
    return Symptom(
        "empty_reply", f"The reply is empty{' after its thinking' * bool(w.text.strip())}."
    )


def repeats_turn(w: Written) -> Symptom | None:
    if len(w.messages) < 3 or w.messages[-1]["role"] != "user":
        return None
    reply, question, copies = _answer(w.text).strip(), text_of(w.messages[-1]).strip(), []
    for at, turn in enumerate(w.messages):
        if at and turn["role"] == "assistant":
            earlier = text_of(turn).strip()
            is_cut = w.finish_reason not in _ENDED and earlier.startswith(reply)
            shared = reply if is_cut else earlier if reply.startswith(earlier) else ""
            is_long = len(shared.encode()) >= max(_SHORTEST_COPY, len(reply.encode()) / 2)
            if is_long and text_of(w.messages[at - 1]).strip() != question:
                copies.append(at)
    if not copies or (not copies[1:] and _ASKS_AGAIN.search(question)):
        return None
    message = (
        f"The reply copies {plural(len(copies), 'earlier turn')}, although the question is new: "
        f"“{shortened(reply, 60)}”. Take such turns out of the history."
    )
    return Symptom("repeats_turn", message, (0, len(w.text.encode())), copies)


def invalid_json(w: Written) -> Symptom | None:
    if w.finish_reason not in (*_ENDED, "unknown") or not (
        w.must_be_json or "{" in w.text or "{" in w.before
    ):
        return None
    for source, is_all in _meant_as_json(w):
        if problem := _json_problem(source, is_all):
            what, at = problem
            start = max(len(w.text) - len(source) + at, 0)
            near = visible(source[max(at - 16, 0) : at + 8].encode())
            message = f"The reply is meant to be JSON, and does not parse: {what}, near “{near}”."
            is_own = len(source) <= len(w.text)
            return Symptom(
                "invalid_json", message, _span(w.text, start, start + 1), is_own and source
            )
    return None


def truncated(w: Written) -> Symptom | None:
    is_cut = w.finish_reason in _CUT
    return Symptom("truncated", "The reply was cut off by the length limit.") if is_cut else None


# A cause comes before its symptoms.
_CHECKS: tuple[Callable[[Written], Symptom | None], ...] = (
    *(broken_off, leaked_markup, repeats_turn, loop, unclosed_thinking, empty_reply),
    *(invalid_json, truncated),
)


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text") or "" for p in content)


def _answer(text: str) -> str:
    return text.rpartition("</think>")[2]


def _span(text: str, start: int, end: int) -> tuple[int, int]:
    return len(text[:start].encode()), len(text[:end].encode())


def _meant_as_json(w: Written) -> Iterator[tuple[str, bool]]:
    """The text from each place where JSON starts, and whether all of that has to be JSON."""
    text = _answer(w.text)
    if begun := _left_open(w.before):
        yield begun + w.text, False
    elif w.must_be_json:
        yield text, True
    elif start := _JSON_START.match(text):
        if not _is_illustration(text):
            yield text[start.end() :], False
    elif calls := [*_CALL.finditer(text)]:
        yield from ((text[call.end() :], False) for call in calls)
    elif (start := _OBJECT.search(text)) and "json" in w.asked.lower():
        is_code = re.search(r"```(?!json|\s)", text[: start.start()])
        if not is_code and not _is_illustration(text):
            yield text[start.start() :], False


def _is_illustration(text: str) -> bool:
    return bool(_ELIDED.search(re.sub(r'"[^"\n]*"', "", text)))


def _left_open(before: str) -> str:
    """The end of a prompt that stops inside an object of JSON."""
    for found in re.finditer(r'\{\s*(?:"|\Z)', before):
        try:
            _decode(before, found.start())
        except json.JSONDecodeError as error:
            if not before[error.pos :].strip() or error.msg.startswith("Unterminated"):
                return before[found.start() :]
        except (ValueError, RecursionError):
            break
    return ""


def _json_problem(source: str, is_all: bool) -> tuple[str, int] | None:
    at = len(source) - len(source.lstrip())
    try:
        while True:
            at = _decode(source, at)[1]
            rest = source[at:].lstrip()
            at = len(source) - len(rest)
            if rest and (is_all or rest[0] in "}]" or re.match(r',\s*["{]', rest)):
                return "more follows its end", at
            if not rest.startswith("{"):
                return None
    except json.JSONDecodeError as error:
        if not source[error.pos :].strip() or error.msg.startswith("Unterminated"):
            return "it ends before it is closed", len(source)
        return error.msg.removesuffix(" at").lower(), error.pos
    except (ValueError, RecursionError):  # it is too deep or too long for this parser to tell
        return None
