"""The column beside the views: sliders, stage order, the text to follow and side B."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as w

from decodekit.analysis.stable import Span
from decodekit.config.options import OPTIONS
from decodekit.config.plan import Plan
from decodekit.config.settings import Settings
from decodekit.stages import stage_label
from decodekit_widgets.controls.group import Emit, Group
from decodekit_widgets.controls.header import MODELS, PRESET_OPTIONS
from decodekit_widgets.controls.sliders import CONTROLS, Sliders
from decodekit_widgets.panel import Panel, set_class, styled
from decodekit_widgets.session.request import LOW_PRECISION, SAME, Request
from decodekit_widgets.views.markup import render


class Sidebar(Group):
    def __init__(self, emit: Emit, tag: str, live: bool) -> None:
        super().__init__(emit)
        self.sliders, self.legend, self._tag = Sliders(emit, live), Panel(), tag
        self.bands: Mapping[str, Span] = {}
        follow = w.Text(
            description="follow",
            placeholder="a continuation",
            tooltip="Where did the search lose this text? Mind its leading space. Press Enter.",
            continuous_update=False,
        )
        self.sliders.beam.children += (self.add("follow", follow, self._follow),)
        more = w.ToggleButton(description="More settings ▾", tooltip="Show the other stages.")
        self.add("more", styled(more, "dk-more"), self._fold)
        styled(self.sliders.more, "dk-hidden")
        self._versus = self._side_b()
        extras = styled(w.Box([self.legend, self._order()]), "dk-group")
        parts = [self._versus, self.sliders.beam, self.sliders.main, extras]
        self.box = styled(w.VBox([*parts, more, self.sliders.more]), "dk-side")
        self.show_bands({})

    def show(self, request: Request, settings: Settings, plan: Plan | None) -> None:
        self.sliders.show(settings, plan)
        order, side_b = self.widgets["order"], request.side_b
        with self.showing():
            set_class(self._versus, "dk-hidden", not request.comparing)
            self.widgets["follow"].value = request.follow
            self.widgets["changes_b"].value = side_b.changes
            self.widgets["preset_b"].value = side_b.preset or ""
            if plan:
                names = [s.name for s in plan.stages if s.name not in ("greedy", "log_softmax")]
                options, chosen = tuple((stage_label(name), name) for name in names), order.value
                if options != tuple(order.options):
                    order.options = options
                    order.value = chosen if chosen in names else next(iter(names), None)

    def show_bands(self, spans: Mapping[str, Span]) -> None:
        self.bands, bands = spans, []
        for name, (low, high) in spans.items():
            slider = self.sliders.widgets[name]
            size = (slider.max - slider.min) / 100
            bands.append((name, (low - slider.min) / size, (slider.max - high) / size))
        helps = {name: OPTIONS[name].help for name in CONTROLS}
        self.legend.html = render("legend", tag=self._tag, bands=bands, spans=spans, helps=helps)

    def _follow(self, text: str) -> None:
        self.emit(lambda request: replace(request, follow=text))

    def _fold(self, shown: bool) -> None:
        set_class(self.sliders.more, "dk-hidden", not shown)
        self.widgets["more"].description = "Fewer settings ▴" if shown else "More settings ▾"
        self.set()  # the sliders that appeared want their bands

    def _order(self) -> w.Box:
        order = w.Select(description="stage order", rows=4, tooltip="The active stages, in order.")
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
            self.emit(lambda request: replace(request, side_b=replace(request.side_b, **values)))

        def pin(on: bool) -> None:
            self.emit(lambda request: request.with_pin(on))

        model = w.Dropdown(
            description="B's model",
            options=[SAME, LOW_PRECISION, *MODELS],
            tooltip="It must share A's vocabulary.",
        )
        preset = w.Dropdown(
            description="B's preset",
            options=[(SAME, SAME), *PRESET_OPTIONS],
            tooltip="A's settings, in this engine's order and with its defaults for the rest.",
        )
        changes = w.Text(
            description="B changes",
            placeholder="top_p=0.5",
            tooltip="Where B differs from A, as keyword arguments. Press Enter.",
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
