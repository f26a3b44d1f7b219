"""A control for each setting."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import ipywidgets as w

from decodekit.config.no_effect import inert_settings
from decodekit.config.options import OPTIONS
from decodekit.config.plan import Plan
from decodekit.config.settings import Settings
from decodekit.stages import STAGES
from decodekit_widgets.controls.group import Emit, Group
from decodekit_widgets.keywords import read_keywords, write_keywords
from decodekit_widgets.panel import set_class, styled
from decodekit_widgets.session.request import NEW_TOKENS


@dataclass(frozen=True)
class Slider:
    label: str
    low: float
    high: float
    step: float  # an int makes a slider of whole numbers
    digits: int = 2


Menu = tuple[str, dict[str, dict[str, Any]]]  # a label, and the settings behind each choice

_BEAM: dict[str, Slider | Menu] = {
    "num_beams": Slider("width", 2, 12, 1),
    "length_penalty": Slider("length penalty", -2, 3, 0.1, 1),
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
}
_MAIN: dict[str, Slider | Menu] = {
    "do_sample": ("search", {"sample": {"do_sample": True}, "greedy": {"do_sample": False}}),
    "temperature": Slider("temperature", 0, 2, 0.05),
    "top_k": Slider("top-k", 0, 100, 1),
    "top_p": Slider("top-p", 0.01, 1, 0.01),
    "min_p": Slider("min-p", 0, 0.5, 0.01),
    "repetition_penalty": Slider("repetition penalty", 1, 2, 0.02),
    "no_repeat_ngram_size": Slider("no-repeat n-gram", 0, 8, 1),
    "max_new_tokens": Slider("new tokens", 1, 200, 1),
}
_MORE: dict[str, Slider | Menu] = {
    "num_return_sequences": Slider("samples", 1, 16, 1),
    "min_new_tokens": Slider("min new tokens", 0, 64, 1),
    "frequency_penalty": Slider("frequency penalty", -1, 2, 0.05),
    "presence_penalty": Slider("presence penalty", -1, 2, 0.05),
    "repeat_last_n": Slider("penalty window", -1, 128, 1),
    "penalize_prompt": (
        "penalise",
        {
            "each stage's way": {"penalize_prompt": None},
            "prompt and output": {"penalize_prompt": True},
            "output only": {"penalize_prompt": False},
        },
    ),
    "typical_p": Slider("typical", 0.02, 1, 0.02),
    "epsilon_cutoff": Slider("epsilon", 0, 0.02, 0.0005, 4),
    "eta_cutoff": Slider("eta", 0, 0.02, 0.0005, 4),
    "top_h": Slider("top-h", 0, 1, 0.02),
    "top_n_sigma": Slider("top-n-sigma", 0, 4, 0.1, 1),
    "xtc_probability": Slider("XTC probability", 0, 1, 0.05),
    "xtc_threshold": Slider("XTC threshold", 0, 0.5, 0.01),
    "dry_multiplier": Slider("DRY multiplier", 0, 3, 0.1, 1),
    "dry_base": Slider("DRY base", 1, 4, 0.05),
    "dry_allowed_length": Slider("DRY allowed length", 1, 10, 1),
    "dry_penalty_last_n": Slider("DRY window", -1, 128, 1),
    "mirostat": ("Mirostat", {"off": {"mirostat": 0}, "v2": {"mirostat": 2}}),
    "mirostat_tau": Slider("Mirostat τ", 0, 10, 0.25),
    "mirostat_eta": Slider("Mirostat η", 0, 1, 0.02),
}
CONTROLS = _BEAM | _MAIN | _MORE
_SAMPLING_ONLY = ("do_sample", "num_return_sequences", "mirostat", "mirostat_tau", "mirostat_eta")
_NEEDS = (  # the switch that a stage's options wait for
    {"xtc_threshold": "xtc_probability"}
    | dict.fromkeys(["dry_base", "dry_allowed_length", "dry_penalty_last_n"], "dry_multiplier")
    | dict.fromkeys(["mirostat_tau", "mirostat_eta"], "mirostat")
)
_NO_BAND = ("max_new_tokens", "num_return_sequences", "num_beams")
_ELSEWHERE = ("seed", "order", "stages", "forced_token_ids", "max_length")


class Sliders(Group):
    def __init__(self, emit: Emit, live: bool) -> None:
        super().__init__(emit)
        self._typed: dict[str, Any] = {}
        self.beam, self.main, self.more = (
            styled(w.Box([self._control(*item, live) for item in specs.items()]), "dk-group")
            for specs in (_BEAM, _MAIN, _MORE)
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
        beams = settings.num_beams > 1
        filtering = settings.sampling or settings.engine.filters_when_greedy
        idle = {name for name, stage in STAGES.items() if stage.sampling_only and not filtering}
        idle |= set(inert_settings(plan) if plan else ())
        idle |= {name for name, on in _NEEDS.items() if on in idle or not getattr(settings, on)}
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

    def _control(self, name: str, spec: Slider | Menu, live: bool) -> w.DOMWidget:
        tooltip = OPTIONS[name].help
        if not isinstance(spec, Slider):
            menu = w.Dropdown(description=spec[0], options=list(spec[1]), tooltip=tooltip)
            return self.add(name, menu, lambda choice: self.set(**spec[1][choice]))
        whole = isinstance(spec.step, int)
        slider = (w.IntSlider if whole else w.FloatSlider)(
            description=spec.label,
            min=spec.low,
            max=spec.high,
            step=spec.step,
            readout_format="d" if whole else f".{spec.digits}f",
            tooltip=tooltip,
            continuous_update=live,
        )
        return self.add(name, slider, partial(self._slide, name))

    def _slide(self, name: str, value: float) -> None:
        off = name == "top_h" and value == 0  # its slider has no other place for None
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
