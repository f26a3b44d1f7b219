"""Which settings have a control, and the state that each control is in."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from decodekit.config.no_effect import inert_settings
from decodekit.config.options import OPTIONS, Slider
from decodekit.config.plan import Plan, switched_on
from decodekit.config.settings import Settings
from decodekit.stages import STAGES
from decodekit_widgets.state.own_stages import own_sliders
from decodekit_widgets.state.rules import RULES
from decodekit_widgets.state.state import FORK, NEW_TOKENS
from decodekit_widgets.views.labels import CONTROLS, Menu

SLIDERS = {name: spec for name, spec in CONTROLS.items() if isinstance(spec, Slider)}
BEAM = ("num_beams", "length_penalty", "early_stopping", "stochastic_beams")
MAIN = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "no_repeat_ngram_size", "max_new_tokens"),
)
MORE = tuple(name for name in CONTROLS if name not in (*BEAM, *MAIN))
OTHERS = "others"  # the box for settings that have no control
SEED = "seed"  # a box with no slider
_SAMPLING_ONLY = ("do_sample", "num_return_sequences", "mirostat", "mirostat_tau", "mirostat_eta")
_NO_BAND = ("max_new_tokens", "num_return_sequences", "num_beams")
_ELSEWHERE = (SEED, "order", "stages", FORK, "max_length", *RULES)


@dataclass(frozen=True)
class Knob:
    value: Any  # a slider's number, or a menu's label
    idle: bool  # it has no effect now
    lacking: bool  # the preset's engine does not have it
    hidden: bool  # it belongs to the other kind of search


def knobs_of(settings: Settings, plan: Plan | None) -> dict[str, Knob]:
    """`plan` is None until the model is there, or while the settings clash."""
    filtering = settings.sampling or settings.engine.filters_when_greedy
    idle = {name for name, stage in STAGES.items() if stage.sampling_only and not filtering}
    idle |= set(inert_settings(plan) if plan else ())
    acting = {name for name in OPTIONS if name not in idle and switched_on(settings, name)}
    idle |= {name for name, o in OPTIONS.items() if o.needs and acting.isdisjoint(o.needs)}
    steps = settings.max_new_tokens or (plan.max_steps if plan else NEW_TOKENS)
    values = {name: getattr(settings, name) for name in CONTROLS}
    values |= {"do_sample": settings.replace(temperature=1).sampling, "max_new_tokens": steps}
    knobs = {}
    for name, spec in CONTROLS.items():
        value = values[name] or 0 if isinstance(spec, Slider) else _choice(spec, values)
        lacking = not settings.engine.has(name) and name != "stochastic_beams"
        hidden = name in (_SAMPLING_ONLY if settings.has_beams else BEAM)
        knobs[name] = Knob(value, name in idle or lacking, lacking, hidden)
    own = settings.own_numbers
    return knobs | {name: Knob(own[name], False, False, False) for name in own_sliders(settings)}


def movable(knobs: Mapping[str, Knob], unfolded: bool) -> list[str]:
    """The sliders that are on show and have an effect."""
    sliders = (name for name in knobs if name in SLIDERS or name not in CONTROLS)
    shown = (name for name in sliders if unfolded or name not in MORE)
    return [name for name in shown if not (knobs[name].idle or knobs[name].hidden)]


def banded(knobs: Mapping[str, Knob], unfolded: bool) -> list[str]:
    """The sliders whose stable range is worth drawing."""
    return [name for name in movable(knobs, unfolded) if name not in _NO_BAND]


def control_of(setting: str) -> str | None:
    return setting if setting in CONTROLS else None if setting in _ELSEWHERE else OTHERS


def others(settings: Settings) -> dict[str, Any]:
    """The arguments that have no control. A neutral one counts if it overrides something."""
    overridden = {*settings.inherited, *settings.engine.defaults}
    return {
        name: value
        for name, value in settings.given.items()
        if control_of(name) == OTHERS and (value != OPTIONS[name].default or name in overridden)
    }


def slid(name: str, value: float) -> dict[str, Any]:
    """The change that a slider's number stands for. A track that starts at 0 has None there."""
    is_off = name in SLIDERS and OPTIONS[name].default is None and value == SLIDERS[name].low == 0
    return {name: None if is_off else value}


def typed(box: str, text: str) -> dict[str, Any]:
    """The change that the text in a number's box stands for."""
    if box == SEED:
        return {SEED: _read_number(SEED, text, whole=True)}
    return slid(
        box,
        _read_number(label_of(box), text, box in SLIDERS and isinstance(SLIDERS[box].step, int)),
    )


def label_of(name: str) -> str:
    return SLIDERS[name].label if name in SLIDERS else name


def notches(spec: Slider) -> list[float]:
    count = round((spec.high - spec.low) / spec.step)
    return [round(spec.low + i * spec.step, 10) for i in range(count + 1)]


def notch_from(spec: Slider, value: float, shift: int) -> float | None:
    """So many notches above or below a value, which may lie between two. None is off the track."""
    side = [notch for notch in notches(spec) if (notch - value) * shift > 0]
    return None if abs(shift) > len(side) else side[shift - 1 if shift > 0 else shift]


def write_number(spec: Slider, value: float) -> str:
    """With the slider's own decimals, or as many as it takes."""
    text = f"{value:.{len(str(spec.step).partition('.')[2])}f}"
    return text if float(text) == value and len(text) < 12 else repr(value)


def _read_number(label: str, text: str, whole: bool) -> float:
    """A comma is a decimal point, except among whole numbers, where it could be either."""
    plain = text.strip().replace("−", "-")
    with suppress(ArithmeticError):
        number = Decimal(plain if whole else plain.replace(",", "."))
        if not whole:
            return float(number)
        if abs(number) < 10**40 and number == int(number):  # a float would round a long seed
            return int(number)
    kind = "a whole number, such as 5" if whole else "a number, such as 0.7"
    raise ValueError(f"{label} needs {kind}, not {text[:40]!r}.")


def _choice(menu: Menu, values: Mapping[str, Any]) -> str:
    fits = (label for label, sets in menu[1].items() if all(values[n] == sets[n] for n in sets))
    return next(fits, next(iter(menu[1])))
