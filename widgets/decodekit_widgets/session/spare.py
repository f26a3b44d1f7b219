"""A model's spare time: a bounded allowance of work, which any other use of the model ends."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from time import monotonic

from decodekit.loop import Run, drive, rows_of
from decodekit.models.base import Model
from decodekit.models.cache import BatchHistory
from decodekit.models.identity import Identity
from decodekit.models.lock import Preempted
from decodekit.results.row import Row
from decodekit.trace import Trace

STEPS, SECONDS = 2048, 30  # the allowance, over all runs


class SpareTime:
    """Its methods raise `Preempted` once it is over."""

    def __init__(self, model: Model, shown: Trace, dropped: Callable[[], bool]) -> None:
        self.model, self._dropped, self._claims = model, dropped, model.cache.lock.claims
        self._steps, self._due = STEPS, monotonic() + SECONDS
        self._identity: Identity | None = None  # of the model, when this began
        # By id, the rows that it has used. They must not push those on show out of the cache.
        self._used: dict[int, Row] = {}
        self._shown = shown
        self._free = {id(row) for step in shown.steps for row in step.stored}
        fit = model.cache.room(4 * model.vocab_size)
        self._room = min(fit // 2, fit - sum(len(step.prefixes) for step in shown.steps))

    def holding(self) -> AbstractContextManager[None]:
        return self.model.cache.lock.in_background(self._is_over)

    def check(self) -> None:
        """Its owner may be training the model, or have switched an adapter off for a moment."""
        with self.holding():
            if not self._is_same_model():
                raise Preempted

    def drive(self, runs: Sequence[Run]) -> Iterator[Run]:
        """Each run after each of its steps. Nothing is locked in between."""
        model, steps = self.model, drive(self.model, runs)
        widest = rows_of(runs)
        with self.holding():  # the rows on show become the cache's newest, and so the last to go
            history = BatchHistory()
            for step in self._shown.steps:
                model.cache.known(step.prefixes, history)
        while self._steps and len(self._used) + widest <= self._room:
            with self.holding():
                calls = model.forward_calls
                try:
                    taken = next(steps, None)
                finally:
                    # To ask a server after each pass would cost it the prompt that it has read.
                    has_run = model.forward_calls > calls and model.served_name is None
                    if has_run and not self._is_same_model():
                        model.clear_cache()  # the pass may have met the change half way
                        raise Preempted
            if not taken:
                return
            self._steps -= 1
            self._used |= {id(row): row for row in taken[1].stored if id(row) not in self._free}
            yield taken[0]
        raise Preempted

    def _is_same_model(self) -> bool:
        """One with a user's hook never is, so the hook sees no pass that nobody asked for."""
        if not self.model.can_run_in_background():
            return False
        now = self.model.cache.refresh()
        self._identity = self._identity or now
        return now.matches(self._identity)

    def _is_over(self) -> bool:
        return (
            self._dropped()
            or self.model.cache.lock.claims != self._claims
            or monotonic() > self._due
        )
