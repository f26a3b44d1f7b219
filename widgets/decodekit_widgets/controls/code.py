"""Copy as code."""

import ipywidgets as w

from decodekit.trace import Trace
from decodekit_widgets.controls.group import Emit, Group
from decodekit_widgets.panel import Panel, styled
from decodekit_widgets.snippets import CAVEAT, ENGINES, snippet
from decodekit_widgets.views.markup import render


class CodeBar(Group):
    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self.trace: Trace | None = None
        self.panel = Panel()
        menu = w.Dropdown(description="for", options=ENGINES, tooltip="The engine to write it for.")
        row = [
            styled(self.panel, "dk-grow"),
            styled(self.add("engine", menu, lambda _: self._draw()), "dk-top"),
        ]
        self.box = styled(w.HBox(row), "dk-row")

    def show(self, trace: Trace) -> None:
        self.trace = trace
        self._draw()

    def text(self, engine: str) -> str:
        if self.trace is None:
            raise ValueError("There is no result yet. Call explorer.wait() first.")
        return snippet(self.trace, engine)

    def _draw(self) -> None:
        if self.trace:
            code = self.text(self.widgets["engine"].value)
            caveats = sum(line.startswith(CAVEAT) for line in code.split("\n"))
            self.panel.html = render("code", code=code, caveats=caveats)
