"""What is on show, and which part of it the user is looking at."""

from collections.abc import Callable
from dataclasses import replace
from threading import RLock, Timer
from typing import Any

from decodekit.config.plan import Plan
from decodekit.models.base import ModelUnavailable
from decodekit_widgets.session.cores import one_core
from decodekit_widgets.state.state import State
from decodekit_widgets.views.scene import Focus, Scene, Selection, Status


def explain(error: Exception) -> str:
    """The library's own errors are sentences. Anything else also needs its type."""
    is_sentence = isinstance(error, ValueError | ModelUnavailable)
    message = str(error) if is_sentence else f"{type(error).__name__}: {error}"
    return " · ".join([message, *getattr(error, "__notes__", ())])


class Shown:
    """Every view, the code and the snapshot are drawn from this, so they cannot disagree."""

    def __init__(self, scene: Scene | None = None) -> None:
        self.lock = RLock()
        self.listeners: list[Callable[[], None]] = []
        self.on_subject: Callable[[], None] = lambda: None  # another sample or shade is wanted
        self.status, self.focus = Status(), Focus()
        # Until a run gets as far as the selected step, the table keeps the old text's.
        self.scene = self.table_scene = scene
        self.state: State | None = None  # what each of the two answers
        self.table_state: State | None = None
        self._plan: Plan | None = None  # newer settings, to replay the table under

    @property
    def selection(self) -> Selection | None:
        scene = self.table_scene
        return scene.locate(self.focus, self._plan) if scene else None

    def present(self, scene: Scene, state: State, status: Status) -> None:
        with self.lock:
            if self.scene and self.scene.beams != scene.beams:
                self.focus = replace(self.focus, sample=0, token_id=None)
            if (lost := scene.lost) and self.state and self.state.follow != state.follow:
                step, token_id = lost.step.index, lost.token_id
                self.focus = replace(self.focus, step=step, sample=lost.row, token_id=token_id)
            if self.state and not self.state.same_start(state):
                self.focus = replace(self.focus, zoom=())
            self.scene, self.state = scene, state
            reached = scene.tree or len(scene.trace.steps) > self.focus.step
            if self.table_scene is None or reached or not status.busy:
                self._catch_up()
            self.report(status)

    def preview(self, state: State, plan: Plan | None, status: Status, delay: float) -> None:
        """Show the selected step under new settings, if its recorded logits still hold.

        It is drawn after `delay` seconds, unless something newer has been by then.
        """
        with self.lock:
            scene, old, self._plan = self.table_scene, self.table_state, None
            if plan and scene and old and not scene.comparison and old.same_start(state):
                self._plan = plan if scene.beams == plan.settings.has_beams else None
            if delay:
                self.status = status
                Timer(delay, self._report_late, [status]).start()
            else:
                self.report(status)

    def look(self, **changes: Any) -> None:
        with self.lock:
            old, self.focus = self.focus, replace(self.focus, **changes)
            if not {"step", "zoom"}.isdisjoint(changes) and self.table_scene is not self.scene:
                self._catch_up()
            self.report(self.status)
            scene, new = self.scene, self.focus
            if scene and (scene.sample(old), old.shade) != (scene.sample(new), new.shade):
                self.on_subject()

    def report(self, status: Status) -> None:
        with self.lock, one_core():
            self.status = status
            for listener in self.listeners:
                listener()

    def redraw(self) -> None:
        with self.lock:
            self.report(self.status)

    def forget(self) -> None:
        with self.lock:
            self.scene, self.state, self.listeners = None, None, []
            self.on_subject = lambda: None
            self._catch_up()

    def _report_late(self, status: Status) -> None:
        with self.lock:
            if self.status is status:
                self.report(status)

    def _catch_up(self) -> None:
        self.table_scene, self.table_state, self._plan = self.scene, self.state, None
