"""Runs one job at a time. A newer job replaces the older one at its next yield."""

from collections.abc import Iterator
from threading import Condition, Thread, main_thread

from decodekit_widgets.session.cores import free_cores

SPARE = "spare"  # a job yields this once the rest of it is nothing to wait for
Job = Iterator[str | None]


class Worker:
    """Its thread lives only while there is work. With `threads` off, jobs run in the caller."""

    def __init__(self, threads: bool = True) -> None:
        self.threads = threads
        self.waiters = 0
        self._changed = Condition()
        self._job: Job | None = None
        self._stepping: Job | None = None  # the one that the thread is in, which may be older
        self._running = self._owing = False

    def submit(self, job: Job | None) -> None:
        """None only cancels."""
        if job and self.threads:
            free_cores()
        with self._changed:
            self._job, self._owing = job, self._owing or job is not None
            self._changed.notify_all()
            if self._running or job is None:
                return
            self._running = True
        if self.threads:
            Thread(target=self._work, name="decodekit").start()
        else:
            self._work()

    def wait(self, timeout: float | None = None) -> bool:
        """Until only spare work is left."""
        with self._changed:
            try:
                self.waiters += 1
                self._changed.notify_all()
                return self._changed.wait_for(lambda: not self._owing, timeout)
            finally:
                self.waiters -= 1

    def join(self, timeout: float | None = None) -> bool:
        """Until there is no work at all."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._running, timeout)

    def pause(self, seconds: float) -> None:
        """For a job to call. It ends early for another job, or for one that is waited for."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._job is not self._stepping or (self._owing and self.waiters), seconds
            )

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
            job = self._stepping = self._job
            # Python waits for this thread at exit, so it must notice that the program is over.
            if job is None or not main_thread().is_alive():
                self._rest()
                return False
        news = next(job, StopIteration)
        with self._changed:
            if self._job is job and news is StopIteration:
                self._job = None
            elif self._job is job and news == SPARE:
                self._owing = False
                self._changed.notify_all()
        return True

    def _rest(self) -> None:
        self._running, self._owing, self._stepping = False, False, None
        self._changed.notify_all()
