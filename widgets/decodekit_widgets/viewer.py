"""What `show` returns: a widget that a notebook displays, with a snapshot to fall back on."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from dataclasses import replace
from secrets import token_hex
from typing import Any, NamedTuple
from weakref import WeakSet

import ipywidgets as w
from IPython import get_ipython
from IPython.display import display

from decodekit.checks.values import COUNT
from decodekit.trace import Trace
from decodekit_widgets.inspector import Inspector
from decodekit_widgets.panel import Host, Panel, styled, walk
from decodekit_widgets.session.shown import Shown
from decodekit_widgets.snapshots import Snapshots

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_open: WeakSet[Viewer] = WeakSet()


class NotebookCell(NamedTuple):
    """The notebook cell that is running. nbconvert and its kind name none."""

    id: str | None = None
    run: str | None = None  # differs each time that it runs
    saved_work: Any = None  # from its metadata, and so not to be trusted


class Viewer:
    """`widget` can be placed in any ipywidgets layout."""

    def __init__(self, shown: Shown, inspector: Inspector, threads: bool) -> None:
        self._shown, self._inspector, self._tag = shown, inspector, token_hex(4)
        self._last: Trace | None = None
        self.closed, self._cell = False, current_cell()
        self._snapshots = Snapshots(shown, self._tag, threads, self._reopening_call)
        shown.listeners.append(self._snapshots.renew_soon)
        self.controls: MutableMapping[str, w.DOMWidget] = {
            name: getattr(inspector, name) for name in ("shade", "find", "draws")
        }
        parts = self._parts()
        panels = {p.name: p.board for part in parts for p in walk(part) if isinstance(p, Panel)}
        board, cell = inspector.board, self._cell.id or ""
        self._host = Host(tag=self._tag, cell=cell, board=board, panels=panels)
        board.on_msg(lambda _, message, buffers: self._receive(message, buffers))
        self.widget = styled(w.VBox([self._host, *parts]), f"dk dk-live-{self._tag}")
        for earlier in self._earlier_runs():
            earlier.close()
        _open.add(self)

    @property
    def trace(self) -> Trace | None:
        """What is on show. None until the first token is there."""
        scene = self._shown.scene
        return scene.trace if scene else self._last

    def select(self, step: int, row: int = 0) -> None:
        """Show one step's table, for a sample or a beam."""
        self._shown.look(step=COUNT("step", step), sample=COUNT("row", row), token_id=None)

    def close(self) -> None:
        """Remove the widget and let go of the model. `trace` stays readable."""
        with self._shown.lock:
            self._last = self.trace and replace(self.trace, model=None)
            self.closed = True
            self._snapshots.close()
            self._shown.forget()
            self._inspector.forget()
            # ipywidgets holds every open widget, and with it whatever its callbacks refer to.
            for widget in list(walk(self.widget)):
                widget.close()
            _open.discard(self)

    def _parts(self) -> Sequence[w.DOMWidget]:
        return [self._inspector.tokens, self._inspector.box]

    def _earlier_runs(self) -> list[Viewer]:
        """Running a cell again wipes its output, but ipywidgets would hold on to the widgets."""
        same_cell = (other for other in list(_open) if other._cell.id == self._cell.id)
        return [other for other in same_cell if self._cell.id and other._cell.run != self._cell.run]

    def _receive(self, message: dict[str, str], buffers: list[memoryview]) -> None:
        """From the page. As a callback of a widget, this also ties the viewer's life to it."""
        if "mounted" in message:
            self._snapshots.renew_soon(lost=True)
        else:
            self._inspector.receive(message)

    def _reopening_call(self) -> str:
        return ""

    def _await_snapshot(self) -> None:
        pass

    def _ipython_display_(self) -> None:
        if self.closed:
            return display({"text/plain": repr(self)}, raw=True)
        # Colab learns from anywidget's metadata that it has to load a third party's widgets.
        data, metadata = self._host._repr_mimebundle_()
        view = data[_WIDGET_VIEW] | {"model_id": self.widget.model_id}
        # Where no widget can be drawn, the plain text stands in for it.
        stand_in = f"Run this cell to open the {type(self).__name__.lower()}."
        display({_WIDGET_VIEW: view, "text/plain": stand_in}, metadata=metadata, raw=True)
        try:
            self._await_snapshot()
        finally:  # an interrupt ends the wait, and the snapshot is filled in later
            self._snapshots.display(updating=_kernel() is not None)
        return None

    def __repr__(self) -> str:
        return f"<decodekit {'closed ' * self.closed}{type(self).__name__.lower()}>"


def current_cell() -> NotebookCell:
    """JupyterLab sends a cell's metadata along with its code."""
    request = kernel.get_parent() if (kernel := _kernel()) else {}
    metadata, header = request.get("metadata", {}), request.get("header", {})
    return NotebookCell(metadata.get("cellId"), header.get("msg_id"), metadata.get("decodekit"))


def _kernel() -> Any:
    return getattr(get_ipython(), "kernel", None)
