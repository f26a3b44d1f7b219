"""Incremental decoding with stop strings."""

from __future__ import annotations

from dataclasses import dataclass, replace

from decodekit.tokens.vocabulary import Vocabulary

_INCOMPLETE = "\ufffd"


@dataclass(frozen=True)
class Detokenizer:
    """The text of one sequence so far. Immutable, so that beams can branch from it."""

    vocabulary: Vocabulary
    stop_strings: tuple[str, ...] = ()
    released: str = ""  # safe to show
    held: str = ""  # may turn out to start a stop string
    stopped: bool = False
    # A token's text can depend on its neighbours, so the last few are decoded together.
    window: tuple[int, ...] = ()
    read: int = 0  # characters of the window's text that are already released or held
    context: int = 0  # leading tokens of the window that were there for context

    def push(self, token_id: int) -> Detokenizer:
        if token_id in self.vocabulary.special_ids:
            name = self.vocabulary.piece(token_id).decode(errors="replace")
            return replace(self.flush(), stopped=True) if name in self.stop_strings else self
        window = (*self.window, token_id)
        text = self.vocabulary.decode(window)
        # The whole tail is held: with byte fallback, one partial character garbles those before.
        end = max(len(text.rstrip(_INCOMPLETE)), self.read)
        new, read, context = text[self.read : end], end, self.context
        if new and end == len(text):
            window = window[context:]
            read, context = len(self.vocabulary.decode(window)), len(window)
        return self._add(new, window, read, context)

    def push_without_stopping(self, token_id: int) -> Detokenizer:
        """No stop string may end with this token, but one may begin."""
        stops, free = self.stop_strings, replace(self, stop_strings=()).push(token_id)
        whole = free.released + free.held
        tails = (whole[start:] for start in range(len(self.released), len(whole)))
        begun = (tail for tail in tails if any(stop.startswith(tail) for stop in stops))
        held = next((tail for tail in begun if not any(stop in tail for stop in stops)), "")
        return replace(free, stop_strings=stops, released=whole.removesuffix(held), held=held)

    def flush(self) -> Detokenizer:
        """Release what is held, because no token follows."""
        if self.stopped:
            return self
        text = self.vocabulary.decode(self.window)
        last = self._add(text[self.read :], self.window, len(text), self.context)
        return replace(last, released=last.released + last.held, held="")

    def _add(self, new: str, window: tuple[int, ...], read: int, context: int) -> Detokenizer:
        pending = self.held + new
        hits = [at for stop in self.stop_strings if (at := pending.find(stop)) >= 0]
        cut = min(hits) if hits else self._possible_stop(pending)
        released, held = self.released + pending[:cut], "" if hits else pending[cut:]
        return Detokenizer(
            self.vocabulary, self.stop_strings, released, held, bool(hits), window, read, context
        )

    def _possible_stop(self, pending: str) -> int:
        for start in range(len(pending) if self.stop_strings else 0):
            if any(stop.startswith(pending[start:]) for stop in self.stop_strings):
                return start
        return len(pending)
