"""The column beside the views: sliders, stage order, the text to follow and side B."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as w

from decodekit.analysis.stable import Span
from decodekit.config.options import OPTIONS
from decodekit.stages import stage_label
from decodekit_widgets.controls.group import Group, css_name
from decodekit_widgets.controls.header import MODELS, preset_options
from decodekit_widgets.controls.sliders import Sliders
from decodekit_widgets.panel import Board, Panel, hint, set_class, styled
from decodekit_widgets.session.form import Form
from decodekit_widgets.session.knobs import SLIDERS
from decodekit_widgets.session.session import Session
from decodekit_widgets.state.source import ModelSource
from decodekit_widgets.state.state import COMPARE, LOW_PRECISION, SAME
from decodekit_widgets.views.labels import CONTROLS
from decodekit_widgets.views.markup import render


class Sidebar(Group):
    def __init__(self, session: Session, board: Board, tag: str, live: bool) -> None:
        super().__init__(session)
        self.sliders, self.legend, self._tag = Sliders(session, live), Panel(board, "legend"), tag
        self.sliders.beam.children += self._follow()
        self.sliders.more.children += (self._look_ahead(),)
        more = w.ToggleButton(tooltip="Show the other stages.")
        self.add("more", styled(more, "dk-more"), lambda on: session.rearrange(unfolded=on))
        self._b = self._side_b()
        extras = styled(w.Box([self.legend, self._order()]), "dk-group")
        parts = [self._b, self.sliders.beam, self.sliders.own, self.sliders.main, extras]
        rules = Panel(board, "help")
        rules.html = render("help", names=CONTROLS)
        self.box = styled(w.VBox([*parts, more, self.sliders.more, rules]), "dk-side")
        self.draw_bands({})

    def draw(self, form: Form) -> None:
        self.sliders.draw(form)
        state, side_b = form.state, form.state.side_b
        set_class(self._b, "dk-hidden", form.tab != COMPARE)
        self.put("more", form.unfolded)
        self.widgets["more"].description = (
            "Fewer settings ▴" if form.unfolded else "More settings ▾"
        )
        self.put("look_ahead", self.session.looks_ahead)
        has_stages, box = bool(form.settings.stages), self.widgets["look_ahead"]
        box.description = "look ahead" + " (not with your own stage)" * has_stages
        box.disabled = has_stages or not self.session.worker.threads
        self.put("follow", state.follow)
        self.put("follow_ends", state.follow_ends)
        named = (name for name, source in form.models.items() if source == ModelSource.named(name))
        models = dict.fromkeys([SAME, LOW_PRECISION, *MODELS, *named, side_b.model])
        self.put("model_b", side_b.model, tuple(models))
        self.put("preset_b", side_b.preset or "", ((SAME, SAME), *preset_options(None)))
        self.put("changes_b", side_b.changes)
        self.put("pin", side_b.pinned is not None)
        if form.plan:
            self._draw_order([stage.name for stage in form.plan.stages])

    def draw_bands(self, spans: Mapping[str, Span]) -> None:
        bands = []
        tracks = SLIDERS | self.sliders.own_tracks
        for name, (low, high) in ((name, span) for name, span in spans.items() if name in tracks):
            track = tracks[name]
            size = (track.high - track.low) / 100
            if low <= track.high and high >= track.low:  # a typed value can lie beyond the track
                bands.append(
                    (
                        css_name(name),
                        max(low - track.low, 0) / size,
                        max(track.high - high, 0) / size,
                    )
                )
        helps = {name: OPTIONS[name].help for name in CONTROLS}
        self.legend.html = render("legend", tag=self._tag, bands=bands, spans=spans, helps=helps)

    def _draw_order(self, stages: list[str]) -> None:
        names = [name for name in stages if name not in ("greedy", "log_softmax")]
        chosen, options = self.widgets["order"].value, tuple((stage_label(n), n) for n in names)
        self.put("order", chosen if chosen in names else next(iter(names), None), options)

    def _follow(self) -> tuple[w.DOMWidget, ...]:
        def change(name: str, value: Any) -> None:
            self.session.change(lambda state: replace(state, **{name: value}))

        text = w.Text(
            description="follow",
            placeholder="a continuation",
            **hint("Where did the search lose this text? Press Enter."),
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
            **hint("While idle, work out the sliders' next notches. It needs threads."),
        )
        return self.add("look_ahead", box, lambda on: self.session.rearrange(look_ahead=on))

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
            self.set({"order": None})
        elif at is not None and 0 <= at + shift < len(names):
            names.insert(at + shift, names.pop(at))
            self.set({"order": names})

    def _side_b(self) -> w.Box:
        def change(**values: Any) -> None:
            self.session.change(lambda state: state.with_side_b(**values))

        def pin(on: bool) -> None:
            self.session.change(lambda state: state.with_pin(on))

        model = w.Dropdown(
            description="B's model",
            **hint("It must share A's vocabulary."),
        )
        preset = w.Dropdown(
            description="B's preset",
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
