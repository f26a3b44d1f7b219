"""Strip from a pasted text what the model did not write: the prompt, padding and CRLF."""

import re
from collections.abc import Collection
from typing import NamedTuple

from decodekit.tokens.prefix import Prompt
from decodekit.tokens.vocabulary import Vocabulary


class Pasted(NamedTuple):
    text: str
    end_id: int | None  # the end token, if it was shown
    assumed: list[str]  # a sentence for each thing that was taken out


def read_pasted(
    text: str, prompt: Prompt, vocabulary: Vocabulary, eos_ids: Collection[int]
) -> Pasted:
    assumed, text = [], text.removeprefix("\ufeff")
    spelled = vocabulary.spell(prompt.ids).decode(errors="replace")
    if text.count("\r\n") == text.count("\n") > 0:
        text = text.replace("\r\n", "\n")
        assumed.append("Its lines end in CRLF, which is taken for the model's plain line break.")
    names = {vocabulary.piece(i).decode(errors="replace"): i for i in vocabulary.special_ids}
    names = {name: i for name, i in names.items() if name and (name in text or name in spelled)}
    special = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    if (start := _after_prompt(text, spelled, special)) and text[start:]:
        text = text[start:]
        assumed += [] if prompt.source else ["It starts with the prompt, which is left out."]
    # A batch pads its shorter rows, and a paste often ends in a line break.
    marks = [*re.finditer(special, text)]
    tail = len(text)
    while marks and not text[marks[-1].end() : tail].strip():
        tail = marks.pop().start()
    for mark in re.finditer(special, text[tail:]):
        if names[mark[0]] in eos_ids:
            return Pasted(text[: tail + mark.start()], names[mark[0]], assumed)
    return Pasted(text, None, assumed)


def _after_prompt(text: str, prompt: str, special: str) -> int:
    """Where the prompt ends, if the text starts with it, whatever its spaces and special tokens."""
    gap = re.compile(rf"(?:\s|{special})*")
    words = re.sub(special, " ", prompt).split()
    start = _end(gap, text, 0)
    # An output that repeats its prompt does so after a space, which the prompt lacks.
    if words and text[:start].isspace() and not prompt[:1].isspace():
        return 0
    at = 0
    for word in words:
        at = _end(gap, text, at)
        if not text.startswith(word, at):
            return 0
        at += len(word)
    rest = prompt[prompt.rindex(words[-1]) + len(words[-1]) :] if words else prompt
    for part in re.findall(rf"(?s){special}|.", rest):
        at += len(part) * (text.startswith(part, at) and bool(words or part.strip()))
    return at


def _end(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at
