"""Give a reply's tokens their ids: the model's, the server's own, or else made-up numbers."""

from collections import Counter
from collections.abc import Callable, Sequence

from decodekit.backends.server.entries import Entry, Position
from decodekit.checks import limits
from decodekit.recorders.responses.fragments import REPLACEMENT
from decodekit.results.partial_row import PartialRow
from decodekit.tokens.vocabulary import ListedVocabulary, Vocabulary, visible

# Without a model the vocabulary's size is unknown. What holds for one as large as any in use
# holds for smaller ones.
ASSUMED_SIZE = 2**18
_LARGEST_ID = 2**20


class TokenTable:
    def __init__(
        self,
        positions: Sequence[Position],
        vocabulary: Vocabulary | None,
        find: Callable[[bytes | None], int | None],  # the model's id for a piece
    ) -> None:
        entries = [
            e for p in positions if p.top or p.chosen.logprob <= 0 for e in (p.chosen, *p.top)
        ]
        ids = [entry.token_id for entry in entries if entry.token_id is not None]
        self.real_ids = vocabulary is not None or 0 < len(ids) == len(entries)
        self._model, self._find, self._pieces = vocabulary, find, dict[int, bytes]()
        if vocabulary:
            self.size = vocabulary.size
            return
        if any(position.chosen.piece is None for position in positions):
            raise ValueError("it names its tokens only by id. Pass model=, to spell them")
        limits.check("A token's id", max(ids, default=0), _LARGEST_ID)
        self.size = max(ASSUMED_SIZE, 2 * max(ids, default=0))
        self._numbers: dict[tuple[bytes | None, int], int] = {}

    def vocabulary(self, unwritten: Sequence[int]) -> Vocabulary:
        """`unwritten` are tokens that added nothing to the text."""
        if self._model:
            return self._model
        special = {*unwritten, *(i for i, piece in self._pieces.items() if not piece)}
        return ListedVocabulary(self.size, self._pieces, special)

    def read(self, position: Position) -> tuple[int, PartialRow]:
        """The token, and its row, which has no entries if the reply has none for it."""
        ids: dict[Entry, int | None] = {}
        seen = Counter[bytes | None]()
        for entry in dict.fromkeys((position.chosen, *position.top)):
            if self._model:
                ids[entry] = self._required_model_id(entry) if not ids else self._model_id(entry)
            elif self.real_ids and entry.token_id is not None:
                ids[entry] = entry.token_id
                self._pieces |= {} if entry.piece is None else {entry.token_id: entry.piece}
            else:
                # Two tokens can read the same, such as parts of characters.
                ids[entry] = self._made_up_id(entry.piece, seen[entry.piece])
                seen[entry.piece] += 1
        return ids[position.chosen] or 0, position.row(self.size, ids.get)

    def _made_up_id(self, piece: bytes | None, occurrence: int) -> int:
        """A made-up id. They count down from the top, to stay clear of the server's own."""
        limits.check("The number of different tokens", len(self._numbers), self.size // 2)
        token_id = self._numbers.setdefault((piece, occurrence), self.size - 1 - len(self._numbers))
        self._pieces[token_id] = piece or b""
        return token_id

    def _model_id(self, entry: Entry) -> int | None:
        assert self._model
        if entry.token_id is None:
            return self._find(entry.piece)
        if entry.token_id >= self.size:
            return None
        own = self._model.piece(entry.token_id)
        is_fragment = REPLACEMENT in own.decode(errors="replace").encode()  # its text is lost
        return entry.token_id if is_fragment or entry.piece in (None, b"", own) else None

    def _required_model_id(self, entry: Entry) -> int:
        if (token_id := self._model_id(entry)) is None:
            number = "" if entry.token_id is None else f" with the id {entry.token_id}"
            raise ValueError(
                f"the model has no token “{visible(entry.piece or b'')}”{number}, so the reply "
                "comes from another tokenizer. Pass the same model, or none"
            )
        return token_id
