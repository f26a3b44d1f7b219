"""The state of a user's object after each prefix.

At any prefix it acts as a fresh copy would that had been called on each earlier step of that text,
and on nothing else. So reruns, forks, beams and futures need nothing of their own.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from decodekit.stages.base import History
from decodekit.stages.own.frozen import Frozen
from decodekit.tokens.prefix import Prefix

Call = Callable[[Any, Tensor, History], Tensor]  # of a copy of the object
_BUDGET, _ENTRY_BYTES = 2**26, 200


class PrefixStates:
    """One for each run. The oldest states go first, and are worked out again if they are wanted."""

    def __init__(self, name: str, start: Frozen, call: Call) -> None:
        self._name, self._start, self._call = name, start, call
        self._after: OrderedDict[Prefix, Frozen] = OrderedDict()
        self._nbytes, self._lock = 0, RLock()

    def apply(self, scores: Tensor, history: History, first_step: int) -> Tensor:
        with self._lock:
            rows = [_one_row(history, row) for row in range(len(scores))]
            states = [
                self._before(scores[i : i + 1], row, first_step) for i, row in enumerate(rows)
            ]
            # Until it has changed itself, it is given all the rows at once.
            if all(state is self._start for state in states):
                result, after = self._step(self._start, scores, history)
                if after is self._start or not rows[1:]:
                    self._keep(history.prefixes, after)
                    return result
            results = []
            for at, (row, state) in enumerate(zip(rows, states, strict=True)):
                result, after = self._step(state, scores[at : at + 1], row)
                self._keep(row.prefixes, after)
                results.append(result)
            return torch.cat(results)

    def _step(self, state: Frozen, scores: Tensor, history: History) -> tuple[Tensor, Frozen]:
        result = self._call(stage := state.thaw(), scores, history)
        after = Frozen.of(stage)
        return result, self._start if after == self._start else after

    def _before(self, scores: Tensor, history: History, first_step: int) -> Frozen:
        """Steps that it has not seen are made up for, unless their scores would have mattered."""
        missed: list[Prefix] = []
        node = history.prefixes[0].parent
        while node and node.position >= first_step and node not in self._after:
            missed.append(node)
            node = node.parent
        known = self._after[node] if node and node in self._after else self._start

        def caught_up(stand_in: Tensor) -> Frozen:
            state = known
            for prefix in reversed(missed):
                state = self._step(state, stand_in, replace(history, prefixes=(prefix,)))[1]
            return state

        if not missed:
            return known
        state = caught_up(scores)
        if state != known and state != caught_up(scores.flip(-1) / 2 + 1):
            raise ValueError(
                f"The stage {self._name!r} keeps a state that depends on earlier steps' scores, "
                f"so it cannot start at step {history.position}. Run the text from its start."
            )
        self._keep((missed[0],), state)
        return state

    def _keep(self, prefixes: tuple[Prefix, ...], state: Frozen) -> None:
        for prefix in prefixes:
            if prefix not in self._after:
                self._after[prefix] = state
                self._nbytes += self._size(state)
        # The newest ones are what the next step starts from.
        oldest = next(iter(self._after))
        while self._nbytes > _BUDGET and oldest.position < prefixes[0].position - 1:
            self._nbytes -= self._size(self._after.pop(oldest))
            oldest = next(iter(self._after))

    def _size(self, state: Frozen) -> int:
        return _ENTRY_BYTES + (0 if state is self._start else state.nbytes)


def _one_row(history: History, row: int) -> History:
    at = slice(row, row + 1)
    return replace(history, prefixes=history.prefixes[at], samples=history.samples[at])
