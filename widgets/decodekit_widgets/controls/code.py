"""Copy as code, and Write settings."""

from typing import Any

import ipywidgets as w

from decodekit.engines.snippets import CAVEAT, ENGINES
from decodekit_widgets.controls.group import Group
from decodekit_widgets.controls.settings_file import SettingsFile
from decodekit_widgets.panel import Board, Panel, hint, row, styled
from decodekit_widgets.session.code import caveat, repeating_call
from decodekit_widgets.session.session import Session
from decodekit_widgets.views.markup import render


class CodeBar(Group):
    def __init__(self, session: Session, board: Board) -> None:
        super().__init__(session)
        self.panel = Panel(board, "code", "dk-grow")
        self._inputs: tuple[Any, ...] = ()
        menu = w.Dropdown(description="for", options=ENGINES, **hint("The engine to write it for."))
        self.add("engine", styled(menu, "dk-top"), lambda _: self.draw())
        self.file = SettingsFile(session, board)
        self.box = w.VBox([row(self.panel, menu), self.file.box])

    def draw(self) -> None:
        shown, engine = self.session.shown, self.widgets["engine"].value
        inputs = (shown.state, shown.scene and shown.scene.comparison, engine, caveat(shown))
        if shown.scene and self._inputs != inputs:
            self._inputs, code = inputs, repeating_call(shown, engine)
            caveats = sum(line.startswith(CAVEAT) for line in code.split("\n"))
            self.panel.html = render("code", code=code, caveats=caveats)
            self.file.follow(engine, shown.scene.trace.settings.preset)
            self.file.forget()
