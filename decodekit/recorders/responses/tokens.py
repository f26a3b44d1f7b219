"""Give a reply's tokens their ids: the model's, the server's own, or else made-up numbers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from decodekit.backends.server.entries import Entry, Position, ids_by_piece
from decodekit.checks import limits
from decodekit.recorders.responses.formats import Choice
from decodekit.results.partial_row import PartialRow
from decodekit.tokens.vocabulary import ListedVocabulary, Vocabulary, visible

# Without a model the vocabulary's size is unknown. What holds for one as large as any in use
# holds for smaller ones.
ASSUMED_SIZE = 2**18
_LARGEST_ID = 2**20


class Logged(NamedTuple):
    token_id: int
    row: PartialRow  # with no entries if the reply has none for this token


class TokenTable:
    def __init__(self, choices: Sequence[Choice], vocabulary: Vocabulary | None) -> None:
        entries = [e for c in choices for p in c.positions for e in (p.chosen, *p.top)]
        ids = [entry.token_id for entry in entries if entry.token_id is not None]
        self.real_ids = vocabulary is not None or len(ids) == len(entries)
        self._model, self._pieces = vocabulary, dict[int, bytes]()
        if vocabulary:
            self.size, self._ids = vocabulary.size, dict[bytes | None, int | None]()
            return
        if any(entry.piece is None for entry in entries):
            raise ValueError("The reply names its tokens only by id. Pass model=, to spell them.")
        limits.check("A token's id", max(ids, default=0), _LARGEST_ID)
        self.size, self._ids = max(ASSUMED_SIZE, 2 * max(ids, default=0)), {}
        self._numbers: dict[tuple[bytes | None, int], int] = {}

    def vocabulary(self, ends: Sequence[int]) -> Vocabulary:
        if self._model:
            return self._model
        special = {*ends, *(i for i, piece in self._pieces.items() if not piece)}
        return ListedVocabulary(self.size, self._pieces, special)

    def logged(self, choice: Choice) -> Iterator[Logged]:
        listed, count = choice.token_ids, 0
        for position in choice.positions:
            skipped, position = self._split(position)
            for token_id in self._hidden(skipped, listed[count:], position.chosen.token_id):
                count += 1
                yield Logged(token_id, PartialRow(self.size))
            if self._model and position.chosen.token_id is None and count < len(listed):
                chosen = position.chosen._replace(token_id=listed[count], piece=None)
                top = [chosen if entry == position.chosen else entry for entry in position.top]
                position = Position(chosen, top, position.ceiling)
            count += 1
            yield self._read(position)

    def _split(self, position: Position) -> tuple[bytes, Position]:
        """llama-server folds the tokens that leave a character incomplete into the next one."""
        chosen = position.chosen
        if chosen.token_id is None or not chosen.piece or chosen.piece.isascii():
            return b"", position
        own = next((e.piece for e in position.top if e.token_id == chosen.token_id), None)
        if self._model and chosen.token_id < self.size:
            own = self._model.piece(chosen.token_id)
        if not own or not chosen.piece.endswith(own):
            return b"", position
        return chosen.piece[: -len(own)], position._replace(chosen=chosen._replace(piece=own))

    def _hidden(self, data: bytes, listed: Sequence[int], following: int | None) -> Iterator[int]:
        """The tokens that spell these bytes: as the reply lists them, or else the fewest."""
        if not data:
            return
        if not self._model:
            yield self._number(data, 0)
        elif following in listed[1:4]:
            yield from listed[: listed.index(following, 1)]
        else:
            while data:
                size = next((n for n in range(len(data), 0, -1) if self._find(data[:n])), len(data))
                yield self._required(Entry(None, data[:size], 0.0))
                data = data[size:]

    def _read(self, position: Position) -> Logged:
        ids: dict[Entry, int | None] = {}
        seen = Counter[bytes | None]()
        for entry in dict.fromkeys((position.chosen, *position.top)):
            if self._model:
                ids[entry] = self._required(entry) if not ids else self._known(entry)
            elif self.real_ids and entry.token_id is not None:
                ids[entry], self._pieces[entry.token_id] = entry.token_id, entry.piece or b""
            else:
                # Two tokens can read the same, such as parts of characters.
                ids[entry] = self._number(entry.piece, seen[entry.piece])
                seen[entry.piece] += 1
        try:
            return Logged(ids[position.chosen] or 0, position.row(self.size, ids.get))
        except ValueError as error:
            raise ValueError(f"Could not read the reply: {error}.") from None

    def _number(self, piece: bytes | None, twin: int) -> int:
        """From the top down, where a server has no ids of its own."""
        limits.check("The number of different tokens", len(self._numbers), self.size // 2)
        token_id = self._numbers.setdefault((piece, twin), self.size - 1 - len(self._numbers))
        self._pieces[token_id] = piece or b""
        return token_id

    def _find(self, piece: bytes | None) -> int | None:
        assert self._model
        self._ids = self._ids or ids_by_piece(self._model)
        return self._ids.get(piece) if piece else None

    def _known(self, entry: Entry) -> int | None:
        assert self._model
        if entry.token_id is None:
            return self._find(entry.piece)
        inside = entry.token_id < self.size
        fits = inside and entry.piece in (None, b"", self._model.piece(entry.token_id))
        return entry.token_id if fits else None

    def _required(self, entry: Entry) -> int:
        if (token_id := self._known(entry)) is None:
            number = "" if entry.token_id is None else f" with the id {entry.token_id}"
            raise ValueError(
                f"The model has no token “{visible(entry.piece or b'')}”{number}, so the reply "
                "comes from another tokenizer. Pass the same model, or none."
            )
        return token_id
