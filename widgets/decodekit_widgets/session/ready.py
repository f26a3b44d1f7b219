"""Runs that were worked out ahead, with their figures and findings.

They hold no logits. Those are the cache's, and a run is ready only while they are still there.
"""

from dataclasses import replace
from typing import Any, NamedTuple
from weakref import ref

from decodekit.config.plan import Plan
from decodekit.loop import Run
from decodekit.models.base import Model
from decodekit.models.cache import BatchHistory
from decodekit.tokens.prefix import Prompt
from decodekit.trace import Trace
from decodekit_widgets.views.scene import Memo, memo_of

_RUNS, _ROWS = 96, 8192  # the most that are kept


class _Kept(NamedTuple):
    key: tuple[Any, ...]
    without_rows: Trace
    rows: list[list[ref[Any]]]  # by step
    memo: Memo


class Ready:
    def __init__(self) -> None:
        self._kept: list[_Kept] = []

    def keep(self, trace: Trace) -> None:
        # A user's stage may answer otherwise next time, and a partial row is not the cache's own.
        if trace.approximate_steps or any(step.effects for step in trace.steps):
            return
        key = run_key(trace.plan, trace.prompt)
        steps = tuple(replace(step, stored=()) for step in trace.steps)
        rows = [list(map(ref, step.stored)) for step in trace.steps]
        new = _Kept(key, replace(trace, steps=steps, model=None), rows, memo_of(trace))
        self._kept = [*(kept for kept in self._kept if kept.key != key), new][-_RUNS:]
        while sum(len(rows) for kept in self._kept for rows in kept.rows) > _ROWS:
            self._kept = self._kept[1:]

    def expects(self, plan: Plan) -> bool:
        """Whether `find` may succeed. This does not wait for the model."""
        given = plan.settings.given
        return any(kept.without_rows.settings.given == given for kept in self._kept)

    def find(self, model: Model, run: Run) -> Trace | None:
        """The trace that driving the run would give, if the model has been refreshed."""
        key = run_key(run.plan, run.prompt)
        if not (kept := next((kept for kept in self._kept if kept.key == key), None)):
            return None
        history, steps = BatchHistory(), []
        for step, then in zip(kept.without_rows.steps, kept.rows, strict=True):
            now = model.cache.known(step.prefixes, history)
            if any(row is None or row is not old() for row, old in zip(now, then, strict=True)):
                return None
            steps.append(replace(step, stored=tuple(row for row in now if row is not None)))
        conventions = model.vocabulary.conventions(model.generation_config)
        if conventions != kept.without_rows.conventions:
            return None
        trace = replace(
            kept.without_rows, steps=tuple(steps), model=model, identity=model.cache.identity
        )
        memo_of(trace, kept.memo)
        return trace


def run_key(plan: Plan, prompt: Prompt) -> tuple[Any, ...]:
    """Equal settings and prompts can still have been given in ways that a page tells apart."""
    settings = plan.settings
    return dict(settings.given), dict(settings.inherited), plan, prompt, prompt.given
