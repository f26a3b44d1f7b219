"""The sliders of a user's own stages, and their classes as they are now defined."""

import math
import sys
from collections.abc import Mapping
from functools import lru_cache

from decodekit.checks.values import Number
from decodekit.config.options import Slider
from decodekit.config.settings import Settings
from decodekit.stages.own.custom import Custom, number_names
from decodekit.stages.own.frozen import Frozen
from decodekit.stages.own.numbers import parameters_of

_NOTCHES, _MOST_NOTCHES = 50, 1000


def own_sliders(settings: Settings) -> dict[str, Slider]:
    """A number that the constructor does not take counts as state, unless it has a range."""
    sliders = {}
    for name, (place, attribute) in number_names(settings.stages).items():
        stage = settings.stages[place]
        if isinstance(stage.function, Frozen):
            kind, numbers = stage.function.kind, dict(stage.numbers)
            taken, stated = parameters_of(kind), getattr(stage.fresh(), "ranges", None)
            stated = stated if isinstance(stated, Mapping) else {}
            if attribute in (*taken, *stated) or taken.keys().isdisjoint(numbers):
                parameter = taken.get(attribute)
                hints = (parameter.annotation, type(parameter.default)) if parameter else ()
                is_whole = isinstance(numbers[attribute], int) and not {float, "float"} & {*hints}
                sliders[name] = _slider(name, numbers[attribute], is_whole, stated.get(attribute))
    return sliders


def _slider(name: str, value: float, is_whole: bool, stated: object) -> Slider:
    if stated is None:
        reach = 1 if 0 < abs(value) < 1 else 10 ** math.ceil(math.log10(max(2 * abs(value), 1)))
        reach = max(reach, 10) if is_whole else reach
        stated = (-reach if value < 0 else 0, reach)
    if not (isinstance(stated, tuple | list) and len(stated) in (2, 3)):
        raise ValueError(f"The range of {name} must be (low, high) or (low, high, step).")
    low, high, *given = (Number()(f"The range of {name}", end) for end in stated)
    if not low < high or (given and not 0 < (high - low) <= given[0] * _MOST_NOTCHES):
        raise ValueError(f"The range of {name} must rise, in at most {_MOST_NOTCHES:,} steps.")
    step = given[0] if given else _round_step((high - low) / _NOTCHES)
    if is_whole and (not given or step == int(step)) and all(isinstance(x, int) for x in stated):
        return Slider(name, int(low), int(high), max(int(step), 1))
    return Slider(name, low, high, float(step))


def _round_step(rough: float) -> float:
    unit = 10.0 ** math.floor(math.log10(rough))
    return round(unit * max(factor for factor in (1, 2, 5) if factor * unit <= rough * 1.001), 12)


def with_latest_classes(settings: Settings) -> Settings:
    """A class that a cell has defined again takes the place of the old one."""
    stages = tuple(
        _as(stage, kind) if (kind := _newer(stage)) else stage for stage in settings.stages
    )
    return settings if stages == settings.stages else settings.replace(stages=stages)


def _newer(stage: Custom) -> object:
    old = stage.function.kind if isinstance(stage.function, Frozen) else stage.function
    module = sys.modules.get(getattr(old, "__module__", None) or "")
    new = getattr(module, getattr(old, "__qualname__", ""), None)
    is_same_name = getattr(new, "__qualname__", None) == getattr(old, "__qualname__", "")
    return (
        new
        if is_same_name and new is not old and isinstance(new, type) == isinstance(old, type)
        else None
    )


@lru_cache(16)
def _as(stage: Custom, new: object) -> Custom:
    return stage.changed({}, new) if isinstance(new, type) else Custom.wrap(new)
