"""A prompt, and the tree of token sequences that grows from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

PromptLike = str | Sequence[Mapping[str, Any]] | Sequence[int]


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]  # what the decoder starts from
    source: tuple[int, ...] = ()  # the encoder's input, in an encoder-decoder model
    given: PromptLike = field(default=(), compare=False)  # the text, messages or ids as passed
    dropped: int = 0  # leading tokens cut by max_input_length
    # A recorded batch's padding, by position in the padded row. `masked` also has the token, which
    # `ids` and `source` leave out; `unmasked` padding is among them, as the model read it.
    masked: tuple[tuple[int, int], ...] = field(default=(), compare=False)
    unmasked: tuple[int, ...] = field(default=(), compare=False)
    # A recorded call passed token_type_ids, all 0. GPT-2 adds an embedding for even those.
    zero_token_types: bool = False

    @property
    def input_ids(self) -> tuple[int, ...]:
        """The user's prompt as tokens, whether the encoder or the decoder reads it."""
        return self.source or self.ids

    @property
    def other_inputs(self) -> tuple[Any, ...]:
        """What decides the logits, besides the decoder's tokens."""
        return self.source, self.zero_token_types

    @property
    def is_chat(self) -> bool:
        return any(isinstance(item, Mapping) for item in self.given[:1])

    def padded(self) -> list[int]:
        """The prompt's tokens with the masked ones back in their places."""
        tokens = list(self.input_ids)
        for position, token_id in self.masked:
            tokens.insert(position, token_id)
        return tokens


@dataclass(frozen=True, eq=False, slots=True)
class Prefix:
    """A prompt plus the tokens generated so far.

    Prefixes link to their parents and chain their keys, so that extending, hashing and
    comparing one costs the same at any length.
    """

    prompt: Prompt = field(repr=False)
    key: bytes
    parent: Prefix | None = field(default=None, repr=False)
    position: int = 0  # the number of generated tokens
    token_id: int = -1
    row: int = 0  # the parent's row in the step that chose this token
    raw_logprob: float = 0.0  # of this token, under the model alone
    total: float = 0.0  # the running sum of log-probabilities after the stages

    @classmethod
    def root(cls, prompt: Prompt) -> Prefix:
        return cls(prompt, digest(repr((prompt.other_inputs, prompt.ids)).encode()))

    def extend(
        self, token_id: int, row: int = 0, raw_logprob: float = 0.0, total: float = 0.0
    ) -> Prefix:
        key = digest(self.key + token_id.to_bytes(4))
        return Prefix(self.prompt, key, self, self.position + 1, token_id, row, raw_logprob, total)

    def extend_by(self, token_ids: Iterable[int]) -> Prefix:
        prefix = self
        for token_id in token_ids:
            prefix = prefix.extend(token_id)
        return prefix

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + self.position

    def path(self) -> list[Prefix]:
        """One prefix per generated token, oldest first."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def before(self) -> list[Prefix]:
        """The prefix that each generated token followed, oldest first."""
        return [Prefix.root(self.prompt), *self.path()][:-1]

    def output(self) -> tuple[int, ...]:
        return tuple(node.token_id for node in self.path())

    def ids(self) -> tuple[int, ...]:
        return self.prompt.ids + self.output()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prefix) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        # Flat, because pickle and deepcopy would recurse once per parent.
        links = [(n.token_id, n.row, n.raw_logprob, n.total) for n in self.path()]
        return _relink, (self.prompt, links)


def _relink(prompt: Prompt, links: list[tuple[int, int, float, float]]) -> Prefix:
    prefix = Prefix.root(prompt)
    for link in links:
        prefix = prefix.extend(*link)
    return prefix


def digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()
