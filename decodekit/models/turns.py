"""Who has a model. Work in its spare time gives way to everyone else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock, get_ident


class Wanted(Exception):
    """The model is wanted for something else."""


class Turns:
    def __init__(self) -> None:
        self.claims = 0  # how often it has been asked for, spare time aside
        self._lock = RLock()
        self._spare: tuple[int, Callable[[], bool]] | None = None  # a thread, and when it must stop

    def take(self) -> RLock:
        """The lock itself, because an interrupt could leave a wrapper around it locked."""
        spare = self._spare
        if not spare or spare[0] != get_ident():
            self.claims += 1
        return self._lock

    @contextmanager
    def spare(self, wanted: Callable[[], bool]) -> Iterator[None]:
        """A turn in which no pass starts once `wanted` holds."""
        with self._lock:
            self._spare = get_ident(), wanted
            try:
                self.give_way()
                yield
            finally:
                self._spare = None

    def give_way(self) -> None:
        """For the thread whose turn it is."""
        if self._spare and self._spare[1]():
            raise Wanted
