"""Two settings, presets or models, along the same tokens."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import pandas as pd

from decodekit.analysis import replay
from decodekit.analysis.other_side import OtherSide, other_side
from decodekit.analysis.score import endings
from decodekit.checks.values import Number
from decodekit.config.settings import Settings
from decodekit.models.base import Model
from decodekit.results.distributions import Distribution
from decodekit.results.logits import ExactRows
from decodekit.results.step import Step
from decodekit.results.trace_data import TraceData
from decodekit.stages.base import Custom
from decodekit.tokens.prefix import Prefix
from decodekit.trace import Trace


@dataclass(frozen=True)
class ComparedStep:
    index: int
    token_id: int  # a's token, which both sides go on from
    pick_a: int | None  # the same, unless a's own way of picking cannot be repeated for b
    pick_b: int | None  # None if no token is left
    divergence: float  # total variation between the final distributions, 0 to 1
    raw_divergence: float  # the same, before any stage
    prob_a: float  # the final probability of a's token on each side
    prob_b: float
    only_a: int  # how many tokens that side alone keeps
    only_b: int


@dataclass(frozen=True, eq=False)
class Comparison:
    a: Trace
    settings_b: Settings
    name_b: str
    steps: tuple[ComparedStep, ...]
    notes: tuple[str, ...]
    _places: tuple[tuple[replay.Place, Step], ...] = field(repr=False)

    @property
    def first_flip(self) -> int | None:
        """The first step at which the two sides pick different tokens."""
        return next((step.index for step in self.steps if step.pick_a != step.pick_b), None)

    def distributions(self, step: int) -> tuple[Distribution, Distribution]:
        count = len(self.steps)
        (own, row), other = self._places[Number(-count, count - 1, whole=True)("step", step)]
        return own.distribution(row), other.distribution()

    def only(self, step: int) -> tuple[list[int], list[int]]:
        """The ids that a alone keeps, and those that b alone keeps, most likely first."""
        a, b = self.distributions(step)
        return _alone(a, b), _alone(b, a)

    def to_frame(self) -> pd.DataFrame:
        label, columns = self.a.vocabulary.label, list(ComparedStep.__annotations__)
        frame = pd.DataFrame([asdict(step) for step in self.steps], columns=columns)
        picks = [None if step.pick_b is None else label(step.pick_b) for step in self.steps]
        frame.insert(4, "token_b", pd.Series(picks, dtype=object))
        frame.insert(2, "token", [label(step.token_id) for step in self.steps])
        return frame.rename(columns={"index": "step"}).set_index("step")

    def __repr__(self) -> str:
        lines = [f"Comparison over {len(self.steps)} steps"]
        if self.first_flip is None:
            lines.append("no flip")
        else:
            step, label = self.steps[self.first_flip], self.a.vocabulary.label
            a, b = ("nothing" if i is None else f"“{label(i)}”" for i in (step.pick_a, step.pick_b))
            lines.append(f"first flip at step {step.index}: {a} → {b}")
        if self.steps:
            worst = max(self.steps, key=lambda step: step.divergence)
            lines.append(f"largest divergence {worst.divergence:.2f}, at step {worst.index}")
        return "\n  ".join([*lines, *self.notes])


def compare(a: Trace, b: Trace | Settings | Mapping[str, Any] | str | Model) -> Comparison:
    """Evaluate `b` along the tokens of `a`, under the same noise.

    `b` is another trace, whole settings, changes to a's settings, a preset's name or a model.
    """
    if not isinstance(a, TraceData):
        raise ValueError(f"The first thing to compare must be a Trace, not {type(a).__name__}.")
    side = other_side(a, b)
    plan, notes, ids = side.plan, list(side.notes), a.token_ids
    text_a, text_b = _outputs(a, side, notes)
    prefix, steps, seen = Prefix.root(side.prompt), [], []
    for (step, row, token_id), (logits, effects) in zip(a.route(), side.rows, strict=False):
        t, own, other = (
            step.index,
            step.distribution(row),
            replay.evaluate(plan, prefix, logits, effects),
        )
        kept = {
            place: ExactRows((result.scores,))
            for place, result in enumerate(other.stages)
            if place in effects or isinstance(result.stage, Custom)
        }
        seen.append(
            ((step, row), Step(plan, (prefix,), (0,), ExactRows((logits[0],)), kept, (), {}))
        )
        agrees = t < len(text_b) and text_b[:t] == ids[:t]
        steps.append(
            ComparedStep(
                t,
                token_id,
                token_id if text_a else replay.pick(a.plan, t, own.final.scores),
                text_b[t] if agrees else replay.pick(plan, t, other.final.scores),
                replay.total_variation(own.probs, other.probs),
                replay.total_variation(own.raw.probs, other.raw.probs),
                float(own.probs[token_id]),
                float(other.probs[token_id]),
                int((own.final.keep & ~other.final.keep).count_nonzero()),
                int((other.final.keep & ~own.final.keep).count_nonzero()),
            )
        )
        prefix = replay.extended(prefix, token_id, other)
    ended = next(((t, why) for t, why in enumerate(endings(plan, ids)) if why), None)
    if ended and ended[0] < len(steps):
        notes.append(f"On its own, b would end before step {ended[0]}, because of {ended[1]}.")
    return Comparison(a, plan.settings, side.name, tuple(steps), tuple(notes), tuple(seen))


def _outputs(a: Trace, side: OtherSide, notes: list[str]) -> tuple[list[int], list[int]]:
    """Each side's known output. Where it is empty, that side's picks are made step by step."""
    own = a.token_ids
    if replay.is_foreign_draw(a):
        own = []
        notes.append(
            f"{a.engine} drew a's tokens with its own random numbers, so both sides' picks are "
            "drawn again here."
        )
    if not side.plan.settings.has_beams:
        return own, []
    if side.trace and not side.plan.settings.sampling:
        return own, side.trace.token_ids
    if side.shares_logits and (search := replay.replay(a, side.plan)):
        return own, search.sequences()[0].token_ids
    notes.append(
        "b's beam search needs logits that were not recorded, so the picks are each step's own "
        "choice, not the winning beam's. Compare with a trace of b to see its winner."
    )
    return (own if not a.settings.has_beams else []), []


def _alone(own: Distribution, other: Distribution) -> list[int]:
    ids = (own.final.keep & ~other.final.keep).nonzero()[:, 0]
    return ids[own.final.scores[ids].argsort(descending=True, stable=True)].tolist()
