"""Which of the differences between two plans move one step? Swap them, one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from decodekit.analysis import replay
from decodekit.checks.wording import shortened
from decodekit.config.options import OPTIONS
from decodekit.config.plan import Plan
from decodekit.config.settings import UNKNOWN, Settings
from decodekit.results.distributions import Distribution
from decodekit.results.row import Row
from decodekit.results.stage_result import total_variation
from decodekit.results.step import evaluate
from decodekit.stages.base import Stage
from decodekit.stages.own.custom import Custom, number_names
from decodekit.tokens.prefix import Prefix

Stages = tuple[Stage, ...]
_SAME = 1e-4  # total variation
_ORDER = ""  # in place of a stage's name


class Swaps:
    """`sides` are the step as each run had it. The swaps all start from one `row` of logits."""

    def __init__(
        self,
        plans: tuple[Plan, Plan],
        sides: tuple[Distribution, Distribution],
        prefix: Prefix,
        row: Row,
        shares_noise: bool,
    ) -> None:
        self._plans, self._sides, self._prefix, self._row = plans, sides, prefix, row
        self._shares_noise = shares_noise

    def blamed(self) -> list[str]:
        """A phrase for each difference that moves the step.

        If some move it from a to b and also from b to a, only those are named.
        """
        own, other = (plan.stages for plan in self._plans)
        if not self._moves(own, other, by_pick=False):
            return list(self._recorded())
        if self._plans[0].settings.sampling != self._plans[1].settings.sampling:
            sampler, greedy = "ab" if self._plans[0].settings.sampling else "ba"
            return [f"{sampler} samples and {greedy} does not"]
        names = [*filter(self._plays_a_part, _differing(own, other)), _ORDER]
        for by_pick in dict.fromkeys([self._shares_noise, False]):
            ways = {
                name: sum(
                    self._moves(x, _swapped(x, y, name), by_pick)
                    for x, y in ((own, other), (other, own))
                )
                for name in names
            }
            if most := max(ways.values()):
                found = [self._phrase(name) for name in names if ways[name] == most]
                return list(dict.fromkeys([*self._recorded(), *found]))
        return [self._phrase(name) for name in names[:-1]]

    def _moves(self, one: Stages, other: Stages, by_pick: bool) -> bool:
        if one == other:
            return False
        try:
            a, b = self._after(one), self._after(other)
        except ValueError:  # a recorded stage cannot run on other input
            return True
        if by_pick:
            plan, t = self._plans[0], self._prefix.position
            picks = [replay.known_pick(plan, t, d) for d in (a, b)]
            if all(is_known for _, is_known in picks):
                return picks[0] != picks[1]
        return not total_variation(a.final, b.final) <= _SAME

    def _after(self, stages: Stages) -> Distribution:
        return evaluate(replace(self._plans[0], stages=stages), self._prefix, self._row, {})

    def _plays_a_part(self, name: str) -> bool:
        """Whether the stage did anything in a run that has it."""
        return any(
            not total_variation(before, after) <= 0
            for d in self._sides
            for before, after in zip((d.raw, *d.stages), d.stages, strict=False)
            if after.name == name
        )

    def _recorded(self) -> Iterator[str]:
        """A user's function can have changed between the runs, which only their records show."""
        a, b = self._sides
        inputs = [
            dict(zip((r.name for r in d.stages), (d.raw, *d.stages), strict=False)) for d in (a, b)
        ]
        for own in (result for result in a.stages if isinstance(result.stage, Custom)):
            for other in (result for result in b.stages if result.name == own.name):
                before = total_variation(inputs[0][own.name], inputs[1][own.name])
                is_explained = self._own_numbers(own.name)
                if (
                    not is_explained
                    and before <= _SAME
                    and total_variation(own, other) > 10 * _SAME
                ):
                    yield f"the stage {own.name} gave other scores in a than in b for one input"

    def _phrase(self, name: str) -> str:
        (a, b), settings = self._plans, [plan.settings for plan in self._plans]
        if name == _ORDER:
            return "; ".join(self._orders()) or "the stages run in another order"
        own, other = (next((s for s in plan.stages if s.name == name), None) for plan in (a, b))
        if isinstance(own or other, Custom) or name not in OPTIONS:
            if own and other:
                return self._own_numbers(name) or next(
                    self._recorded(), f"the stage {name} differs"
                )
            return f"only {'a' if own else 'b'} has the stage {name}"
        values = {**(own.parameters if own else {}), **(other.parameters if other else {})}
        tuning = [key for key in values if key in OPTIONS and key != name] if own and other else []
        stated = [*changes(a.settings, b.settings, [name])] or [
            *changes(a.settings, b.settings, tuning)
        ]
        rules = " and ".join(
            f"the {s.preset} preset" if s.preset else "no preset" for s in settings
        )
        return ", ".join(stated) or f"{name} acts otherwise under {rules}"

    def _own_numbers(self, stage: str) -> str:
        a, b = (plan.settings for plan in self._plans)
        names = [n for n, (at, _) in number_names(a.stages).items() if a.stages[at].name == stage]
        own, other = a.own_numbers, b.own_numbers
        differing = (name for name in names if other.get(name, own[name]) != own[name])
        return ", ".join(f"{n} is {own[n]:g} in a and {other[n]:g} in b" for n in differing)

    def _orders(self) -> Iterator[str]:
        own, other = (plan.stages for plan in self._plans)
        places = {stage.name: at for at, stage in enumerate(other)}
        for first, second in combinations([stage for stage in own if stage.name in places], 2):
            is_inverted = places[first.name] > places[second.name]
            if is_inverted and self._moves((first, second), (second, first), by_pick=False):
                yield (
                    f"the order differs: {first.name} comes before {second.name} in a, "
                    "and after it in b"
                )


def changes(a: Settings, b: Settings, names: Sequence[str]) -> Iterator[str]:
    """The settings that are known on both sides, and differ."""
    for name in names:
        is_known = UNKNOWN not in (a.origin(name), b.origin(name))
        if is_known and (own := getattr(a, name)) != (other := getattr(b, name)):
            needs = OPTIONS[name].needs
            if not needs or any(getattr(s, n) != OPTIONS[n].default for s in (a, b) for n in needs):
                yield f"{name} is {_value(own)} in a and {_value(other)} in b"


def _differing(own: Stages, other: Stages) -> list[str]:
    return list(dict.fromkeys(s.name for s in (*own, *other) if s not in own or s not in other))


def _swapped(own: Stages, other: Stages, name: str) -> Stages:
    """`own`, with one stage as `other` has it or lacks it, or with its stages in that order."""
    names, theirs = [stage.name for stage in own], {stage.name: stage for stage in other}
    if name == _ORDER:
        moved = iter([own[names.index(key)] for key in theirs if key in names])
        return tuple(next(moved, stage) if stage.name in theirs else stage for stage in own)
    if name in names:
        return tuple(filter(None, (theirs.get(name) if s.name == name else s for s in own)))
    earlier = list(theirs)[: list(theirs).index(name)]
    at = max((names.index(key) + 1 for key in earlier if key in names), default=0)
    return (*own[:at], theirs[name], *own[at:])


def _value(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else shortened(repr(value), 40)
