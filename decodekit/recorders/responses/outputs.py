"""A reply's choices as tokens and rows: from its log-probabilities, or else from its text."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from decodekit.backends.server.entries import Entry, Position
from decodekit.checks import limits
from decodekit.checks.wording import plural
from decodekit.config.settings import Settings
from decodekit.recorders.given import Output
from decodekit.recorders.responses.fragments import ByteRestorer, is_ambiguous
from decodekit.recorders.responses.reply import Choice, Reply
from decodekit.recorders.responses.tokens import TokenTable
from decodekit.results.partial_row import PartialRow
from decodekit.tokens.vocabulary import Vocabulary

_WORD = re.compile(r"[\u2e80-\ud7ff]| ?[^\W\u2e80-\ud7ff]{1,24}| ?[^\w\s]|\s")
_MARKER = re.compile(rb"<\|[^<>\s]+\|>")


class Outputs(NamedTuple):
    outputs: list[Output]
    vocabulary: Vocabulary
    has_ids: bool  # whether they are the model's or the server's, and not made up
    ends: list[int]  # the end tokens that the reply shows
    notes: list[str]


def without_echo(reply: Reply, request: Mapping[str, Any], text: str) -> str:
    prompt = request.get("prompt") or reply.prompt_text
    return text.removeprefix(prompt) if request.get("echo") and isinstance(prompt, str) else text


def from_entries(
    reply: Reply,
    request: Mapping[str, Any],
    choices: Sequence[Choice],
    settings: Settings,
    vocabulary: Vocabulary | None,
) -> Outputs:
    restorer, notes, restored, texts = ByteRestorer(reply.form, vocabulary), [], [], []
    for choice in choices:
        positions, text = _after_echo(reply, request, choice)
        limits.check(
            "The number of tokens in a choice", len(positions), limits.OPEN_ENDED_STEPS - 1
        )
        positions = restorer.restore(positions, choice.reasoning + text, choice.token_ids())
        while vocabulary and positions and is_ambiguous(positions[-1].chosen):
            notes.append("The reply does not say which its last token is, so that is left out.")
            positions.pop()
        restored.append(positions)
        texts.append(text)
    table = TokenTable([p for each in restored for p in each], vocabulary, restorer.find)
    outputs, ends, unwritten = [], list[int](), []
    for choice, positions, text in zip(choices, restored, texts, strict=True):
        read = list(map(table.read, positions))
        ids, rows = [i for i, _ in read], [row for _, row in read]
        pieces = [p.chosen.piece for p in positions]
        if vocabulary:
            pieces = [
                vocabulary.piece(i) if p is None else p for i, p in zip(ids, pieces, strict=True)
            ]
        reason = choice.reason
        if reason in ("stop", "eos") and ids and _ends_in_eos(pieces, text, settings):
            reason, ends = "eos", [*ends, ids[-1]]
        marks = (at for at, piece in enumerate(pieces) if _MARKER.fullmatch(piece or b""))
        unwritten += [ids[at] for at in marks if (pieces[at] or b"") not in text.encode()]
        spelled = b"".join(p or b"" for p in pieces[: len(pieces) - (reason == "eos")])
        outputs.append(
            Output(ids, rows, reason, text if _spells_text(spelled, text, reason) else None)
        )
    if gaps := sum(not row.entries for output in outputs for row in output.rows):
        notes.append(f"The reply has no probabilities for {plural(gaps, 'token')} of its text.")
    own = table.vocabulary([*ends, *unwritten])
    spellings = (own.decode(r.token_ids) if r.text is None else r.text for r in outputs)
    if any(spelled.strip() != text.strip() for spelled, text in zip(spellings, texts, strict=True)):
        notes.append("The text is that of the reply's tokens, which differs from its content.")
    return Outputs(outputs, own, table.real_ids, ends, list(dict.fromkeys(notes)))


def from_split(
    texts: Sequence[str], reasons: Sequence[str], vocabulary: Vocabulary | None
) -> Outputs:
    """With no probabilities at all: the tokenizer's split, or else words."""
    if vocabulary:
        ids = [vocabulary.encode_inside(text) if text else [] for text in texts]
    else:
        table = TokenTable([], None, lambda piece: None)
        entries = ([Entry(None, w.encode(), math.nan) for w in _WORD.findall(t)] for t in texts)
        ids = [[table.read(Position(entry, (), 0.0))[0] for entry in each] for each in entries]
    own = vocabulary or table.vocabulary(())
    outputs = [
        Output(each, [PartialRow(own.size)] * len(each), reason, text)
        for each, reason, text in zip(ids, reasons, texts, strict=True)
    ]
    how = "as the model's tokenizer would" if vocabulary else "into words"
    note = f"The reply has no log-probabilities, so its text is only split {how}."
    return Outputs(outputs, own, vocabulary is not None, [], [note])


def _after_echo(
    reply: Reply, request: Mapping[str, Any], choice: Choice
) -> tuple[list[Position], str]:
    """The output without an echoed prompt, which shows by a first token with no probability."""
    positions, text = choice.positions(), choice.text
    first = positions[0] if positions else None
    counted = len(positions) == (reply.prompt_length or 0) + (reply.output_length or 0)
    shows_echo = first and not first.top and math.isnan(first.chosen.logprob) and counted
    if not (shows_echo or (request.get("echo") and "messages" not in request)):
        return positions, text
    pieces = [position.chosen.piece or b"" for position in positions]
    size = len(text.encode()) - len(without_echo(reply, request, text).encode())
    count = reply.prompt_length or sum(end < size for end in accumulate(map(len, pieces))) + 1
    output = b"".join(pieces[count:]).decode(errors="replace")
    if not size:
        front = b"".join(pieces[:count]).decode(errors="replace")
        size = len((text.removesuffix(output) if text.endswith(output) else front).encode())
    if not request.get("prompt"):
        reply.prompt_text = text.encode()[:size].decode(errors="replace")
    return positions[count:], text.encode()[size:].decode(errors="replace")


def _ends_in_eos(pieces: Sequence[bytes | None], text: str, settings: Settings) -> bool:
    """Whether the last token is an EOS: it is neither in the text nor part of a stop string."""
    *before, last = pieces
    if not last:
        return last is not None
    is_unwritten = b"".join(filter(None, before)) == text.encode()
    stops = (stop.encode() for stop in settings.stop_strings)
    return is_unwritten and not any(stop in last or stop.startswith(last) for stop in stops)


def _spells_text(spelled: bytes, text: str, reason: str) -> bool:
    """Servers list none, some or all of a stop string's tokens, so either may be the longer."""
    data = text.encode()
    is_stopped = reason == "stop" and (spelled.startswith(data) or data.startswith(spelled))
    return spelled == data or is_stopped
