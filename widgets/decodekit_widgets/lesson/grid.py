"""A page's sliders, and the run behind each of their positions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sized
from functools import cached_property
from itertools import islice, product
from typing import Any

from decodekit.checks import limits
from decodekit.checks.values import expect, plain, several
from decodekit.checks.wording import shortened
from decodekit.config.no_effect import inert_settings
from decodekit.config.options import OPTIONS
from decodekit.config.plan import Plan, switched_on
from decodekit.loop import Run
from decodekit.trace import Trace
from decodekit_widgets.lesson.axes import Axis, make_axis, value_in
from decodekit_widgets.lesson.notches import thinned, usual_values

POSITIONS, TABLES = 2_000, 20_000  # the limits of one page
# Where the notches are ours to choose, they stay within a minute or two on a small model.
_USUAL_POSITIONS, _USUAL_TABLES = 250, 7_000
_MOST_NOTCHES, _FEWEST_NOTCHES = 21, 3

Position = tuple[int, ...]  # a notch of each slider


class Grid:
    def __init__(self, trace: Trace, values: Mapping[str, list[Any]]) -> None:
        """Every position is checked here, so that a bad one fails before any is computed."""
        self.trace, self._values = trace, values
        shape = " × ".join(f"{len(notches):,}" for notches in values.values())
        limits.check(f"The number of positions ({shape})", _size(values), POSITIONS)
        self.positions = list(product(*(range(len(notches)) for notches in values.values())))
        runs = zip(self.positions, map(self.start, self.positions), strict=True)
        self._runs = {position: (run.plan, run.prompt) for position, run in runs}
        self._plans = [plan for plan, _ in self._runs.values()]

    @cached_property
    def axes(self) -> list[Axis]:
        axes = []
        for place, (name, given) in enumerate(self._values.items()):
            along = {position[place]: run for position, run in self._runs.items()}
            axes.append(make_axis(self.trace, name, given, list(along.values())))
        return axes

    @property
    def tables(self) -> int:
        """At most: a text may end before its limit."""
        return sum(plan.max_steps * plan.settings.max_rows for plan in self._plans)

    @property
    def opening(self) -> Position:
        return tuple(axis.start for axis in self.axes)

    def start(self, position: Position) -> Run:
        changes = {
            name: v[at] for (name, v), at in zip(self._values.items(), position, strict=True)
        }
        try:
            return self.trace.start(**changes)
        except ValueError as error:
            where = ", ".join(
                f"{name}={shortened(repr(value), 40)}" for name, value in changes.items()
            )
            raise ValueError(f"At {where}: {error}") from None

    def check_size(self) -> None:
        if self.tables > TABLES:
            raise ValueError(
                f"These {len(self.positions):,} positions need {self.tables:,} tables, one for "
                f"each step of each sample or beam; the limit is {TABLES:,}. Use fewer notches, "
                "or a lower max_new_tokens."
            )

    def without_effect(self) -> list[str]:
        """A sentence for each slider that does nothing at any position."""
        reasons = {
            name: _always_inert(name, self._plans) for name in self._values if name in OPTIONS
        }
        return [f"The slider {name} has no effect: {why}." for name, why in reasons.items() if why]


def make_grid(trace: Trace, sliders: Any) -> Grid:
    """`sliders` is a list of names, or a mapping from each name to its values or to None."""
    trace.require_model("A page with sliders")
    names = list(sliders if isinstance(sliders, Mapping) else several("sliders", sliders))
    for name in names:
        expect(name, str, "the name of a setting in sliders")
    given = sliders if isinstance(sliders, Mapping) else dict.fromkeys(names)
    values = {n: _usual(trace, n) if v is None else _listed(n, v) for n, v in given.items()}
    grid = _finest(trace, values, [name for name in given if given[name] is None])
    grid.check_size()
    return grid


def _finest(trace: Trace, values: dict[str, list[Any]], unlisted: list[str]) -> Grid:
    """The `unlisted` sliders get as many notches as a page of the usual size has room for."""

    def with_notches(count: int) -> dict[str, list[Any]]:
        own = {name: value_in(name, trace.plan, trace.prompt) for name in unlisted}
        return values | {name: thinned(name, values[name], count, own[name]) for name in own}

    for count in range(_MOST_NOTCHES, _FEWEST_NOTCHES, -1) if unlisted else ():
        if _size(fewer := with_notches(count)) <= _USUAL_POSITIONS:
            grid = Grid(trace, fewer)
            if grid.tables <= _USUAL_TABLES:
                return grid
    return Grid(trace, with_notches(_FEWEST_NOTCHES))


def _size(values: Mapping[str, list[Any]]) -> int:
    return math.prod(map(len, values.values()))


def _listed(name: str, given: Any) -> list[Any]:
    is_one = isinstance(given, str | Mapping) or not isinstance(plain(given), Iterable)
    values = list(map(plain, [given] if is_one else islice(given, POSITIONS + 1)))
    if len(values) > POSITIONS:
        count = f"{len(given):,}" if isinstance(given, Sized) else "too many"
        raise ValueError(f"The slider {name} has {count} values; the limit is {POSITIONS:,}.")
    if not values:
        raise ValueError(f"The slider {name} has no values.")
    if name == "seed" and None in values:
        raise ValueError("The slider seed needs numbers. None would pick a new one each time.")
    return [value for i, value in enumerate(values) if value not in values[:i]]


def _usual(trace: Trace, name: str) -> list[Any]:
    """Without those that clash with the other settings, such as fewer beams than results."""
    if name not in ("prompt", "preset"):
        trace.settings.origin(name)  # refuses an unknown name, with a suggestion
    values, errors = [], []
    for value in usual_values(name, trace.settings):
        try:
            trace.start(**{name: value})
        except ValueError as error:
            errors.append(error)
        else:
            values.append(value)
    if errors and len(values) < 2:
        raise errors[0]
    return values


def _always_inert(name: str, plans: list[Plan]) -> str | None:
    """Why a setting does nothing at any position. At a temperature of 0 it may still act."""
    reasons = [inert_settings(plan).get(name) for plan in plans if switched_on(plan.settings, name)]
    return reasons[0] if reasons and all(reasons) else None
