"""The column beside the views: sliders, stage order, the text to follow and side B."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as w

from decodekit.analysis.stable import Span
from decodekit.config.options import OPTIONS
from decodekit.stages import stage_label
from decodekit_widgets.controls.group import Group
from decodekit_widgets.controls.header import MODELS, PRESET_OPTIONS
from decodekit_widgets.controls.sliders import Sliders
from decodekit_widgets.panel import Panel, hint, set_class, styled
from decodekit_widgets.session.form import Form
from decodekit_widgets.session.knobs import CONTROLS, SLIDERS
from decodekit_widgets.session.request import COMPARE, LOW_PRECISION, SAME
from decodekit_widgets.session.session import Session
from decodekit_widgets.views.markup import render


class Sidebar(Group):
    def __init__(self, session: Session, tag: str, live: bool) -> None:
        super().__init__(session)
        self.sliders, self.legend, self._tag = Sliders(session, live), Panel(), tag
        self.sliders.beam.children += self._follow()
        self.sliders.more.children += (self._look_ahead(),)
        more = w.ToggleButton(tooltip="Show the other stages.")
        self.add("more", styled(more, "dk-more"), session.unfold)
        self._lenses = {COMPARE: self._side_b()}  # the controls that one tab has to itself
        extras = styled(w.Box([self.legend, self._order()]), "dk-group")
        parts = [*self._lenses.values(), self.sliders.beam, self.sliders.main, extras]
        rules = Panel()
        rules.html = render("help", names=CONTROLS)
        self.box = styled(w.VBox([*parts, more, self.sliders.more, rules]), "dk-side")
        self.show_bands({})

    def show(self, form: Form) -> None:
        self.sliders.show(form)
        ui, request, side_b = self.widgets, form.request, form.request.side_b
        for tab, box in self._lenses.items():
            set_class(box, "dk-hidden", tab != form.tab)
        with self.showing():
            ui["more"].value = form.unfolded
            ui["more"].description = "Fewer settings ▴" if form.unfolded else "More settings ▾"
            ui["look_ahead"].value = self.session.looks_ahead
            ui["follow"].value, ui["follow_ends"].value = request.follow, request.follow_ends
            ui["model_b"].value, ui["preset_b"].value = side_b.model, side_b.preset or ""
            ui["changes_b"].value, ui["pin"].value = side_b.changes, side_b.pinned is not None
            if form.plan:
                self._show_order([stage.name for stage in form.plan.stages])

    def show_bands(self, spans: Mapping[str, Span]) -> None:
        bands = []
        for name, (low, high) in spans.items():
            track = SLIDERS[name]
            size = (track.high - track.low) / 100
            if low <= track.high and high >= track.low:  # a typed value can lie beyond the track
                bands.append(
                    (name, max(low - track.low, 0) / size, max(track.high - high, 0) / size)
                )
        helps = {name: OPTIONS[name].help for name in CONTROLS}
        self.legend.html = render("legend", tag=self._tag, bands=bands, spans=spans, helps=helps)

    def _show_order(self, stages: list[str]) -> None:
        order, names = (
            self.widgets["order"],
            [n for n in stages if n not in ("greedy", "log_softmax")],
        )
        options, chosen = tuple((stage_label(name), name) for name in names), order.value
        if options != tuple(order.options):
            order.options = options
            order.index = None  # or ipywidgets 7 would not draw the choice again
            order.value = chosen if chosen in names else next(iter(names), None)

    def _follow(self) -> tuple[w.DOMWidget, ...]:
        def change(name: str, value: Any) -> None:
            self.session.change(lambda request: replace(request, **{name: value}))

        text = w.Text(
            description="follow",
            placeholder="a continuation",
            **hint("Where did the search lose this text? Mind its leading space. Press Enter."),
            continuous_update=False,
        )
        ends = w.Checkbox(
            description="and it ends there",
            indent=False,
            **hint("Ask about this text and then EOS, not about any text that starts with it."),
        )
        controls = {"follow": text, "follow_ends": ends}
        return tuple(self.add(name, c, partial(change, name)) for name, c in controls.items())

    def _look_ahead(self) -> w.DOMWidget:
        box = w.Checkbox(
            description="look ahead",
            indent=False,
            disabled=not self.session.worker.threads,
            **hint("While idle, work out the sliders' next notches. It needs threads."),
        )
        return self.add("look_ahead", box, self.session.allow_look_ahead)

    def _order(self) -> w.Box:
        order = w.Select(description="stage order", rows=4, **hint("The active stages, in order."))
        self.add("order", order, lambda _: None)
        buttons = [
            self.add(name, w.Button(description=label, tooltip=tip), partial(self._move, shift))
            for name, label, tip, shift in (
                ("earlier", "↑", "Run the selected stage earlier.", -1),
                ("later", "↓", "Run the selected stage later.", 1),
                ("reset_order", "↺", "Go back to the engine's order.", 0),
            )
        ]
        return styled(w.HBox([order, w.VBox(buttons)]), "dk-order")

    def _move(self, shift: int, _: None) -> None:
        order = self.widgets["order"]
        names, at = [name for _, name in order.options], order.index
        if not shift:
            self.set(order=None)
        elif at is not None and 0 <= at + shift < len(names):
            names.insert(at + shift, names.pop(at))
            self.set(order=names)

    def _side_b(self) -> w.Box:
        def change(**values: Any) -> None:
            self.session.change(lambda request: request.with_side_b(**values))

        def pin(on: bool) -> None:
            self.session.change(lambda request: request.with_pin(on))

        model = w.Dropdown(
            description="B's model",
            options=[SAME, LOW_PRECISION, *MODELS],
            **hint("It must share A's vocabulary."),
        )
        preset = w.Dropdown(
            description="B's preset",
            options=[(SAME, SAME), *PRESET_OPTIONS],
            **hint("A's settings, in this engine's order and with its defaults for the rest."),
        )
        changes = w.Text(
            description="B changes",
            placeholder="top_p=0.5",
            **hint("Where B differs from A, as keyword arguments. Press Enter."),
            continuous_update=False,
        )
        button = w.ToggleButton(
            description="Pin the sliders as B", tooltip="Then move a slider, which changes only A."
        )
        controls = [
            self.add("model_b", model, lambda value: change(model=value)),
            self.add("preset_b", preset, lambda value: change(preset=value or None)),
            self.add("changes_b", changes, lambda value: change(changes=value)),
            self.add("pin", button, pin),
        ]
        return styled(w.Box(controls), "dk-group dk-side-b")
