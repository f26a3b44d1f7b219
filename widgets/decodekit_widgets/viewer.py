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
from decodekit_widgets.panel import close_tree, styled
from decodekit_widgets.views.page import snapshot

_open: WeakSet[Viewer] = WeakSet()


class Viewer:
    """`widget` can be placed in any ipywidgets layout."""

    def __init__(self, inspector: Inspector) -> None:
        self._inspector, self._tag = inspector, token_hex(4)
        self._last: Trace | None = None
        self.closed = False
        self.widget = styled(w.VBox([inspector.box]), f"dk dk-live-{self._tag}")
        self.widget.on_msg(self._keep_alive)
        self.controls = {name: getattr(inspector, name) for name in ("shade", "find", "draws")}
        self._cell, self._execution = _current_cell()
        _open.add(self)

    @property
    def trace(self) -> Trace | None:
        """What is on show. None until the first token is there."""
        scene = self._inspector.scene
        return scene.trace if scene else self._last

    def select(self, step: int, row: int = 0) -> None:
        """Show one step's table, for a sample or a beam."""
        self._inspector.look(step=COUNT("step", step), sample=COUNT("row", row), token_id=None)

    def close(self) -> None:
        """Remove the widget and let go of the model. `trace` stays readable."""
        self._last = self.trace and replace(self.trace, model=None)
        self.closed = True
        self._inspector.forget()
        close_tree(self.widget)
        _open.discard(self)

    def close_earlier_runs(self) -> None:
        """Running a cell again wipes its output, but ipywidgets would hold on to the widgets."""
        for other in list(_open):
            if self._cell and other._cell == self._cell and other._execution != self._execution:
                other.close()

    def _keep_alive(self, *_: Any) -> None:
        """As a callback of the widget, this ties the viewer's life to it."""

    def _await_snapshot(self) -> None:
        pass

    def _ipython_display_(self) -> None:
        if self.closed:
            return display({"text/plain": repr(self)}, raw=True)
        # Where no widget can be drawn, the plain text stands in for it.
        display(self.widget._repr_mimebundle_() | {"text/plain": repr(self)}, raw=True)
        self._await_snapshot()
        with self._inspector.lock:
            scene, focus = self._inspector.scene, self._inspector.focus
        if scene:
            html = snapshot(replace(scene, editable=False), focus, self._tag)
            display({"text/html": str(html), "text/plain": repr(scene.trace)}, raw=True)
        return None

    def __repr__(self) -> str:
        return f"<decodekit {'closed ' * self.closed}{type(self).__name__.lower()}>"


def _current_cell() -> tuple[str | None, str | None]:
    """The id of the running notebook cell, and of this run of it."""
    kernel = getattr(get_ipython(), "kernel", None)
    request = kernel.get_parent() if kernel else {}
    return request.get("metadata", {}).get("cellId"), request.get("header", {}).get("msg_id")
