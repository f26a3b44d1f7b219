"""A model's lock. Background work holds it only until anyone else wants the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock, get_ident


class Preempted(Exception):
    """Ends background work, because the model is wanted for something else."""


class ModelLock:
    def __init__(self) -> None:
        self.claims = 0  # how often it has been asked for, except by background work
        self._lock = RLock()
        # The thread that holds it for background work, and the test of when it must stop.
        self._background: tuple[int, Callable[[], bool]] | None = None

    def claim(self) -> RLock:
        """For `with`. It is the lock itself, because an interrupt could leave a wrapper locked."""
        background = self._background
        if not background or background[0] != get_ident():
            self.claims += 1
        return self._lock

    @contextmanager
    def in_background(self, must_stop: Callable[[], bool]) -> Iterator[None]:
        """Hold the lock, but start no pass once `must_stop` is true."""
        with self._lock:
            self._background = get_ident(), must_stop
            try:
                self.yield_if_wanted()
                yield
            finally:
                self._background = None

    def yield_if_wanted(self) -> None:
        """For the thread that holds the lock."""
        if self._background and self._background[1]():
            raise Preempted
