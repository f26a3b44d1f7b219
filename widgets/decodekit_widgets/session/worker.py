"""Runs one job at a time. A newer job replaces the older one at its next yield."""

from collections.abc import Iterator
from threading import Condition, Thread, main_thread

Job = Iterator[None]


class Worker:
    """Its thread lives only while there is work. With `threads` off, jobs run in the caller."""

    def __init__(self, threads: bool = True) -> None:
        self._threads = threads
        self._changed = Condition()
        self._job: Job | None = None
        self._running = False

    def submit(self, job: Job | None) -> None:
        """None only cancels."""
        with self._changed:
            self._job = job
            if self._running or job is None:
                return
            self._running = True
        if self._threads:
            Thread(target=self._work, name="decodekit").start()
        else:
            self._work()

    def wait(self, timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._running, timeout)

    def _work(self) -> None:
        try:
            while self._step():
                pass
        except BaseException:
            with self._changed:
                self._job = None
                self._rest()
            raise

    def _step(self) -> bool:
        with self._changed:
            job = self._job
            # Python waits for this thread at exit, so it must notice that the program is over.
            if job is None or not main_thread().is_alive():
                self._rest()
                return False
        if next(job, StopIteration) is StopIteration:
            with self._changed:
                self._job = None if self._job is job else self._job
        return True

    def _rest(self) -> None:
        self._running = False
        self._changed.notify_all()
