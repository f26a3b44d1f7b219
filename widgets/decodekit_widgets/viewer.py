"""What `show` returns: a widget that a notebook displays, with a snapshot to fall back on."""

from __future__ import annotations

from dataclasses import replace
from secrets import token_hex
from typing import Any
from weakref import WeakSet

import ipywidgets as w
from IPython import get_ipython
from IPython.display import display

from decodekit.checks.values import COUNT
from decodekit.trace import Trace
from decodekit_widgets.inspector import Inspector
from decodekit_widgets.panel import Host, close_tree, styled
from decodekit_widgets.session.shown import Shown
from decodekit_widgets.snapshots import Snapshots

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_open: WeakSet[Viewer] = WeakSet()


class Viewer:
    """`widget` can be placed in any ipywidgets layout."""

    def __init__(self, shown: Shown, inspector: Inspector, threads: bool) -> None:
        self._shown, self._inspector, self._tag = shown, inspector, token_hex(4)
        self._last: Trace | None = None
        self.closed = False
        self._snapshots = Snapshots(shown, self._tag, threads)
        shown.listeners.append(self._snapshots.renew_soon)
        self._host = Host(tag=self._tag)
        self._host.on_msg(self._mounted)
        self.widget = styled(w.VBox([self._host, inspector.box]), f"dk dk-live-{self._tag}")
        self.controls = {name: getattr(inspector, name) for name in ("shade", "find", "draws")}
        self._cell, self._execution = _current_cell()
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
            close_tree(self.widget)
            _open.discard(self)

    def close_earlier_runs(self) -> None:
        """Running a cell again wipes its output, but ipywidgets would hold on to the widgets."""
        for other in list(_open):
            if self._cell and other._cell == self._cell and other._execution != self._execution:
                other.close()

    def _mounted(self, *_: Any) -> None:
        """As a callback of a widget, this also ties the viewer's life to it."""
        self._snapshots.renew_soon(lost=True)

    def _await_snapshot(self) -> None:
        pass

    def _ipython_display_(self) -> None:
        if self.closed:
            return display({"text/plain": repr(self)}, raw=True)
        # Where no widget can be drawn, the plain text stands in for it.
        stand_in = f"Run this cell to open the {type(self).__name__.lower()}."
        view = {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id}
        display({_WIDGET_VIEW: view, "text/plain": stand_in}, raw=True)
        try:
            self._await_snapshot()
        finally:  # an interrupt ends the wait, and the snapshot is filled in later
            self._snapshots.display(updating=_kernel() is not None)
        return None

    def __repr__(self) -> str:
        return f"<decodekit {'closed ' * self.closed}{type(self).__name__.lower()}>"


def in_notebook_cell() -> bool:
    """Whether a page is running the cell. nbconvert and its kind name no cell."""
    return _current_cell()[0] is not None


def _kernel() -> Any:
    return getattr(get_ipython(), "kernel", None)


def _current_cell() -> tuple[str | None, str | None]:
    """The id of the running notebook cell, and of this run of it."""
    request = kernel.get_parent() if (kernel := _kernel()) else {}
    return request.get("metadata", {}).get("cellId"), request.get("header", {}).get("msg_id")
