"""A control for each setting."""

from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as w

from decodekit.config.options import OPTIONS, Slider
from decodekit_widgets.controls.exact import Track
from decodekit_widgets.controls.group import Group, css_name
from decodekit_widgets.panel import hint, set_class, styled
from decodekit_widgets.session.form import Form
from decodekit_widgets.session.gestures import type_into
from decodekit_widgets.session.knobs import BEAM, MAIN, MORE, OTHERS, slid
from decodekit_widgets.session.session import Session
from decodekit_widgets.state.rules import RULES
from decodekit_widgets.views.labels import CONTROLS, Menu

_EXAMPLES = {
    "": "",
    "json_schema": 'Paste a JSON schema, such as {"type": "boolean"}',
    "regex": r"The whole text must match, such as (Yes|No)\.",
}


class Sliders(Group):
    def __init__(self, session: Session, live: bool) -> None:
        super().__init__(session)
        self._cells: dict[str, w.DOMWidget] = {}  # each control with its label and its box
        self._boxes: dict[str, str] = {}  # setting -> the name of the box that takes its text
        # Each widget would otherwise bring two more, which the browser has to start one by one.
        self._layout, self._style = w.Layout(), w.Text.style.klass()
        self._live, self.own = live, styled(w.Box(), "dk-group dk-hidden")
        self.own_tracks: dict[str, Slider] = {}  # of the user's stages, as they were first drawn
        self._own_drawn: tuple[list[Any], ...] = ([], [])
        self.beam, self.main, self.more = (
            styled(
                w.Box([self._control(n, CONTROLS[n], OPTIONS[n].help) for n in names]), "dk-group"
            )
            for names in (BEAM, MAIN, MORE)
        )
        tip = "Any setting that has no control, as keyword arguments. Press Enter."
        others = self._box(
            OTHERS, OTHERS, tip, description=OTHERS, placeholder='stop_strings=["."]'
        )
        self._cells[OTHERS] = styled(w.Box([others], layout=self._layout), "dk-full")
        self.more.children += (self._cells[OTHERS],)
        self.main.children += self._rule(live)

    def draw(self, form: Form) -> None:
        self._draw_own(form)
        set_class(self.beam, "dk-hidden", not form.settings.has_beams)
        set_class(self.more, "dk-hidden", not form.unfolded)
        for name, knob in form.knobs.items():
            self.put(name, knob.value)
            for control in (name, self._boxes.get(name, name)):
                self.widgets[control].disabled = knob.lacking
            set_class(self.widgets[name], "dk-idle", knob.idle)
            set_class(self._cells[name], "dk-hidden", knob.hidden and name not in BEAM)
        for name, box in self._boxes.items():
            self.put(box, form.text(name))
            set_class(self._cells[name], "dk-refused", name in form.drafts)
        for name, cell in self._cells.items():
            set_class(cell, "dk-marked", name in form.marked)
        self.put("output", form.state.rule)
        self.put("rule", form.state.rule_text.text)
        self.widgets["rule"].placeholder = _EXAMPLES[form.state.rule]
        set_class(self._rule_cell, "dk-hidden", not form.state.rule)
        set_class(self._rule_cell, "dk-refused", bool(form.state.rule_text.problem))

    def _draw_own(self, form: Form) -> None:
        """A range that was guessed from a value stays, or the track would change under a drag."""
        sliders = {name: spec for name, spec in form.sliders.items() if name not in CONTROLS}
        classes = [getattr(stage.function, "kind", None) for stage in form.settings.stages]
        if (list(sliders), classes) == self._own_drawn:
            return
        self._own_drawn, old = (list(sliders), classes), self.own.children
        for name in self.own_tracks:
            del self._cells[name]
            self._drawn.pop(name, None)
            del self.widgets[name], self.widgets[self._boxes.pop(name)]
            self._drawn.pop(f"{name}_text", None)
        tip = "A number of your own stage."
        self.own.children = [self._control(name, spec, tip) for name, spec in sliders.items()]
        self.own_tracks = sliders
        set_class(self.own, "dk-hidden", not sliders)
        for cell in old:
            for widget in (*cell.children, cell):
                widget.close()

    def _control(self, name: str, spec: Slider | Menu, tooltip: str) -> w.DOMWidget:
        if isinstance(spec, Slider):
            slider = Track(spec, **hint(tooltip), continuous_update=self._live, layout=self._layout)
            self.add(name, slider, lambda value: self.set(slid(name, value), css_name(name)))
            tip = f"Type any value for {spec.label}, then Enter."
            parts = [slider, self._box(name, f"{name}_text", tip)]
            cell = styled(w.Box(parts, layout=self._layout), "dk-slider")
        else:
            menu = w.Dropdown(description=spec[0], options=list(spec[1]), **hint(tooltip))
            cell = self.add(name, menu, lambda choice: self.set(spec[1][choice]))
        self._cells[name] = cell
        return cell

    def _box(self, name: str, control: str, tooltip: str, **options: str) -> w.Text:
        """A slider's own readout would round, clamp or misread what is typed, and say nothing."""
        shared = {"layout": self._layout, "style": self._style}
        box = w.Text(**hint(tooltip), continuous_update=False, **shared, **options)
        self._boxes[name] = control
        return self.add(control, box, partial(type_into, self.session, name))

    def _rule(self, live: bool) -> tuple[w.DOMWidget, ...]:
        change, tip = self.session.change, "Allow only tokens that fit a schema or a pattern."
        options = [("any text", ""), *((label, name) for name, label in RULES.items())]
        menu = w.Dropdown(description="output", options=options, **hint(tip))
        area = w.Textarea(rows=4, **hint(tip), continuous_update=live, layout=self._layout)
        self.add("output", menu, lambda rule: change(lambda state: replace(state, rule=rule)))
        self.add("rule", area, lambda text: change(lambda s: s.with_rule_text(text), "rule"))
        self._rule_cell = styled(w.Box([area], layout=self._layout), "dk-full dk-code-box")
        return menu, self._rule_cell
