"""How far a setting can move before the text changes, worked out from recorded logits."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from functools import cache
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

from decodekit.analysis.replay import (
    choices,
    is_finished,
    is_foreign_draw,
    known_pick,
    pick,
    replan,
    same_text,
    walk,
)
from decodekit.analysis.sketch import PENALTIES, Sketch
from decodekit.checks.values import Number, expect, plain, several, unknown
from decodekit.config.options import OPTIONS
from decodekit.config.plan import Plan, wanted_steps
from decodekit.results.distributions import run_stages
from decodekit.results.trace_data import TraceData
from decodekit.stages import STAGES
from decodekit.stages.filters import Filter, Mirostat

Span = tuple[float, float]
_sketches: WeakKeyDictionary[TraceData, dict[int, Sketch]] = WeakKeyDictionary()  # by step


def stable_range(trace: TraceData, name: str, values: Iterable[float]) -> Span:
    """The unbroken span of `values` around the current one that gives the same `trace.text`."""
    return deque(stable_spans(trace, name, values), maxlen=1)[0]


def stable_spans(trace: TraceData, name: str, values: Iterable[float]) -> Iterator[Span]:
    """The span so far: first the current value alone, then after each value tried, outwards."""
    return (span for span in searching(trace, name, values) if span)


def searching(trace: TraceData, name: str, values: Iterable[float]) -> Iterator[Span | None]:
    """`stable_spans`, with a None after each step replayed, so that it can be cancelled there."""
    current = _current(trace, name)
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ValueError(f"values must be a list of numbers, not {values!r:.80}.")
    given = [plain(value) for value in several("values", values)]
    for value in given:
        Number()(f"Each value of {name}", value)
    ordered = sorted(set(given))
    _check_replayable(trace)
    if trace not in _sketches:  # all sliders of the latest trace share them
        _sketches.clear()
        _sketches[trace] = {}
    below, above = [v for v in ordered[::-1] if v < current], [v for v in ordered if v > current]
    return _outwards(current, [_Direction(trace, name, below), _Direction(trace, name, above)])


def _outwards(current: float, sides: list[_Direction]) -> Iterator[Span | None]:
    ends = [current, current]
    yield current, current
    for index in range(max(len(side.values) for side in sides)):
        for end, side in enumerate(sides):
            if index >= len(side.values):
                continue
            if (yield from side.holds(index)):
                ends[end] = side.values[index]
            else:
                side.values.clear()
            yield ends[0], ends[1]


def _current(trace: TraceData, name: str) -> Any:
    expect(trace, TraceData, "a Trace")
    names = (*OPTIONS, *trace.settings.own_numbers)
    if not isinstance(name, str) or name not in names:
        raise unknown("setting", name, names)
    if name == "max_input_length":
        raise ValueError("max_input_length changes the prompt, so it cannot be replayed.")
    steps = wanted_steps(trace.settings, len(trace.prompt.ids))
    implied = {"max_new_tokens": steps, "max_length": len(trace.prompt.ids) + steps}
    value = implied.get(name, getattr(trace.settings, name))
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"A stable range needs a setting that is a number, but {name} is {value}.")
    return value


def _check_replayable(trace: TraceData) -> None:
    if trace.approximate_steps and trace.logits_from == "model":
        raise ValueError(
            f"{len(trace.approximate_steps)} steps of this trace are approximate, so it cannot be "
            "replayed exactly. Raise max_trace_bytes, and save without compact=True."
        )
    if is_foreign_draw(trace):
        raise ValueError(
            f"These tokens were sampled with the random numbers of {trace.engine}, which cannot be "
            "replayed. Use trace.rerun() to sample them here."
        )
    if trace.engine != "decodekit" and not same_text(trace, replan(trace, {})):
        failure = f"Replaying these settings does not give the text of {trace.engine}."
        raise ValueError(" ".join([failure, *trace.notes]))


class _Direction:
    """The values on one side of the current one, nearest first."""

    def __init__(self, trace: TraceData, name: str, values: list[float]) -> None:
        self.trace, self.name, self.values, self.route = trace, name, values, trace.route()
        self.plan, self.names = cache(self._plan), cache(self._names)
        self.sketches = _sketches.get(trace, {})
        self.kept_until = [-1] * len(self.route)  # each step keeps its token up to this index
        self.flips_at = len(values)  # an index at which some step is known to flip
        self.order = list(range(len(self.route)))  # the step likeliest to flip is first
        # By step: the scores after the setting's stage, and the later rules, that last kept it.
        self.passed: dict[int, tuple[Any, ...]] = {}

    def holds(self, index: int) -> Generator[None, None, bool]:
        """Whether the value at this index gives the same text. Ask for indices in order."""
        plan = self.plan(index)
        if plan is None:
            return False
        if plan.settings.stop_strings and not self._ends_alike(plan):
            return same_text(self.trace, plan)
        if self.name != "length_penalty" and choices(plan) == choices(self.trace.plan):
            return True
        if not self._stepwise(plan):
            return same_text(self.trace, plan)
        for t in [t for t in self.order if self.kept_until[t] < index]:
            if not self._keeps(t, index):
                # Another last token can spell the same text, if it ends the run too.
                return t >= self._textless_from() and same_text(self.trace, plan)
            # Most spans end at once, so looking ahead only pays from the second value.
            self.kept_until[t] = self._reach(t, index) if index else index
            yield
        return True

    def _plan(self, index: int) -> Plan | None:
        try:
            return replan(self.trace, {self.name: self.values[index]})
        except ValueError:
            return None  # the settings refuse this value

    def _ends_alike(self, plan: Plan) -> bool:
        """A setting can move where a stop string counts, and yet change no step's token."""
        ids = self.trace.token_ids
        if not ids:
            return True
        own, other = (deque(walk(p, ids), maxlen=1)[0] for p in (self.trace.plan, plan))
        return (own.text.released, own.finish_reason) == (other.text.released, other.finish_reason)

    def _stepwise(self, plan: Plan) -> bool:
        """Whether the text stays if each step does, and the steps can be judged in any order."""
        trace = self.trace
        by_itself = trace.finish_reason in ("eos", "stop") or not is_finished(trace)
        return (
            not (plan.settings.has_beams or trace.settings.has_beams)
            and not any(
                isinstance(s, Mirostat) or s.keeps_effect for s in plan.stages + trace.stages
            )
            and (plan.max_steps == trace.plan.max_steps or by_itself)
            and plan.max_steps >= len(self.route)
        )

    def _textless_from(self) -> int:
        """The first step whose token may be wholly or partly absent from the text."""
        text, shown = self.trace.text, 0
        for step, _, _ in self.route:
            shown += len(step.text)
            if shown >= len(text):
                return step.index
        return 0

    def _keeps(self, t: int, index: int) -> bool:
        """Whether step `t` picks its recorded token with the value at this index."""
        plan, (step, row, token_id) = self.plan(index), self.route[t]
        assert plan
        if step.approximate:
            picked, known = known_pick(plan, t, step.distribution(row, plan))
            if not known:
                raise ValueError(
                    f"The server's top logits do not show what {self.name}={self.values[index]} "
                    f"would pick at step {t}."
                )
            return picked == token_id
        if self._proves(t, plan):
            return True
        logits, names = step.stored[row].scores()[None], [stage.name for stage in plan.stages]
        history = plan.history((step.prefixes[row],), logits)
        cut = names.index(self.name) + 1 if self.name in names else len(names)
        middle = run_stages(plan.stages[:cut], logits, history)[-1]
        # A setting often leaves a step as the last value did, and then the rest is known.
        digest = sha256(middle.cpu().contiguous().numpy().data).digest()
        rest = (digest, plan.stages[cut:], plan.seed, plan.settings.sampling)
        if self.passed.get(t) == rest:
            return True
        if pick(plan, t, run_stages(plan.stages[cut:], middle, history)[-1][0]) != token_id:
            return False
        self.passed[t] = rest
        return True

    def _proves(self, t: int, *plans: Plan | None) -> bool:
        if self.route[t][0].approximate or self.trace.plan.forced_at(t) is not None:
            return False
        if t not in self.sketches:
            self.sketches[t] = Sketch(self.trace.plan, *self.route[t])
        return self.sketches[t].proves(self.name, *filter(None, plans))

    def _reach(self, t: int, index: int) -> int:
        """The last index up to which step `t`, which holds at `index`, is sure to hold."""
        names = self.names(index)
        if self.name not in names:
            return index
        last = index
        while last + 1 < self.flips_at and self.names(last + 1) == names:
            last += 1

        def is_sure(end: int) -> bool:
            if _can_bisect(names[names.index(self.name) :]):
                return self._keeps(t, end)
            return self.name in PENALTIES and self._proves(t, self.plan(index), self.plan(end))

        if last == index or is_sure(last):
            return last
        first_unsure = bisect_left(range(last), True, index + 1, key=lambda i: not is_sure(i))
        if not self._keeps(t, first_unsure):
            self.flips_at = first_unsure
            self.order.insert(0, self.order.pop(self.order.index(t)))
        return first_unsure - 1

    def _names(self, index: int) -> list[str]:
        plan = self.plan(index)
        return [stage.name for stage in plan.stages] if plan else []


def _can_bisect(names: list[str]) -> bool:
    """Whether a step keeps its token on one interval of the first stage's values."""
    own, *later = (STAGES[name] for name in names)
    if own.value_acts_as == "shift":
        return all(stage.keeps_cuts and not issubclass(stage, Filter) for stage in later)
    return own.value_acts_as == "switch" or (
        own.value_acts_as == "cut" and all(stage.keeps_cuts for stage in later)
    )
