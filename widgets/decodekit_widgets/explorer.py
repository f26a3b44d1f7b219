"""The explorer: a session, the controls that change it, and the inspector that shows it."""

from time import monotonic
from typing import Any, Unpack
from warnings import warn

import ipywidgets as w

from decodekit.checks.values import flag
from decodekit.config.options import Keywords
from decodekit.trace import Trace
from decodekit_widgets.controls.code import CodeBar
from decodekit_widgets.controls.header import Header
from decodekit_widgets.controls.sidebar import Sidebar
from decodekit_widgets.inspector import Inspector
from decodekit_widgets.panel import styled
from decodekit_widgets.session.session import Session
from decodekit_widgets.viewer import Viewer, in_notebook_cell

_FIRST_RUN_SECONDS = 30  # from being displayed; how long code may wait for the first result


class Explorer(Viewer):
    """Made by `explore`."""

    def __init__(self, session: Session, threads: bool) -> None:
        super().__init__(session.shown, Inspector(session.shown, session.act), threads)
        self._session, self._due = session, 0.0
        self._header = Header(session, live=threads)
        self._sidebar = Sidebar(session, self._tag, live=threads)
        self._code = CodeBar(session, self._inspector.board)
        self._inspector.box.children += (self._code.box,)
        body = styled(w.Box([self._sidebar.box, self._inspector.box]), "dk-body")
        self.widget.children = (self._host, self._header.box, body)
        for group in (self._header, self._sidebar, self._sidebar.sliders, self._code):
            self.controls |= group.widgets
        session.on_form = self._show_form
        session.on_bands = lambda: self._sidebar.show_bands(session.bands)
        self._inspector.on_draw = self._code.draw
        session.shown.listeners.append(self._show_busy)
        session.submit(session.form.request)
        if session.has_recorded:  # its first result needs no model, and is all but there
            self._due = monotonic() + _FIRST_RUN_SECONDS

    @property
    def trace(self) -> Trace | None:
        """What is on show. None until the first token is there."""
        self._await_first()
        return super().trace

    @property
    def error(self) -> str | None:
        """The message on show, if there is one."""
        self._await_first()
        return next(iter(self._shown.status.problems), None)

    @property
    def bands(self) -> dict[str, tuple[float, float]]:
        """The stable range that is drawn on each slider."""
        return dict(self._session.bands)

    @property
    def look_ahead(self) -> bool:
        """Whether the sliders' next notches are worked out while the model is idle."""
        return self._session.looks_ahead

    @look_ahead.setter
    def look_ahead(self, allowed: bool | None) -> None:
        self._session.allow_look_ahead(checked_look_ahead(allowed, self._session.worker.threads))

    def set(
        self, *, model: str | None = None, prompt: Any = None, **settings: Unpack[Keywords]
    ) -> None:
        """Change the model's name, the prompt or any settings, as the controls would."""
        session = self._session
        with session.lock:
            request = session.form.request
            request = request if model is None else request.with_model(session.source_named(model))
            session.submit(request.with_changes({"prompt": prompt, **settings}), resume=True)
        self._warn()

    def wait(self, timeout: float | None = None, *, bands: bool = False) -> bool:
        """Block until the latest change has its result (and its bands). False on a timeout.

        It does not wait for looking ahead.
        """
        session = self._session
        done = session.worker.wait(timeout) if bands else session.settled.wait(timeout)
        self._warn()
        return done

    def stop(self) -> None:
        """Stop generating, and keep the text so far."""
        self._session.stop()

    def code(self, engine: str = "decodekit") -> str:
        """The call that repeats the result in an engine, with what cannot be carried over."""
        self._await_first()
        with self._session.lock:
            return self._code.text(engine)

    def close(self) -> None:
        with self._session.lock:
            self._session.close()
            super().close()

    def _warn(self) -> None:
        for note in self._session.supplier.take_warnings():
            warn(note, stacklevel=3)

    def _await_snapshot(self) -> None:
        self._due = monotonic() + _FIRST_RUN_SECONDS
        # A cell that waits keeps the kernel from hearing Stop. A batch run has nobody to press it,
        # and would end before a late snapshot came.
        if not in_notebook_cell():
            self.wait(_FIRST_RUN_SECONDS)

    def _await_first(self) -> None:
        """Code that follows the display, as under Run All, finds the first result."""
        self._session.answered.wait(max(self._due - monotonic(), 0))

    def _show_form(self) -> None:
        self._header.show(self._session.form)
        self._sidebar.show(self._session.form)

    def _show_busy(self) -> None:
        self.controls["stop"].disabled = not self._shown.status.busy


def checked_look_ahead(allowed: bool | None, threads: bool) -> bool | None:
    if allowed is not None and flag("look_ahead", allowed) and not threads:
        raise ValueError("look_ahead works in the background, so it needs threads=True.")
    return allowed
