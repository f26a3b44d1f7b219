"""A model's spare time: a bounded allowance of work, which any other use of the model ends."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from time import monotonic

from decodekit.loop import Run, drive
from decodekit.models.base import Model
from decodekit.models.cache import Passes
from decodekit.models.turns import Wanted
from decodekit.results.logits import Row
from decodekit.trace import Trace

STEPS, SECONDS = 2048, 30  # the allowance, over all runs


class SpareTime:
    """Its methods raise `Wanted` once it is over."""

    def __init__(self, model: Model, shown: Trace, dropped: Callable[[], bool]) -> None:
        self.model, self._dropped, self._claims = model, dropped, model.turns.claims
        self._steps, self._due = STEPS, monotonic() + SECONDS
        self._conditions: object = None
        # By id, the rows that it has used. They must not push those on show out of the cache.
        self._used: dict[int, Row] = {}
        self._shown = shown
        self._free = {id(row) for step in shown.steps for row in step.stored}
        fit = model.cache.room(4 * model.vocab_size)
        self._room = min(fit // 2, fit - sum(len(step.prefixes) for step in shown.steps))

    def turn(self) -> AbstractContextManager[None]:
        return self.model.turns.spare(self._is_over)

    def check(self) -> None:
        """Its owner may be training the model, or have switched an adapter off for a moment."""
        with self.turn():
            now = self.model.conditions()
        self._conditions = self._conditions or now
        if now is None or now != self._conditions:
            raise Wanted

    def drive(self, runs: Sequence[Run]) -> Iterator[Run]:
        """Each run after each of its steps. Nothing is locked in between."""
        model, steps = self.model, drive(self.model, runs, exact=True)
        widest = sum(run.plan.settings.max_rows for run in runs)
        with self.turn():  # the rows on show become the cache's newest, and so the last to go
            passes = Passes()
            for step in self._shown.steps:
                model.cached(step.prefixes, passes)
        while self._steps and len(self._used) + widest <= self._room:
            with self.turn():
                calls = model.forward_calls
                try:
                    taken = next(steps, None)
                finally:
                    if model.forward_calls > calls and model.conditions() != self._conditions:
                        model.clear_cache()  # the pass may have met the change half way
                        raise Wanted
            if not taken:
                return
            self._steps -= 1
            self._used |= {id(row): row for row in taken[1].stored if id(row) not in self._free}
            yield taken[0]
        raise Wanted

    def _is_over(self) -> bool:
        return self._dropped() or self.model.turns.claims != self._claims or monotonic() > self._due
