"""Find where a text repeats itself, from its characters alone. A log asks this of every reply."""

import re
from collections import Counter
from typing import NamedTuple

_PROBE, _PROBES = 12, 24  # bytes in a sample, and samples in a text
_LONGEST_PERIOD = 2048
# In bytes, the least that a loop has: anywhere, and where the text is cut off inside it.
_LONG, _AT_END, _TWICE_AT_END = 48, 24, 96
# A rule, a table's border or a row of zeros has no letter, and needs to be far longer.
LONG_RULE, _RULE_AT_END, _RULE_ROUNDS = 240, 48, 8
_LETTER = re.compile(r"[^\W\d_]")
_SUSPECT = 0.15  # the share of samples that come twice, from which sentences are compared
_OPENING, _REPEATED = 16, 0.3  # bytes that sentences share, and the share of repeated 4-grams
_FENCED = re.compile(r"(?s)```.*?(?:```|\Z)")
# A line of a list, a table or code, where like beginnings are the point.
_STRUCTURED = re.compile(r"(?m)^(?:[ \t]*(?:[-*+•|#>{}\[\]<\"]|\d+[.)])|[ \t]{2}|.*[=;{}|]).*$")
_SENTENCE = re.compile(r"\w[^.!?。！？\n]*")
_WORD = re.compile(r"[\u2e80-\ud7ff]|[^\W\u2e80-\ud7ff]+|[^\w\s]")


class Repeat(NamedTuple):
    start: int  # offsets in the text's UTF-8
    end: int
    phrase: str
    rounds: int
    is_exact: bool  # or else sentences start with the phrase, and vary their ends


def find_repeat(text: str, is_open: bool) -> Repeat | None:
    """`is_open` says that the text was cut off. A loop that ended by itself needs more repeats."""
    data, best, hits = text.encode(), None, 0
    size = min(_PROBE, len(data) // 2)
    places = range(len(data) - size, 0, -max(16, len(data) // _PROBES)) if size else ()
    for at in places:
        earlier = data.rfind(data[at : at + size], max(at - _LONGEST_PERIOD, 0), at + size - 1)
        if earlier < 0:
            continue
        hits, period = hits + 1, at - earlier
        is_twice = data.endswith(data[earlier:at], 0, earlier) or data.startswith(
            data[earlier : at + size], at
        )
        is_last = at + size == len(data)
        if (is_twice or is_last) and not (best and best.start <= at):
            found = _exact(data, at, period, is_open)
            best = found if found and (not best or _size(found) > _size(best)) else best
    return best or (_near(text) if hits > 1 and hits >= _SUSPECT * len(places) else None)


def is_rule(phrase: str) -> bool:
    return not _LETTER.search(phrase)


def _size(repeat: Repeat) -> int:
    return repeat.end - repeat.start


def _exact(data: bytes, at: int, period: int, is_open: bool) -> Repeat | None:
    end = at + _shared(data[at:], data[at - period :])
    start = at - period - _shared(data[: at - period][::-1], data[:at][::-1])
    while data[start] & 0xC0 == 0x80:  # to the start of a character
        start += 1
    phrase, size = data[start : start + period].decode(errors="ignore"), end - start
    count, is_cut = size // period, is_open and end == len(data)
    if is_rule(phrase):
        is_long = size >= LONG_RULE or (is_cut and size >= min(_RULE_AT_END, len(data) // 2))
        is_loop = is_long and count >= _RULE_ROUNDS
    elif is_cut:
        is_loop = (count >= 3 and size >= _AT_END) or (count == 2 and size >= _TWICE_AT_END)
    else:
        is_fenced = data.count(b"```", 0, start) % 2
        is_loop = count >= 3 and size >= (LONG_RULE if is_fenced or "|" in phrase else _LONG)
    return Repeat(start, end, phrase, count, True) if is_loop else None


def _shared(one: bytes, other: bytes) -> int:
    """The length of their common start."""
    size = min(len(one), len(other))
    differing = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    return size - (differing.bit_length() + 7) // 8


def _near(text: str) -> Repeat | None:
    prose = _STRUCTURED.sub("", _FENCED.sub("", text))
    sentences = [sentence.encode() for sentence in _SENTENCE.findall(prose)]
    openings = Counter([s[:_OPENING] for s in sentences if len(s) >= _OPENING]).most_common(1)
    if not openings or openings[0][1] < 3:
        return None
    words = _WORD.findall(prose)
    grams = list(zip(words, words[1:], words[2:], words[3:], strict=False))
    if len(set(grams)) > (1 - _REPEATED) * len(grams):
        return None
    alike = [sentence for sentence in sentences if sentence.startswith(openings[0][0])]
    phrase = alike[0][: min(_shared(alike[0], other) for other in alike[1:])]
    data = text.encode()
    start, end = data.find(alike[0]), data.rfind(alike[-1]) + len(alike[-1])
    return Repeat(max(start, 0), end, phrase.decode(errors="ignore").strip(), len(alike), False)
