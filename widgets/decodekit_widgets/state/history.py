"""Undo and redo."""

from collections.abc import Callable
from itertools import groupby

from decodekit_widgets.state.state import State


class UndoHistory:
    """A list of states, and a place in it. A state holds no result, so all of them are kept."""

    def __init__(self, state: State) -> None:
        self._states, self._place = [state], 0
        self._gesture: str | None = None  # the control whose drag or typing made the last step

    @property
    def first(self) -> State:
        return self._states[0]

    @property
    def present(self) -> State:
        return self._states[self._place]

    @property
    def can_undo(self) -> bool:
        return self._place > 0

    @property
    def can_redo(self) -> bool:
        return self._place < len(self._states) - 1

    def record(self, state: State, gesture: str | None = None) -> None:
        """States in a row from one `gesture` are one step, until `end_gesture`."""
        if gesture and gesture == self._gesture:
            self._states.pop()
            self._place -= 1
            if state == self.present:  # a drag that came back has changed nothing
                self._gesture = None
                return
        elif state == self.present:
            # Equal settings can still differ in which of them were given.
            self._states[self._place], self._gesture = state, None
            return
        self._place, self._gesture = self._place + 1, gesture
        self._states[self._place :] = [state]

    def end_gesture(self, gesture: str | None = None) -> None:
        """With a name, only that control's. Its last value can come after another is pressed."""
        if gesture in (None, self._gesture):
            self._gesture = None

    def move(self, steps: int) -> bool:
        """Go back (-1) or forward (1). False if there is no state there."""
        if not 0 <= self._place + steps < len(self._states):
            return False
        self._place, self._gesture = self._place + steps, None
        return True

    def rewrite(self, change: Callable[[State], State]) -> None:
        """Change every state, and drop the steps that then change nothing."""
        states = list(map(change, self._states))
        self._place = len(list(groupby(states[: self._place + 1]))) - 1
        self._states, self._gesture = [state for state, _ in groupby(states)], None
