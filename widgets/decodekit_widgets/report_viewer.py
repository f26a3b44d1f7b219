"""What `show` returns for `dk.compare_models`: the figures, and the worst steps in Compare."""

import ipywidgets as w
from IPython.display import display

from decodekit.analysis.compare import Comparison
from decodekit.analysis.fidelity.report import ModelReport
from decodekit.models.base import ModelUnavailable
from decodekit_widgets.display import Displayed
from decodekit_widgets.panel import Board, Panel, part
from decodekit_widgets.viewer import Viewer, viewer_of
from decodekit_widgets.views import report as views


class ReportBoard(Board):
    figures, worst = (part() for _ in range(2))


class ReportViewer(Displayed):
    """Made by `show`. `viewer` has the step that is open."""

    _noun = "report"

    def __init__(self, report: ModelReport, threads: bool) -> None:
        super().__init__(None)
        self.report, self._threads, self._board = report, threads, ReportBoard()
        self.viewer: Viewer | None = None
        self.comparison: Comparison | None = None
        self._assemble(self._board, [Panel(self._board, name) for name in ("figures", "worst")])
        self._tables = self.widget
        self.widget = w.VBox([self._tables])
        self._board.figures, self._board.worst = views.figures(report), views.worst(report)

    def select(self, rank: int) -> None:
        """Open a row of `report.worst()`. The models run along its text again."""
        self._board.worst = views.worst(self.report, rank, "Running both models along this text…")
        try:
            self.comparison = self.report.open(rank)
        except (ValueError, ModelUnavailable) as error:
            self._board.worst = views.worst(self.report, rank, f"⚠ {error}")
            return
        old, self.viewer = self.viewer, viewer_of(self.comparison, None, self._threads, self._cell)
        self.widget.children = [self._tables, self.viewer.widget]
        self._board.worst = views.worst(self.report, rank)
        if old:
            old.close()

    def close(self) -> None:
        if self.viewer:
            self.viewer.close()
        super().close()

    def _receive(self, message: dict[str, str], buffers: list[memoryview]) -> None:
        action, _, argument = message.get("act", "").partition(":")
        if action == "step":
            self.select(int(argument))

    def _display_snapshot(self) -> None:
        html = views.snapshot(self.report, self._tag)
        display({"text/html": str(html), "text/plain": repr(self.report)}, raw=True)
