"""Copy as code."""

from typing import Any

import ipywidgets as w

from decodekit.checks.wording import plural
from decodekit.engines.snippets import CAVEAT, ENGINES, snippet
from decodekit_widgets.controls.group import Group
from decodekit_widgets.panel import Board, Panel, hint, styled
from decodekit_widgets.session.session import Session
from decodekit_widgets.views.markup import render


class CodeBar(Group):
    def __init__(self, session: Session, board: Board) -> None:
        super().__init__(session)
        self.panel = Panel(board, "code", "dk-grow")
        self._drawn: tuple[Any, ...] = ()
        menu = w.Dropdown(description="for", options=ENGINES, **hint("The engine to write it for."))
        self.add("engine", styled(menu, "dk-top"), lambda _: self.draw())
        self.box = styled(w.HBox([self.panel, menu]), "dk-row")

    def text(self, engine: str) -> str:
        scene = self.session.shown.scene
        if scene is None:
            raise ValueError("There is no result yet. Call explorer.wait() first.")
        return self._caveat() + snippet(scene.trace, engine)

    def draw(self) -> None:
        with self.session.lock:
            scene, engine = self.session.shown.scene, self.widgets["engine"].value
            key = (self.session.shown.request, engine, self._caveat())
            if scene and self._drawn != key:
                self._drawn, code = key, self.text(engine)
                caveats = sum(line.startswith(CAVEAT) for line in code.split("\n"))
                self.panel.html = render("code", code=code, caveats=caveats)

    def _caveat(self) -> str:
        scene, status = self.session.shown.scene, self.session.shown.status
        if status.stale:
            return f"{CAVEAT}this is for the text on show, which is from before the last change.\n"
        if scene and status.stopped:
            steps = plural(len(scene.trace.steps), "step")
            if any(sequence.finish_reason == "cancelled" for sequence in scene.trace.sequences):
                return f"{CAVEAT}the run was stopped after {steps}. This call runs to the end.\n"
        return ""
