"""The panels that show a scene, and the small controls that change what is looked at."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from threading import RLock
from typing import Any

import ipywidgets as w

from decodekit.config.plan import Plan
from decodekit.loop import Run
from decodekit_widgets.panel import Panel, StyledPanel, set_class, styled
from decodekit_widgets.views import page
from decodekit_widgets.views.beams import page_of
from decodekit_widgets.views.chips import SHADES
from decodekit_widgets.views.markup import render
from decodekit_widgets.views.scene import Focus, Scene, Selection, locate
from decodekit_widgets.views.table import DRAWS


def explain(error: Exception) -> str:
    """The library's own errors are sentences. Anything else also needs its type."""
    return str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"


class Inspector:
    def __init__(self, on_action: Callable[[str, int], None] | None = None) -> None:
        self.lock = RLock()
        self.scene: Scene | None = None
        self.focus = Focus()
        self.selection: Selection | None = None  # what the table shows
        self._source: Scene | None = None  # the scene that the selection is in
        self._plan: Plan | None = None
        self._on_action = on_action
        self._drawn: tuple[Any, ...] = ()

        self.status, self.overview, self.detail = StyledPanel(), Panel(), Panel()
        self.origins = Panel()
        self.shade = w.Dropdown(
            description="shade",
            options=[(label, name) for name, label in SHADES.items()],
            tooltip="Deeper orange marks a less likely token, or a more open step.",
        )
        self.find = w.Text(
            description="find",
            placeholder="tokens: dog, cat, #13",
            tooltip="Adds these tokens to the table. Separate them with commas; #13 is an id.",
        )
        self.draws = w.ToggleButton(
            description=f"Draw {DRAWS:,} times",
            tooltip="Draws from the final distribution, and marks the counts on its bars.",
        )
        for name in ("shade", "find", "draws"):
            getattr(self, name).observe(lambda c, name=name: self.look(**{name: c.new}), "value")
        for panel in (self.overview, self.detail):
            panel.on_msg(lambda _, message, __: self._receive(message))
        tools = styled(w.HBox([styled(self.find, "dk-grow"), self.draws, self.shade]), "dk-row")
        self.box = styled(
            w.VBox([self.status, self.overview, self.detail, tools, self.origins]), "dk-main"
        )

    def present(self, scene: Scene, timing: str = "") -> None:
        with self.lock:
            if self.scene and self.scene.beams != scene.beams:
                self.focus = replace(self.focus, sample=0, token_id=None)
            self.scene, self.status.html = scene, page.summary(scene.trace, timing)
            steps = len(scene.trace.steps)
            # Until a run gets as far as the selected step, the table keeps the old text's.
            if self._source is None or scene.trace.finish_reason or steps > self.focus.step:
                self._source, self._plan = scene, None
            self.origins.html = page.origins(scene.trace)
            set_class(self.shade, "dk-hidden", scene.beams or bool(scene.comparison))
            set_class(self.draws, "dk-hidden", bool(scene.comparison))
            self._draw()

    def preview(self, run: Run, model_name: str) -> None:
        """Show the selected step under new settings at once, if its recorded logits still hold."""
        with self.lock:
            source, plan = self._source, run.plan
            if source and not source.comparison:
                old = (source.trace.model_name, source.trace.prompt, source.beams)
                holds = old == (model_name, run.prompt, plan.settings.has_beams)
                self._plan = plan if holds else None
                self._draw()

    def look(self, **changes: Any) -> None:
        with self.lock:
            self.focus = replace(self.focus, **changes)
            if "step" in changes and self._source is not self.scene:
                self._source, self._plan = self.scene, None
            self._draw()

    def report(self, message: str = "", progress: Any = False, error: str = "") -> None:
        """`progress` is a fraction, None where that is unknown, or False for no bar."""
        busy = progress is not False
        self.status.html = render(
            "status", message=message, progress=progress, error=error, busy=busy
        )

    def settings_for(self, action: str, number: int) -> Mapping[str, Any]:
        """What a click on a table row, a branch or a finding asks for. Nothing, if it is stale."""
        scene, selection = self.scene, self.selection
        if selection and action == "fork":
            return {"forced_token_ids": (*selection.step.prefixes[selection.row].output(), number)}
        if scene and action == "branch" and number < len(scene.branches):
            return {"forced_token_ids": list(scene.branches)[number]}
        if scene and scene.findings and action == "try" and number < len(scene.findings):
            return scene.findings[number].suggestion
        return {}

    def forget(self) -> None:
        with self.lock:
            self.scene = self._source = self.selection = self._plan = self._on_action = None
            self._drawn = ()

    def _receive(self, message: dict[str, str]) -> None:
        if "pick" in message:
            step, sample, token_id = map(int, message["pick"].split(":"))
            self.look(step=step, sample=sample, token_id=token_id)
        elif self._on_action:
            action, _, number = message["act"].partition(":")
            self._on_action(action, int(number))

    def _draw(self) -> None:
        scene, source, focus = self.scene, self._source, self.focus
        if scene is None or source is None or not source.trace.steps:
            return
        view = page_of(scene.trace, focus) if scene.beams else (focus.sample, focus.shade)
        selection = locate(source.trace, focus, self._plan)
        table = (
            selection.step,
            selection.row,
            selection.plan,
            source.comparison,
            focus.find,
            focus.draws,
        )
        try:
            with self.overview.hold_sync():
                if self._drawn[:2] != (scene, view):
                    self.overview.html = page.overview(scene, focus)
                self.overview.selected = selection.key
            if self._drawn[2:] != (table,):
                self.detail.html = page.detail(source, focus, selection)
        except Exception as error:  # a user's stage runs here when it is replayed
            self.report(error=explain(error))
        self.selection, self._drawn = selection, (scene, view, table)
