"""Find the tokens that a model meant by a text.

A model does not always write a text in the tokens that its tokenizer would split it into, and the
other split then looks wildly unlikely. So all spellings form a lattice, in which we look for the
likeliest path. A forward pass along one path gives the cost of every token that could start at
one of its boundaries. Other tokens get an optimistic cost, so another path is tried only if it
could win.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from heapq import heappop, heappush
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from decodekit.checks import limits, values
from decodekit.models.base import Model
from decodekit.results.row import Row
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import Vocabulary

# A cost is a negative log-probability, in nats.
# For a token at a boundary that no pass has scored. It rises after each pass, to end the search.
_UNSEEN_COSTS = (4.0, 7.0, 9.0, 12.0, 16.0, 24.0, math.inf)
_LOST_SPACE_COST = 2.0  # for assuming that a leading space was lost
_MAX_HIDDEN_COST = 1.5  # a likelier special token is tried even where the text does not show it
_UNLISTED_COST = 3.0  # added to the cost of the last of a server's top tokens
_START = -1  # in place of the token before the first

_indexes: WeakKeyDictionary[Vocabulary, dict[bytes, list[int]]] = WeakKeyDictionary()


class _Edge(NamedTuple):
    start: int  # byte offsets in the text
    end: int
    token_id: int


_Path = tuple[_Edge, ...]


def find_tokens(
    model: Model,
    before: Prefix,
    text: str,
    *,
    then: Sequence[int] = (),
    may_lack_space: bool = False,
    may_hide: Iterable[int] = (),
) -> list[int]:
    """The likeliest tokens after `before` that spell the text, and are followed by `then`.

    `may_lack_space` and `may_hide` allow a leading space and special tokens that the text lacks.
    """
    if not values.text("the text", text):
        raise ValueError("The text is empty.")
    limits.check("The number of characters in the text", len(text), limits.TEXT_CHARACTERS)
    vocabulary, room = model.vocabulary, (model.context_length or math.inf) - before.length + 1
    spaced = may_lack_space and not text[:1].isspace()
    guess = _split(vocabulary, before, " " * (spaced and _wants_space(model, before, text)) + text)
    lattice = _Lattice(vocabulary, text, spaced, frozenset(may_hide))
    path = lattice.path_of(guess) or lattice.best(_UNSEEN_COSTS[0])
    if len(path or guess) + len(then) > room:
        raise ValueError(
            f"The text has {len(path or guess):,} tokens, but the model's context has room for "
            f"{max(room - len(then), 0):,} after the prompt."
        )
    if not path:
        # The tokenizer changes this text, as T5's does to a line break. Otherwise this raises.
        return guess or vocabulary.encode(text, special_tokens=False)
    costs: dict[_Path, float] = {}
    while path and path not in costs and len(path) + len(then) <= room:
        ids = [*(edge.token_id for edge in path), *then]
        rows = islice(model.cache.rows_along(before.extend_by(ids)), before.position, None)
        costs[path] = lattice.learn(path, rows) + sum(map(_cost, rows, then))
        path = (
            lattice.best(_UNSEEN_COSTS[len(costs) - 1])
            if len(costs) <= len(_UNSEEN_COSTS)
            else None
        )
    best = min(filter(lattice.spells_text, costs), key=costs.__getitem__, default=None)
    return [edge.token_id for edge in best] if best else guess


class _Lattice:
    def __init__(
        self, vocabulary: Vocabulary, text: str, spaced: bool, may_hide: frozenset[int]
    ) -> None:
        self._vocabulary, self._may_hide = vocabulary, may_hide
        self._data = data = b" " * spaced + text.encode()
        self._starts = {0: _LOST_SPACE_COST, 1: 0.0} if spaced else {0: 0.0}  # offset -> its cost
        index = _index(vocabulary)
        sizes = sorted(set(map(len, index)))

        @cache
        def edges_at(at: int) -> list[_Edge]:
            ends = (at + size for size in sizes if at + size <= len(data))
            return [_Edge(at, end, i) for end in ends for i in index.get(data[at:end], ())]

        self._edges = edges_at
        # Each token's cost, by offset and the token before; and by offset, after any token.
        self._by_state: dict[tuple[int, int], dict[int, float]] = {}
        self._by_offset: dict[int, dict[int, float]] = {}
        self._lowest: dict[int, float] = {}  # anywhere. A line break is often all but free.

    def path_of(self, ids: Sequence[int]) -> _Path | None:
        """None if they spell something else."""
        spelled, path = self._vocabulary.spell(ids), []
        at = len(self._data) - len(spelled)
        if at not in self._starts or not self._data.endswith(spelled):
            return None
        for token_id in ids:
            path.append(_Edge(at, at := at + len(self._vocabulary.piece(token_id)), token_id))
        return tuple(path)

    def spells_text(self, path: _Path) -> bool:
        """Two parts of characters can each stand for a �, and yet make a character together."""
        shown = self._vocabulary.spell(edge.token_id for edge in path if edge.end > edge.start)
        return shown.decode(errors="replace").encode() == self._data[path[0].start :]

    def learn(self, path: _Path, rows: Iterator[Row]) -> float:
        """Store the costs at each of a path's boundaries, and return the path's total."""
        total, last = self._starts[path[0].start], _START
        for edge, row in zip(path, rows, strict=False):
            for at in self._starts if last == _START else [edge.start]:
                edges, hidden = self._edges(at), self._may_hide.intersection(row.best(1))
                # This extends the cached list, so that `best` finds the hidden tokens too.
                edges += {_Edge(at, at, i) for i in hidden if _cost(row, i) < _MAX_HIDDEN_COST} - {
                    *edges
                }
                ids = [other.token_id for other in edges]
                self._by_state[at, last] = self._by_offset[at] = _costs(row, ids)
                for i, cost in self._by_offset[at].items():
                    self._lowest[i] = min(cost, self._lowest.get(i, math.inf))
            total, last = total + _cost(row, edge.token_id), edge.token_id
        return total

    def best(self, unseen: float) -> _Path | None:
        """The cheapest path, by Dijkstra's method."""
        queue = [(cost, at, _START, (-1, -1)) for at, cost in self._starts.items()]
        queue.sort()
        may_guess = unseen < math.inf
        came_from: dict[tuple[int, int], tuple[int, int]] = {}
        while queue:
            total, at, last, previous = heappop(queue)
            if (at, last) in came_from:
                continue
            came_from[at, last] = previous
            if at == len(self._data):
                return _backtrack(came_from, (at, last))
            is_hidden = previous[0] == at
            costs = self._by_state.get((at, last)) or (
                {} if is_hidden else self._by_offset.get(at, {})
            )
            for _, end, token_id in self._edges(at):
                guess = min(unseen, self._lowest.get(token_id, unseen)) if may_guess else unseen
                if (cost := costs.get(token_id, guess)) < math.inf:
                    heappush(queue, (total + cost, end, token_id, (at, last)))
        return None


def _backtrack(came_from: dict[tuple[int, int], tuple[int, int]], state: tuple[int, int]) -> _Path:
    edges = []
    while state[1] != _START:
        edges.append(_Edge(came_from[state][0], *state))
        state = came_from[state]
    return tuple(reversed(edges))


def _costs(row: Row, ids: list[int]) -> dict[int, float]:
    total = row.normaliser()
    scores = {i: row.score(i) for i in ids}
    # A bound keeps a text that the model rules out from having no path at all.
    return {
        i: min(total - (row.ceiling - _UNLISTED_COST if math.isnan(score) else score), 1e4)
        for i, score in scores.items()
    }


def _cost(row: Row, token_id: int) -> float:
    return _costs(row, [token_id])[token_id]


def _index(vocabulary: Vocabulary) -> dict[bytes, list[int]]:
    """The ids by piece. A part of a character is also listed as what a text shows for it."""
    if vocabulary not in _indexes:
        index = defaultdict(list)
        for token_id, piece in vocabulary.numbered_pieces():
            for spelling in {piece, piece.decode(errors="replace").encode()} - {b""}:
                index[spelling].append(token_id)
        _indexes[vocabulary] = dict(index)
    return _indexes[vocabulary]


def _split(vocabulary: Vocabulary, before: Prefix, text: str) -> list[int]:
    """The tokenizer's own split, if it has one."""
    with suppress(ValueError):
        if before.prompt.source and not before.position:
            return vocabulary.encode(text.removeprefix(" "), special_tokens=False)
        return vocabulary.encode_inside(text)
    return []


def _wants_space(model: Model, before: Prefix, text: str) -> bool:
    """Guess whether a leading space was lost, which saves a pass when it is right."""
    last = model.vocabulary.piece(before.ids()[-1])
    return text[:1].isalnum() and not last[-1:].isspace()
