"""The explorer: a session, the controls that change it, and the inspector that shows it."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any, Unpack
from warnings import warn

import ipywidgets as w

from decodekit.checks.values import flag
from decodekit.config.options import Keywords
from decodekit.trace import Trace
from decodekit_widgets.controls.code import CodeBar
from decodekit_widgets.controls.header import Header
from decodekit_widgets.controls.importer import Importer
from decodekit_widgets.controls.offers import Offers
from decodekit_widgets.controls.own_text import OwnText
from decodekit_widgets.controls.share import Share
from decodekit_widgets.controls.sidebar import Sidebar
from decodekit_widgets.controls.turns import TurnRows
from decodekit_widgets.display import NotebookCell, current_cell
from decodekit_widgets.inspector import Inspector
from decodekit_widgets.panel import Board, part, styled
from decodekit_widgets.session import gestures
from decodekit_widgets.session.code import reopening_call, repeating_call
from decodekit_widgets.session.session import Session
from decodekit_widgets.session.sharing import scene_to_share, usual_sliders
from decodekit_widgets.viewer import Viewer
from decodekit_widgets.views.chips import BY_PART, SHADES
from decodekit_widgets.views.forks import forks
from decodekit_widgets.views.scene import Focus, Scene

_FIRST_RUN_SECONDS = 30  # from being displayed; how long code may wait for the first result


class Margins(Board):
    """The HTML among the controls, which changes at other times than the views."""

    legend, help, imported, marked = (part() for _ in range(4))


class Explorer(Viewer):
    """Made by `explore`."""

    _noun = "explorer"

    def __init__(self, session: Session, threads: bool, cell: NotebookCell | None = None) -> None:
        self._session, self._threads, self._due = session, threads, 0.0
        super().__init__(session.shown, Inspector(session.shown), threads, cell)
        session.on_form = self._draw_form
        session.on_bands = lambda: self._sidebar.draw_bands(session.bands)
        self._inspector.on_draw = self._draw_beside_views
        session.shown.on_subject = session.renew_idle_work
        session.apply(session.state)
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
    def has_work(self) -> bool:
        """Whether anything has been changed in it."""
        return self._session.history.can_undo or self._session.history.can_redo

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
        self._session.rearrange(look_ahead=checked_look_ahead(allowed, self._threads))

    def set(
        self, *, model: str | None = None, prompt: Any = None, **settings: Unpack[Keywords]
    ) -> None:
        """Change the model's name, the prompt or any settings, as one step of the history."""
        session = self._session
        with session.lock:
            state = session.state
            state = state if model is None else state.with_model(session.form.source_named(model))
            session.apply(state.with_changes({"prompt": prompt, **settings}), resume=True)
        self._warn()

    def undo(self) -> bool:
        """Take back the last change. False if there is none."""
        return self._session.move(-1)

    def redo(self) -> bool:
        """Make the change that was last taken back again. False if there is none."""
        return self._session.move(1)

    def wait(self, timeout: float | None = None, *, bands: bool = False) -> bool:
        """Block until the latest change has its result (and its bands). False on a timeout.

        It does not wait for looking ahead.
        """
        session = self._session
        session.end_gesture()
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
            return repeating_call(self._shown, engine)

    def close(self) -> None:
        with self._session.lock:
            self._share.cancel()
            super().close()
            self._session.close()

    def _parts(self) -> Sequence[w.DOMWidget]:
        session, inspector, live = self._session, self._inspector, self._threads
        self._margins = margins = Margins()
        self._offers = Offers(session, inspector.board, self._tag, self._saved_work())
        self._importer = Importer(session, margins)
        self._header = Header(session, self._importer.toggle)
        self._own_text = own = OwnText(session, live)
        self._turns = TurnRows(session, [own.toggle, styled(inspector.tokens, "dk-grow")], live)
        inspector.shade.options = [*inspector.shade.options, *((SHADES[n][0], n) for n in BY_PART)]
        inspector.tools.children = (own.words, *inspector.tools.children)
        self._sidebar = Sidebar(session, margins, self._tag, live)
        self._code = CodeBar(session, inspector.board)
        self._share = Share(session, inspector.board)
        inspector.box.children += (self._code.box, self._share.box)
        groups = (self._header, self._importer, self._sidebar, self._sidebar.sliders, self._code)
        others = (self._code.file, self._share, own, self._turns)
        # A view of the groups' own, because a turn's controls come and go with it.
        self.controls = ChainMap(self.controls, *(g.widgets for g in (*groups, *others)))
        body = styled(w.Box([self._sidebar.box, inspector.box]), "dk-body")
        top = [self._offers.panel, self._header.top, self._importer.box, self._turns.box]
        return [*top, own.box, self._header.tabs, body]

    def _on_show(self) -> tuple[Scene, Focus, list[str]]:
        self.wait()
        with self._session.lock:
            self._session.require_open()
            return scene_to_share(self._session), self._shown.focus, usual_sliders(self._session)

    def _saved_work(self) -> dict[str, Any]:
        """An earlier run that is still open knows its work better than the notebook does."""
        saved = self._cell.saved_work
        entries = dict(saved) if isinstance(saved, Mapping) else {}
        for earlier in self._earlier_runs():
            entries |= earlier._offers.entries() if isinstance(earlier, Explorer) else {}
        return entries

    def _receive(self, message: dict[str, str], buffers: list[memoryview]) -> None:
        action, _, argument = message.get("act", "").partition(":")
        if "press" in message:
            self._session.end_gesture(message["press"])
        elif "upload" in message:
            self._importer.upload(bytes(buffers[0]))
        elif action in ("restore", "restore_all", "discard"):
            self._offers.click(action, argument)
        elif action not in ("", "zoom"):
            gestures.click(self._session, action, argument)
        else:
            super()._receive(message, buffers)

    def _reopening_call(self) -> str:
        state, scene, answered = self._session.state, self._shown.scene, self._shown.state
        trace = scene.trace if scene and answered and answered.source == state.source else None
        return reopening_call(state, trace, self._session.supplier.models.is_own(state.source))

    def _warn(self) -> None:
        for note in self._session.supplier.take_warnings():
            warn(note, stacklevel=3)

    def _await_snapshot(self) -> None:
        self._due = monotonic() + _FIRST_RUN_SECONDS
        # A cell that waits keeps the kernel from hearing Stop. A batch run has nobody to press it,
        # and would end before a late snapshot came.
        if current_cell().id is None:
            self.wait(_FIRST_RUN_SECONDS)

    def _await_first(self) -> None:
        """Code that follows the display, as under Run All, finds the first result."""
        self._session.answered.wait(max(self._due - monotonic(), 0))

    def _draw_form(self) -> None:
        session = self._session
        for group in (self._header, self._importer, self._sidebar):
            group.draw(session.form)
        self._turns.draw(session.state.conversation.spelled(session.vocabulary))
        self._own_text.draw(session.state)
        self._margins.marked = " ".join(session.form.marked)

    def _draw_beside_views(self) -> None:
        session, inspector = self._session, self._inspector
        state = session.state
        inputs = state.here.forks, state.here.chosen, session.vocabulary
        pasted = state.shows_pasted if state.pasted else None
        inspector.paint(inspector.forks, (*inputs, pasted), lambda: forks(*inputs, pasted))
        self._offers.draw()
        self._code.draw()
        self._share.draw()
        self.controls["stop"].disabled = not self._shown.status.busy
        self.controls["keep_reply"].disabled = self._shown.status.busy


def checked_look_ahead(allowed: bool | None, threads: bool) -> bool | None:
    if allowed is not None and flag("look_ahead", allowed) and not threads:
        raise ValueError("look_ahead works in the background, so it needs threads=True.")
    return allowed
