"""Turn CTranslate2's per-token callback into tokens that are computed only on request."""

from __future__ import annotations

import atexit
import weakref
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread, get_ident, main_thread
from typing import Any, NamedTuple

from torch import Tensor

from decodekit.backends.ctranslate2 import to_tensor

_POLL_SECONDS = 0.5
_RELEASE_SECONDS = 10

_running: set[EngineFeed] = set()


class Token(NamedTuple):
    token_id: int
    logits: Tensor  # [vocabulary]
    is_last: bool


class EngineFeed:
    """One call of `generate_batch`. The engine waits in its callback until it is asked again."""

    def __init__(self, generator: Any, prompt: list[str], options: dict[str, Any]) -> None:
        self.generator, self.closed, self.reader = generator, False, get_ident()
        # With the prompt in the result, the engine also reports a step for each prompt token.
        self._first = len(prompt) - 1 if options["include_prompt_in_result"] else 0
        self._answers: SimpleQueue[Token | Exception] = SimpleQueue()
        self._wake: SimpleQueue[None] = SimpleQueue()  # safe to put to from a finaliser
        self.thread = Thread(target=self._generate, args=(prompt, options), daemon=True)

    def take(self) -> Token | None:
        """The next token, or None once the feed is closed."""
        self.reader = get_ident()
        if self.thread.ident is None:
            check_free(self.generator)
            _running.add(self)
            self.thread.start()
        else:
            self._wake.put(None)
        answer = self._answers.get()
        if isinstance(answer, Token):
            return answer
        if self.closed:
            return None
        raise ValueError(f"CTranslate2 stopped: {answer}") from answer

    def close(self) -> None:
        self.closed = True
        self._wake.put(None)

    def _generate(self, prompt: list[str], options: dict[str, Any]) -> None:
        callback, released = self._on_token, SimpleQueue[object]()
        _watch = weakref.ref(callback, released.put)  # it reports only while it is held
        try:
            self.generator.generate_batch(
                [prompt], callback=callback, return_logits_vocab=True, **options
            )
            self._answers.put(EOFError("it has no more tokens"))
        except Exception as error:
            self._answers.put(error)
        finally:
            # The worker lets go of the callback last. Were that to free the generator, the worker
            # would wait for itself and abort the process.
            self.generator = None
            # Letting go takes the GIL. If Python is exiting by then, the process aborts or hangs.
            del callback
            with suppress(Empty):
                released.get(timeout=_RELEASE_SECONDS)
            _running.discard(self)

    def _on_token(self, result: Any) -> bool:
        """Runs on the engine's worker. True stops it."""
        if result.step >= self._first and not self.closed:
            logits = to_tensor(result.logits).flatten()
            self._answers.put(Token(result.token_id, logits, result.is_last))
            self._wait_for_reader()
        return self.closed

    def _wait_for_reader(self) -> None:
        main = main_thread()
        while not self.closed:
            with suppress(Empty):
                self._wake.get(timeout=_POLL_SECONDS)
                return
            # Python joins its threads before `_stop_all`, and one may be queued behind this feed.
            abandoned = self.reader == main.ident and not main.is_alive()
            if abandoned and self.generator.num_queued_batches:
                self.close()


def check_free(generator: Any) -> None:
    """Refuse to wait for a worker that only this same thread could release."""
    held = [
        feed
        for feed in list(_running)
        if feed.generator is generator and feed.reader == get_ident() and not feed.closed
    ]
    if len(held) >= generator.num_generators:
        raise ValueError(
            "An unfinished stream holds this generator. Finish or close that stream, or create "
            "the generator with more inter_threads."
        )


@atexit.register
def _stop_all() -> None:
    """A worker that is still in its callback would keep the interpreter from exiting."""
    feeds = list(_running)
    for feed in feeds:
        feed.close()
    for feed in feeds:
        feed.thread.join()
