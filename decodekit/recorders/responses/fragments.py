"""Restore each logged token's bytes, which servers lose where a character spans tokens.

| Server       | A part of a character is written as                                         |
|--------------|-----------------------------------------------------------------------------|
| llama-server | nothing; the entry that completes it has the whole character, and its own id |
| vLLM         | ""; the entry that completes it has the whole character                     |
| Ollama       | U+FFFD for each byte                                                        |
| SGLang       | Latin-1, on its completions route                                           |
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

from decodekit.backends.server.entries import Entry, Position, ids_by_piece
from decodekit.tokens.vocabulary import Vocabulary

REPLACEMENT = "\ufffd".encode()  # what a server writes for bytes that are no whole character
_LATIN_1 = re.compile("[\x00-\x7f]*[\x80-\xff][\x00-\xff]*")
_MAX_SPLIT_BYTES = 24  # every split is tried up to this length


class ByteRestorer:
    def __init__(self, form: str, vocabulary: Vocabulary | None) -> None:
        self._form, self._vocabulary = form, vocabulary
        self._ids: dict[bytes | None, int | None] = {}

    def restore(self, positions: list[Position], text: str, ids: Sequence[int]) -> list[Position]:
        """A token that had no entry gets one with no probabilities. `ids` is the server's list."""
        if self._form == "llama.cpp":
            return list(self._llama_positions(positions, ids))
        positions = [
            _without_ambiguous(p, self._form) for p in self._with_bytes_from_text(text, positions)
        ]
        # After an empty token, each alternative's text includes its bytes, so it is unusable.
        pairs = pairwise(positions)
        positions[1:] = [_only_chosen(p) if _is_empty(last.chosen) else p for last, p in pairs]
        if self._vocabulary and len(ids) >= len(positions):
            return [_with_chosen(p, i, None) for p, i in zip(positions, ids, strict=False)]
        return list(self._split_characters(positions))

    def find(self, piece: bytes | None) -> int | None:
        """The model's one token for these bytes."""
        assert self._vocabulary
        self._ids = self._ids or ids_by_piece(self._vocabulary)
        return self._ids.get(piece) if piece else None

    def _with_bytes_from_text(self, text: str, positions: list[Position]) -> Iterator[Position]:
        """Take the bytes that Ollama and SGLang lose from the reply's text."""
        data, at = text.encode(), 0
        for position in positions:
            piece = position.chosen.piece or b""
            if not data.startswith(piece, at):
                shown = piece.decode(errors="replace")
                if self._form.startswith("sglang") and _LATIN_1.fullmatch(shown):
                    piece = shown.encode("latin-1")
                pattern = b"[\x80-\xff]".join(map(re.escape, piece.split(REPLACEMENT)))
                if found := re.compile(pattern).search(data, at, at + len(piece) + 16):
                    at, piece = found.span()[0], found[0]
                    position = _with_chosen(position, position.chosen.token_id, piece)
            at += len(piece) * data.startswith(piece, at)
            yield position

    def _split_characters(self, positions: list[Position]) -> Iterator[Position]:
        """Divide a character among the token that has all of it, and the empty ones before."""
        run: list[Position] = []
        for position in positions:
            run.append(position)
            if _is_empty(position.chosen):
                continue
            pieces = self._split(position.chosen.piece or b"", len(run)) if run[1:] else None
            yield from (_with_chosen(p, None, x) for p, x in zip(run, pieces or (), strict=False))
            yield from () if pieces else run
            run = []
        yield from run

    def _split(self, data: bytes, count: int) -> list[bytes] | None:
        """Split the bytes into `count` tokens, inside characters. The tokenizer's split wins."""
        if not self._vocabulary:
            return None
        own = self._vocabulary.encode_inside(data.decode(errors="replace"))
        if len(own) == count and self._vocabulary.spell(own) == data:
            return list(map(self._vocabulary.piece, own))
        inside = [
            at for at in range(1, min(len(data), _MAX_SPLIT_BYTES)) if data[at] & 0xC0 == 0x80
        ]
        for cuts in combinations(inside, count - 1):
            pieces = [data[a:b] for a, b in pairwise((0, *cuts, len(data)))]
            if all(self.find(piece) is not None for piece in pieces):
                return pieces
        return None

    def _llama_positions(self, positions: list[Position], ids: Sequence[int]) -> Iterator[Position]:
        """llama-server reports the text sent at each step, and may hold some back for a stop."""
        held, count = b"", 0
        for position in positions:
            chosen, released = position.chosen, position.chosen.piece or b""
            own = next((e.piece for e in position.top if e.token_id == chosen.token_id), None)
            if own is None and self._vocabulary and (chosen.token_id or 0) < self._vocabulary.size:
                own = self._vocabulary.piece(chosen.token_id or 0)
            own = released.removeprefix(held) if own is None else own
            unreported = released.removeprefix(held).removesuffix(own)
            if not released.endswith(own) or unreported.isascii():
                unreported = b""
            held = (held + unreported + own)[len(released) :]
            for entry in self._unreported_tokens(unreported, ids[count:], chosen.token_id):
                count += 1
                yield Position(entry, (), 0.0)
            count += 1
            yield _with_chosen(position, chosen.token_id, own)

    def _unreported_tokens(
        self, data: bytes, listed: Sequence[int], following: int | None
    ) -> Iterator[Entry]:
        """The tokens that spell these bytes: as the reply lists them, or else the fewest."""
        if data and not self._vocabulary:
            yield Entry(None, data, math.nan)
        elif data and following in listed[1:4]:
            yield from (Entry(i, None, math.nan) for i in listed[: listed.index(following, 1)])
        else:
            while data:
                size = next((n for n in range(len(data), 0, -1) if self.find(data[:n])), len(data))
                yield Entry(None, data[:size], math.nan)
                data = data[size:]


def is_ambiguous(entry: Entry) -> bool:
    """Whether it has neither an id nor bytes that identify its token."""
    return entry.token_id is None and (not entry.piece or REPLACEMENT in entry.piece)


def _is_empty(entry: Entry) -> bool:
    return entry.piece == b"" and entry.token_id is None


def _with_chosen(position: Position, token_id: int | None, piece: bytes | None) -> Position:
    """The position with another id and bytes for its chosen token."""
    old = position.chosen
    new = Entry(token_id, piece, old.logprob)
    # Its entry among the top ones has the same log-probability, but may be written otherwise.
    twins = [e for e in position.top if e.logprob == old.logprob and e.token_id == old.token_id]
    twin = old if old in twins else next(iter(twins), None)
    return Position(new, [new if e == twin else e for e in position.top], position.ceiling)


def _without_ambiguous(position: Position, form: str) -> Position:
    """Alternatives that could be any of several tokens join the unlisted ones."""

    def is_clear(entry: Entry) -> bool:
        text = (entry.piece or b"").decode(errors="replace")
        is_latin_1 = form.startswith("sglang") and _LATIN_1.fullmatch(text)
        return entry.token_id is not None or not (is_ambiguous(entry) or is_latin_1)

    return _with_top(position, [e for e in position.top if e == position.chosen or is_clear(e)])


def _only_chosen(position: Position) -> Position:
    return _with_top(position, [entry for entry in position.top if entry == position.chosen])


def _with_top(position: Position, top: list[Entry]) -> Position:
    """The dropped alternatives raise the bound on the unlisted tokens."""
    dropped = (e.logprob for e in position.top if e not in top and not math.isnan(e.logprob))
    return Position(position.chosen, top, max([position.ceiling, *dropped]))
