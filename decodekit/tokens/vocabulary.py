"""Token ids as bytes, text and legible labels."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from decodekit.checks import values
from decodekit.checks.values import check_ids
from decodekit.tokens.conventions import Conventions

_VISIBLE = str.maketrans({" ": "·", "\n": "↵", "\t": "→"})


class Vocabulary:
    """A table of pieces. Without one, token 7 reads " 7"."""

    has_chat_template = False
    unknown_id: int | None = None  # what text that has no token becomes

    def __init__(
        self, size: int, pieces: Sequence[bytes] | None = None, special_ids: Iterable[int] = ()
    ) -> None:
        self.size = size
        self.special_ids = frozenset(special_ids)
        self._table = pieces
        self._containing: dict[str, tuple[int, ...]] = {}

    def piece(self, token_id: int) -> bytes:
        """What the token adds to a text. It may be part of a character."""
        check_ids("the text", [token_id], self.size)
        return f" {token_id}".encode() if self._table is None else self._table[token_id]

    @cached_property
    def pieces(self) -> Sequence[bytes]:
        return [self.piece(token_id) for token_id in range(self.size)]

    def numbered_pieces(self) -> Iterable[tuple[int, bytes]]:
        return enumerate(self.pieces)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids, without special tokens."""
        plain = (self.piece(i) for i in ids if i not in self.special_ids)
        return b"".join(plain).decode(errors="replace")

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """Split text into the longest pieces. A tokenizer also adds its special tokens."""
        data, start, ids = values.text("the text", text).encode(), 0, []
        by_piece = {piece: token_id for token_id, piece in self.numbered_pieces()}
        longest = max(map(len, by_piece), default=0)
        while start < len(data):
            heads = (data[start : start + size] for size in range(longest, 0, -1))
            piece = next((head for head in heads if head in by_piece), None)
            if piece is None:
                rest = data[start : start + 20].decode(errors="replace")
                raise ValueError(f"There is no tokenizer, and no token starts {rest!r}. Pass ids.")
            ids.append(by_piece[piece])
            start += len(piece)
        return ids

    def encode_inside(self, text: str) -> list[int]:
        """The tokens of text that follows other text."""
        alone = self.encode(text, special_tokens=False)
        if self.spell(alone) != text.encode():
            # On its own, SentencePiece would treat the text as the start of a document.
            anchor = self.encode("\n", special_tokens=False)
            joint = self.encode("\n" + text, special_tokens=False)
            if anchor and joint[: len(anchor)] == anchor:
                return joint[len(anchor) :]
        return alone

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any] | None = None
    ) -> list[int]:
        raise ValueError("This model has no chat template. Pass the prompt as text or ids.")

    def conventions(self, generation_config: Mapping[str, Any]) -> Conventions:
        """What a model with this vocabulary and config expects of a prompt."""
        eos, bos, pad = (
            [
                i
                for i in values.several(name, generation_config.get(name))
                if type(i) is int and i >= 0
            ]
            for name in ("eos_token_id", "bos_token_id", "pad_token_id")
        )
        return Conventions(tuple(eos), next(iter(bos), None), next(iter(pad), None))

    def spell(self, ids: Iterable[int]) -> bytes:
        """The pieces of the ids, special tokens included."""
        return b"".join(map(self.piece, ids))

    def overlapping(self, word: bytes) -> list[int]:
        """The tokens that hold the word, or a part of it with or without a space before it."""
        spaced = b" " + word
        return [
            i for i, piece in self.numbered_pieces() if piece and (piece in spaced or word in piece)
        ]

    def label(self, token_id: int) -> str:
        return visible(self.piece(token_id)) or f"<{token_id}>"

    def containing(self, text: str) -> tuple[int, ...]:
        if text not in self._containing:
            needle = text.encode()
            found = (i for i, piece in self.numbered_pieces() if needle in piece)
            self._containing[text] = tuple(found)
        return self._containing[text]

    def find(self, text: str) -> list[int]:
        """The tokens that spell `text`, with or without a leading space."""
        wanted = {values.text("the text", text).encode(), b" " + text.encode()}
        return [i for i, piece in self.numbered_pieces() if piece in wanted]


class ListedVocabulary(Vocabulary):
    """Knows only some tokens, as a reply or a compact file does. It costs only those."""

    def __init__(self, size: int, pieces: Mapping[int, bytes], special_ids: Iterable[int]) -> None:
        super().__init__(size, special_ids=special_ids)
        self._listed = dict(sorted(pieces.items()))

    def piece(self, token_id: int) -> bytes:
        check_ids("the text", [token_id], self.size)
        return self._listed.get(token_id, b"")

    def numbered_pieces(self) -> Iterable[tuple[int, bytes]]:
        return self._listed.items()


def visible(piece: bytes) -> str:
    """Text in which whitespace, control characters and stray bytes can be seen."""
    text = piece.decode(errors="backslashreplace").translate(_VISIBLE)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
