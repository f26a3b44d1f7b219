"""The panels that draw what is on show, and the small controls that change what is looked at."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ipywidgets as w

from decodekit_widgets.panel import Board, Panel, hint, part, row, set_class, styled
from decodekit_widgets.session.shown import Shown, explain
from decodekit_widgets.views import page
from decodekit_widgets.views.chips import BY_PART, PIVOT, SHADES
from decodekit_widgets.views.effects import prompt_effects
from decodekit_widgets.views.futures import read_ids
from decodekit_widgets.views.lattice import page_of
from decodekit_widgets.views.prompt import prompt_tokens
from decodekit_widgets.views.scene import Scene, Selection
from decodekit_widgets.views.table import DRAWS

_SPECIAL = (PIVOT, *BY_PART)  # shades that not every page can offer


class Views(Board):
    status, overview, detail, origins, tokens, selected = (part() for _ in range(6))
    # Only an explorer draws these.
    forks, effects, offers, code, written, shared, saved_work = (part() for _ in range(7))


class Inspector:
    def __init__(self, shown: Shown) -> None:
        self._shown = shown
        self._drawn: dict[Panel, tuple[Any, ...]] = {}  # what each panel's HTML was made from
        self.board = Views()
        self.on_draw: Callable[[], None] = lambda: None  # for further parts of the board
        self.status, self.overview, self.detail, self.origins, self.tokens, self.forks = (
            Panel(self.board, name)
            for name in ("status", "overview", "detail", "origins", "tokens", "forks")
        )
        self.effects = Panel(self.board, "effects")
        self.shade = w.Dropdown(
            description="shade by",
            options=[(label, name) for name, (label, _) in SHADES.items() if name not in _SPECIAL],
            **hint("What the orange behind each token stands for."),
        )
        self.find = w.Text(
            description="find",
            placeholder="dog, cat, #13",
            **hint("Adds these words to the table. Separate them with commas; #13 is an id."),
        )
        self.draws = w.ToggleButton(
            description=f"Draw {DRAWS:,} times",
            tooltip="Draws from the final distribution, and marks the counts on its bars.",
        )
        if shown.scene and shown.scene.pivots:
            self.shade.options = [(SHADES[PIVOT][0], PIVOT), *self.shade.options]
            self.shade.value, shown.focus = PIVOT, replace(shown.focus, shade=PIVOT)
        for name in ("shade", "find", "draws"):
            control = styled(getattr(self, name), f"dk-c-{name}")
            control.observe(lambda change, name=name: shown.look(**{name: change.new}), "value")
        top = row(styled(self.status, "dk-grow"), self.shade, classes="dk-top-row")
        self.tools = row(self.find, self.draws, classes="dk-tools")
        step = w.VBox([self.tools, self.detail])
        parts = [
            top,
            self.forks,
            self.overview,
            self.effects,
            styled(step, "dk-step"),
            self.origins,
        ]
        self.box = styled(w.VBox(parts), "dk-main")
        shown.listeners.append(self._draw)

    def forget(self) -> None:
        self._drawn = {}

    def receive(self, message: dict[str, str]) -> None:
        """A click that changes only what is looked at."""
        action, _, argument = message.get("act", "").partition(":")
        if action == "zoom":
            self._shown.look(zoom=read_ids(argument))
        elif "pick" in message:
            step, sample, token_id = map(int, message["pick"].split(":"))
            self._shown.look(step=step, sample=sample, token_id=token_id)

    def paint(self, panel: Panel, inputs: tuple[Any, ...], draw: Callable[[], str]) -> None:
        if self._drawn.get(panel) != inputs:
            panel.html = draw()
            self._drawn[panel] = inputs

    def _draw(self) -> None:
        shown = self._shown
        scene, source, selection = shown.scene, shown.table_scene, shown.selection
        status = shown.status
        with self.board.hold_sync():
            if scene and source:
                try:
                    self._draw_scene(scene, source, selection)
                except Exception as error:  # a user's stage runs here when it is replayed
                    status = replace(status, error=explain(error))
            self.status.html = page.status_line(scene, shown.focus, status)
            self.on_draw()

    def _draw_scene(self, scene: Scene, source: Scene, selection: Selection | None) -> None:
        focus = self._shown.focus
        set_class(self.shade, "dk-hidden", scene.beams or bool(scene.comparison or scene.tree))
        set_class(self.draws, "dk-hidden", bool(scene.comparison))
        view = (
            page_of(scene.trace, focus) if scene.beams else (focus.sample, focus.shade, focus.zoom)
        )
        # Experiments add to what is known of a scene while it is on show.
        known = scene.cures(focus), scene.effects(focus) is None
        self.paint(self.overview, (scene, view, known), lambda: page.overview(scene, focus))
        parts = (scene, view, known, focus.step) if scene.shows_parts(focus) else ()
        self.paint(self.effects, parts, lambda: prompt_effects(scene, focus))
        self.board.selected = selection.key if selection else ""
        table = (selection, source.comparison, source.followed, focus.find, focus.draws)
        self.paint(self.detail, table, lambda: page.detail(source, focus, selection))
        faults = [f.prompt_positions for f in scene.findings(focus) or () if f.prompt_positions]
        prompt = (scene.trace.model_name, scene.trace.prompt, faults)
        self.paint(self.tokens, prompt, lambda: prompt_tokens(scene, focus))
        self.paint(self.origins, (scene,), lambda: page.origins(scene.trace))
