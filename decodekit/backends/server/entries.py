"""The log-probabilities in a reply, in the forms that servers write them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from decodekit.results.partial_row import PartialRow
from decodekit.stages.base import REMOVED
from decodekit.tokens.vocabulary import Vocabulary

_NOT_GIVEN = -9999.0  # OpenAI's log-probability for a token outside its top 20, and vLLM's floor
_MOST_MASS = 1.02  # rounded log-probabilities can add up to a little over 1
_ID_TOKEN = re.compile(r"token_id:(\d{1,9})")


class Entry(NamedTuple):
    token_id: int | None
    piece: bytes | None
    logprob: float  # NaN where it is not given


class Position(NamedTuple):
    chosen: Entry
    top: Sequence[Entry]
    ceiling: float  # no token outside `top` is likelier, but for the chosen one

    def row(self, size: int, id_of: Callable[[Entry], int | None]) -> PartialRow:
        """An entry with no id of its own is counted in the unlisted tokens' mass."""
        logprobs: dict[int, float] = {}
        ceiling = self.ceiling
        for entry in self.top if self.chosen in self.top else (*self.top, self.chosen):
            if math.isnan(entry.logprob):
                continue
            token_id = id_of(entry)
            if token_id is not None and token_id not in logprobs:
                logprobs[token_id] = entry.logprob
            elif entry in self.top:
                ceiling = max(ceiling, entry.logprob)
        if not logprobs:
            return PartialRow(size)
        if not 0 < sum(map(math.exp, logprobs.values())) <= _MOST_MASS:
            raise ValueError("the probabilities at one position do not add up to 1 or less")
        return PartialRow.of_logprobs(size, logprobs, ceiling)


def ids_by_piece(vocabulary: Vocabulary) -> dict[bytes | None, int | None]:
    """None for a piece that several tokens spell."""
    ids: dict[bytes | None, int | None] = {}
    for token_id, piece in enumerate(vocabulary.pieces):
        # SentencePiece lists its fallback for a byte before the usual token that spells it.
        ids[piece] = None if piece in ids and len(piece) != 1 else token_id
    return ids


def positions(logprobs: Any) -> list[Position]:
    """From a list of entries, a chat's {"content": entries}, or completions' parallel lists."""
    if isinstance(logprobs, Mapping) and logprobs.get("tokens") and not logprobs.get("content"):
        tokens = logprobs["tokens"]
        tops = logprobs.get("top_logprobs") or [None] * len(tokens)
        if not len(tokens) == len(logprobs["token_logprobs"]) == len(tops):
            raise ValueError("tokens, token_logprobs and top_logprobs differ in length")
        return list(map(_from_lists, tokens, logprobs["token_logprobs"], tops))
    if isinstance(logprobs, Mapping):
        # DeepSeek lists its reasoning apart.
        said = logprobs.get("content") or logprobs.get("refusal") or []
        logprobs = [*(logprobs.get("reasoning_content") or ()), *said]
    return list(map(_from_entry, logprobs or ()))


def _from_entry(item: Mapping[str, Any]) -> Position:
    if "top_probs" in item or "probs" in item:
        raise ValueError(
            "it has probabilities from after the samplers. Set post_sampling_probs to false"
        )
    top = [_entry(other) for other in item.get("top_logprobs") or ()]
    # vLLM lists the chosen token first, wherever it ranks. Listed alone, it may rank anywhere.
    chosen = _entry(item)
    return _position(chosen, top, ranked=top[1:] if top[:1] == [chosen] else top)


def _from_lists(token: str, logprob: Any, others: Mapping[str, Any] | None) -> Position:
    chosen = _entry({"token": token, "logprob": logprob})
    top = [_entry({"token": text, "logprob": value}) for text, value in (others or {}).items()]
    if any(not text or "\ufffd" in text for text in others or ()):
        # Parts of characters read alike, so they share one key, which has the last one's value.
        return Position(chosen, [entry for entry in top if entry.piece != chosen.piece], 0.0)
    return _position(chosen, top, ranked=[entry for entry in top if entry != chosen])


def _position(chosen: Entry, top: list[Entry], ranked: list[Entry]) -> Position:
    known = (entry.logprob for entry in ranked if not math.isnan(entry.logprob))
    return Position(chosen, top, min(known, default=0.0))


def _entry(item: Mapping[str, Any]) -> Entry:
    token, data, token_id = item.get("token"), item.get("bytes"), item.get("id")
    if not (isinstance(token, str) and isinstance(data, list | None)):
        raise ValueError(f"an entry has no token: {item!r:.60}")
    piece: bytes | None
    if named := _ID_TOKEN.fullmatch(token):
        token_id = int(named[1])
        piece = None if data in (None, [*token.encode()]) else bytes(data or ())
    elif data is not None:
        piece = bytes(data)
    elif token.startswith("bytes:"):  # OpenAI's completions, for part of a character
        piece = token[6:].encode().decode("unicode_escape").encode("latin-1")
    else:
        piece = token.encode()
    if not (token_id is None or (type(token_id) is int and token_id >= 0)):
        raise ValueError(f"a token's id is {token_id!r:.40}")
    return Entry(token_id, piece, _logprob(item["logprob"]))


def _logprob(value: Any) -> float:
    if value is None or value == _NOT_GIVEN:
        return math.nan
    if type(value) not in (int, float) or not value <= 1e-3:
        raise ValueError(f"{value!r:.40} is not a log-probability")
    return min(float(value), 0.0) if value > _NOT_GIVEN else REMOVED
