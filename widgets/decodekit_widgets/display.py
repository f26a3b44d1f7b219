"""What every widget that a notebook displays needs: its script, its cell, and an end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from secrets import token_hex
from typing import Any, NamedTuple
from weakref import WeakSet

import ipywidgets as w
from IPython import get_ipython
from IPython.display import display

from decodekit_widgets.panel import Board, Host, Panel, styled, walk

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_open: WeakSet[Displayed] = WeakSet()


class NotebookCell(NamedTuple):
    """The notebook cell that is running. nbconvert and its kind name none."""

    id: str | None = None
    run: str | None = None  # differs each time that it runs
    saved_work: Any = None  # from its metadata, and so not to be trusted


class Displayed(ABC):
    """`widget` can be placed in any ipywidgets layout."""

    _noun: str

    def __init__(self, cell: NotebookCell | None) -> None:
        self.closed, self._cell, self._tag = False, cell or current_cell(), token_hex(4)

    def close(self) -> None:
        self.closed = True
        # ipywidgets holds every open widget, and with it whatever its callbacks refer to.
        for widget in list(walk(self.widget)):
            widget.close()
        _open.discard(self)

    def _assemble(self, board: Board, parts: Sequence[w.DOMWidget]) -> None:
        """`board` hears of clicks in any of the panels."""
        panels = {p.name: p.board for part in parts for p in walk(part) if isinstance(p, Panel)}
        self._host = Host(tag=self._tag, cell=self._cell.id or "", board=board, panels=panels)
        board.on_msg(lambda _, message, buffers: self._receive(message, buffers))
        self.widget = styled(w.VBox([self._host, *parts]), f"dk dk-live-{self._tag}")
        for earlier in self._earlier_runs():
            earlier.close()
        _open.add(self)

    def _earlier_runs(self) -> list[Displayed]:
        """Running a cell again wipes its output, but ipywidgets would hold on to the widgets."""
        same_cell = (other for other in list(_open) if other._cell.id == self._cell.id)
        return [other for other in same_cell if self._cell.id and other._cell.run != self._cell.run]

    @abstractmethod
    def _receive(self, message: dict[str, str], buffers: list[memoryview]) -> None:
        """From the page. As a callback of a widget, this also ties the object's life to it."""

    @abstractmethod
    def _display_snapshot(self) -> None:
        """The static copy that a saved notebook keeps."""

    def _ipython_display_(self) -> None:
        if self.closed:
            return display({"text/plain": repr(self)}, raw=True)
        # Colab learns from anywidget's metadata that it has to load a third party's widgets.
        data, metadata = self._host._repr_mimebundle_()
        view = data[_WIDGET_VIEW] | {"model_id": self.widget.model_id}
        # Where no widget can be drawn, the plain text stands in for it.
        stand_in = f"Run this cell to open the {self._noun}."
        display({_WIDGET_VIEW: view, "text/plain": stand_in}, metadata=metadata, raw=True)
        return self._display_snapshot()

    def __repr__(self) -> str:
        return f"<decodekit {'closed ' * self.closed}{self._noun}>"


def current_cell() -> NotebookCell:
    """JupyterLab sends a cell's metadata along with its code."""
    request = own.get_parent() if (own := kernel()) else {}
    metadata, header = request.get("metadata", {}), request.get("header", {})
    return NotebookCell(metadata.get("cellId"), header.get("msg_id"), metadata.get("decodekit"))


def kernel() -> Any:
    return getattr(get_ipython(), "kernel", None)
