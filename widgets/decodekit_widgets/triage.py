"""What `show` returns for a log: the kinds of fault, their replies, and one in the explorer."""

from collections.abc import Callable

import ipywidgets as w
from IPython.display import display

from decodekit.recorders.logs.log import Log
from decodekit.trace import Trace
from decodekit_widgets.display import Displayed, NotebookCell
from decodekit_widgets.explorer import Explorer
from decodekit_widgets.panel import Board, Panel, part
from decodekit_widgets.views import log as views


class Lists(Board):
    kinds, replies, status = (part() for _ in range(3))


class Triage(Displayed):
    """Made by `show`. `explorer` has the reply that is open, if that has any text."""

    _noun = "log"

    def __init__(self, log: Log, explore: Callable[[Trace, NotebookCell], Explorer]) -> None:
        super().__init__(None)
        self.log, self._explore, self._summary = log, explore, log.summary()
        self.kind: str | None = None
        self.index: int | None = None
        self.trace: Trace | None = None
        self._listed: list[int] = []
        self._page, self._board = 0, Lists()
        self._explorers: dict[int, Explorer] = {}  # the open one, and those with work in them
        names = ("kinds", "replies", "status")
        self._assemble(self._board, [Panel(self._board, name) for name in names])
        self._lists = self.widget
        self.widget = w.VBox([self._lists])
        self._choose(next(iter(self._summary.index), None))

    @property
    def explorer(self) -> Explorer | None:
        return None if self.index is None else self._explorers.get(self.index)

    def select(self, index: int) -> None:
        """Open `log[index]`, and list the others of its kind."""
        self.trace = self.log[index]
        self.index = index = int(index) % len(self.log)
        self._list(self.log.rows[index].finding)
        self._page = self._listed.index(index) // views.PAGE
        if self.trace.steps and index not in self._explorers:
            self._explorers[index] = self._explore(self.trace, self._cell)
            self._explorers[index].select(0, self.log.rows[index].choice)
        self.widget.children = [self._lists, *([self.explorer.widget] if self.explorer else [])]
        for other in [i for i, e in self._explorers.items() if i != index and not e.has_work]:
            self._explorers.pop(other).close()
        self._draw()

    def close(self) -> None:
        """Remove the widgets. `log` and `trace` stay readable."""
        for explorer in self._explorers.values():
            explorer.close()
        super().close()

    def _choose(self, kind: str | None) -> None:
        self._list(kind)
        if self._listed:
            self.select(self._listed[0])
        else:
            self._draw()

    def _list(self, kind: str | None) -> None:
        if kind != self.kind or not self._listed:
            self.kind = kind
            self._listed = [i for i, row in enumerate(self.log.rows) if row.finding == kind]

    def _draw(self) -> None:
        board = self._board
        with board.hold_sync():
            board.kinds = views.kinds(self.log, self._summary, self.kind, is_live=True)
            board.replies = views.replies(self.log, self._listed, self._page, self.index)
            board.status = views.opened(self.log, self.index, self.trace)

    def _receive(self, message: dict[str, str], buffers: list[memoryview]) -> None:
        action, _, argument = message.get("act", "").partition(":")
        if action == "kind":
            self._choose(argument or None)
        elif action == "reply":
            self.select(int(argument))
        elif action == "page":
            self._page = int(argument)
            self._draw()

    def _display_snapshot(self) -> None:
        html = views.snapshot(self.log, self._summary, self._tag)
        display({"text/html": str(html), "text/plain": repr(self.log)}, raw=True)
