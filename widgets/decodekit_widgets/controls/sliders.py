"""A control for each setting."""

from functools import partial

import ipywidgets as w

from decodekit.config.options import OPTIONS, Slider
from decodekit_widgets.controls.group import Group
from decodekit_widgets.controls.track import track
from decodekit_widgets.panel import hint, set_class, styled
from decodekit_widgets.session.form import Form
from decodekit_widgets.session.knobs import BEAM, CONTROLS, MAIN, MORE, OTHERS, slid
from decodekit_widgets.session.session import Session


class Sliders(Group):
    def __init__(self, session: Session, live: bool) -> None:
        super().__init__(session)
        self._cells: dict[str, w.DOMWidget] = {}  # each control with its label and its box
        self._boxes: dict[str, w.Text] = {}
        self._marked: tuple[str, ...] = ()
        # Each widget would otherwise bring two more, which the browser has to start one by one.
        self._layout, self._style = w.Layout(), w.Text.style.klass()
        self.beam, self.main, self.more = (
            styled(w.Box([self._control(name, live) for name in names]), "dk-group")
            for names in (BEAM, MAIN, MORE)
        )
        tip = "Any setting that has no control, as keyword arguments. Press Enter."
        others = self._box(
            OTHERS, OTHERS, tip, description=OTHERS, placeholder='stop_strings=["."]'
        )
        self._cells[OTHERS] = styled(others, "dk-full")
        self.more.children += (others,)

    def show(self, form: Form) -> None:
        set_class(self.beam, "dk-hidden", not form.settings.has_beams)
        set_class(self.more, "dk-hidden", not form.unfolded)
        with self.showing():
            for name, knob in form.knobs.items():
                widget = self.widgets[name]
                widget.value = knob.value
                widget.disabled = self._boxes.get(name, widget).disabled = knob.lacking
                set_class(widget, "dk-idle", knob.idle)
                set_class(self._cells[name], "dk-hidden", knob.hidden and name not in BEAM)
            for name, box in self._boxes.items():
                box.value = form.text(name)
                set_class(box, "dk-refused", name in form.drafts)
        for name, cell in self._cells.items():
            set_class(cell, "dk-marked", name in form.marked)
        if form.marked and form.marked != self._marked:  # the focus scrolls it into view
            first = self._boxes.get(form.marked[0], self._cells[form.marked[0]])
            if hasattr(first, "focus"):  # ipywidgets 7 cannot move it
                first.focus()
        self._marked = form.marked

    def _control(self, name: str, live: bool) -> w.DOMWidget:
        spec, tooltip = CONTROLS[name], OPTIONS[name].help
        if isinstance(spec, Slider):
            slider = track(spec, **hint(tooltip), continuous_update=live)
            self.add(name, slider, lambda value: self.set(**slid(name, round(value, 10))))
            tip = f"Type any value for {spec.label}, then Enter."
            parts = [slider, self._box(name, f"{name}_text", tip)]
            cell = styled(w.Box(parts, layout=self._layout), "dk-slider")
        else:
            menu = w.Dropdown(description=spec[0], options=list(spec[1]), **hint(tooltip))
            cell = self.add(name, menu, lambda choice: self.set(**spec[1][choice]))
        self._cells[name] = cell
        return cell

    def _box(self, name: str, control: str, tooltip: str, **options: str) -> w.Text:
        """A slider's own readout would round, clamp or misread what is typed, and say nothing."""
        shared = {"layout": self._layout, "style": self._style}
        box = w.Text(**hint(tooltip), continuous_update=False, **shared, **options)
        self._boxes[name] = self.add(control, box, partial(self.session.type, name))
        return box
