"""A control for each setting."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import ipywidgets as w

from decodekit.config.no_effect import inert_settings
from decodekit.config.options import OPTIONS, Slider
from decodekit.config.plan import Plan, switched_on
from decodekit.config.settings import Settings
from decodekit.stages import STAGES
from decodekit_widgets.controls.group import Emit, Group
from decodekit_widgets.keywords import read_keywords, write_keywords
from decodekit_widgets.panel import set_class, styled
from decodekit_widgets.session.request import NEW_TOKENS

Menu = tuple[str, dict[str, dict[str, Any]]]  # a label, and the settings behind each choice

_MENUS: dict[str, Menu] = {
    "early_stopping": (
        "stop early",
        {
            "when unlikely": {"early_stopping": False},
            "at once": {"early_stopping": True},
            "never": {"early_stopping": "never"},
        },
    ),
    "stochastic_beams": (
        "search",
        {
            "best first": {"do_sample": False, "stochastic_beams": False},
            "beam sampling": {"do_sample": True, "stochastic_beams": False},
            "stochastic": {"do_sample": True, "stochastic_beams": True},
        },
    ),
    "do_sample": ("search", {"sample": {"do_sample": True}, "greedy": {"do_sample": False}}),
    "penalize_prompt": (
        "penalise",
        {
            "each stage's way": {"penalize_prompt": None},
            "prompt and output": {"penalize_prompt": True},
            "output only": {"penalize_prompt": False},
        },
    ),
    "mirostat": ("Mirostat", {"off": {"mirostat": 0}, "v2": {"mirostat": 2}}),
}
CONTROLS = {n: spec for n, option in OPTIONS.items() if (spec := option.slider or _MENUS.get(n))}
_BEAM = ("num_beams", "length_penalty", "early_stopping", "stochastic_beams")
_MAIN = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "no_repeat_ngram_size", "max_new_tokens"),
)
_MORE = tuple(name for name in CONTROLS if name not in (*_BEAM, *_MAIN))
_SAMPLING_ONLY = ("do_sample", "num_return_sequences", "mirostat", "mirostat_tau", "mirostat_eta")
_NO_BAND = ("max_new_tokens", "num_return_sequences", "num_beams")
_ELSEWHERE = ("seed", "order", "stages", "forced_token_ids", "max_length")


class Sliders(Group):
    def __init__(self, emit: Emit, live: bool) -> None:
        super().__init__(emit)
        self._typed: dict[str, Any] = {}
        self.beam, self.main, self.more = (
            styled(w.Box([self._control(name, live) for name in names]), "dk-group")
            for names in (_BEAM, _MAIN, _MORE)
        )
        typed = w.Text(
            description="others",
            placeholder='stop_strings=["."]',
            tooltip="Any setting that has no control, as keyword arguments. Press Enter.",
            continuous_update=False,
        )
        self.more.children += (styled(self.add("others", typed, self._type), "dk-full"),)

    def show(self, settings: Settings, plan: Plan | None) -> None:
        """`plan` is None until the model is there, or while the settings clash."""
        beams = settings.has_beams
        filtering = settings.sampling or settings.engine.filters_when_greedy
        idle = {name for name, stage in STAGES.items() if stage.sampling_only and not filtering}
        idle |= set(inert_settings(plan) if plan else ())
        acting = {name for name in OPTIONS if name not in idle and switched_on(settings, name)}
        idle |= {name for name, o in OPTIONS.items() if o.needs and acting.isdisjoint(o.needs)}
        steps = settings.max_new_tokens or (plan.max_steps if plan else NEW_TOKENS)
        values = {name: getattr(settings, name) for name in CONTROLS}
        values |= {"do_sample": settings.replace(temperature=1).sampling, "max_new_tokens": steps}
        self._typed = {
            name: value
            for name, value in settings.given.items()
            if name not in (*CONTROLS, *_ELSEWHERE) and value != OPTIONS[name].default
        }
        with self.showing():
            set_class(self.beam, "dk-hidden", not beams)
            self.widgets["others"].value = write_keywords(self._typed)
            for name, spec in CONTROLS.items():
                widget = self.widgets[name]
                widget.disabled = not settings.engine.has(name) and name != "stochastic_beams"
                set_class(widget, "dk-idle", name in idle or widget.disabled)
                set_class(widget, "dk-hidden", beams and name in _SAMPLING_ONLY)
                if isinstance(spec, Slider) and (beams or name != "num_beams"):
                    _set_slider(widget, spec, values[name] or 0)
                elif not isinstance(spec, Slider):
                    widget.value = _choice(spec, values)

    def notches(self) -> dict[str, list[float]]:
        """The values of each slider on show whose stable range is worth drawing."""
        groups = [g for g in (self.beam, self.main, self.more) if "dk-hidden" not in g._dom_classes]
        return {
            name: _notches(widget, spec)
            for name, spec in CONTROLS.items()
            if isinstance(spec, Slider)
            and name not in _NO_BAND
            and any((widget := self.widgets[name]) in group.children for group in groups)
            and not {"dk-idle", "dk-hidden"} & set(widget._dom_classes)
        }

    def _control(self, name: str, live: bool) -> w.DOMWidget:
        spec, tooltip = CONTROLS[name], OPTIONS[name].help
        if not isinstance(spec, Slider):
            menu = w.Dropdown(description=spec[0], options=list(spec[1]), tooltip=tooltip)
            return self.add(name, menu, lambda choice: self.set(**spec[1][choice]))
        whole = isinstance(spec.step, int)
        slider = (w.IntSlider if whole else w.FloatSlider)(
            description=spec.label,
            min=spec.low,
            max=spec.high,
            step=spec.step,
            readout_format="d" if whole else f".{len(str(spec.step).partition('.')[2])}f",
            tooltip=tooltip,
            continuous_update=live,
        )
        return self.add(name, slider, partial(self._slide, name))

    def _slide(self, name: str, value: float) -> None:
        off = OPTIONS[name].default is None and value == 0  # a slider has no other place for None
        self.set(**{name: None if off else round(value, 10)})

    def _type(self, text: str) -> None:
        self.emit(lambda request: request.with_settings(read_keywords(text), unset=self._typed))


def _set_slider(widget: w.DOMWidget, spec: Slider, value: float) -> None:
    """A value from code may lie beyond the track, which then grows to hold it."""
    widget.min, widget.max = min(widget.min, value), max(widget.max, value)
    widget.value = value


def _choice(menu: Menu, values: Mapping[str, Any]) -> str:
    fits = (label for label, sets in menu[1].items() if all(values[n] == sets[n] for n in sets))
    return next(fits, next(iter(menu[1])))


def _notches(widget: w.DOMWidget, spec: Slider) -> list[float]:
    count = round((widget.max - widget.min) / spec.step)
    stride = spec.step * (1 + count // 256)  # a track that has grown has far too many
    return [
        round(widget.min + i * stride, 10) for i in range(round(count * spec.step / stride) + 1)
    ]
