"""Two settings, presets or models, along the same tokens."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from os.path import commonprefix
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from decodekit.analysis import replay
from decodekit.analysis.causes.inquiry import Cause, Inquiry
from decodekit.analysis.causes.logits import Drift, drift
from decodekit.analysis.divergence import kl_divergence
from decodekit.analysis.other_side import OtherSide, other_side, rows_along
from decodekit.analysis.vocabularies import resized
from decodekit.checks.values import Number
from decodekit.checks.wording import number, plural
from decodekit.config.settings import Settings
from decodekit.models.base import Model
from decodekit.results.budget import TraceBudget
from decodekit.results.distributions import Distribution
from decodekit.results.mismatch import rounding
from decodekit.results.stage_result import total_variation
from decodekit.results.step import Step, evaluate
from decodekit.results.trace_data import TraceData
from decodekit.stages.own.custom import Custom
from decodekit.tokens.prefix import Prefix
from decodekit.trace import Trace

_KEPT_BYTES = 2**27  # of whole rows that b's model computes; later ones are kept as partial rows


@dataclass(frozen=True)
class ComparedStep:
    """Partial rows can leave a figure unknown: NaN, or None for a count."""

    index: int
    token_id: int  # a's token, which both sides go on from
    pick_a: int | None  # the same, unless a's own way of picking cannot be repeated for b
    pick_b: int | None  # None if no token is left
    divergence: float  # total variation between the final distributions, 0 to 1
    raw_divergence: float  # the same, before any stage
    prob_a: float  # the final probability of a's token on each side
    prob_b: float
    only_a: int | None  # how many tokens that side alone keeps
    only_b: int | None
    gap: float = 0.0  # how far a's raw logits put a's pick above b's
    gap_b: float = 0.0  # and how far b's do
    known: bool = True  # False if a pick is None because it is unknown
    kl: float = 0.0  # KL(a ‖ b) of the raw distributions; with partial rows, at least this


@dataclass(frozen=True, eq=False)
class Comparison:
    a: Trace
    settings_b: Settings
    name_b: str
    steps: tuple[ComparedStep, ...]
    notes: tuple[str, ...]
    _places: tuple[tuple[replay.Place, Step], ...] = field(repr=False)
    dtype_b: str | None = None
    parts_at: int | None = None  # the first step at which b does not write a's token
    cause: Cause | None = None  # why, if they part
    evidence: tuple[str, ...] = ()
    b: Trace | None = None  # b's own run, if there is one
    focus: int | None = None  # the step that `show` opens at

    @property
    def first_flip(self) -> int | None:
        """The first step at which the sides pick different tokens. See also `unknown_from`."""
        steps = self.steps[: self.unknown_from]
        return next((step.index for step in steps if step.pick_a != step.pick_b), None)

    @property
    def unknown_from(self) -> int | None:
        """The first step whose picks are unknown. No later flip is known to be the first."""
        return next((step.index for step in self.steps if not step.known), None)

    @property
    def rounding_tie(self) -> bool:
        """Whether the first flip comes from logits that differ by no more than rounding."""
        if self.first_flip is None:
            return False
        step, ((own, row), other) = self.steps[self.first_flip], self._places[self.first_flip]
        if own.plan.stages != other.plan.stages or own.plan.seed != other.plan.seed:
            return False
        rows, ids = (own.stored[row], other.stored[0]), [step.pick_a or 0, step.pick_b or 0]
        a, b = (row.scores().cpu() for row in rows)
        noise = rounding(float(torch.stack([a, b])[:, ids].abs().max()), self.a.dtype, self.dtype_b)
        for place, stage in enumerate(own.plan.stages):  # a user's stage may differ by itself
            if isinstance(stage, Custom):
                x, y = (d.stages[place].scores.cpu()[ids] for d in self.distributions(step.index))
                if not torch.allclose(x, y, atol=10 * noise):
                    return False
        if any(row.is_logprobs for row in rows):
            a, b = a - a[ids[0]], b - b[ids[0]]
        return (
            own.prefixes[row] == other.prefixes[0] and 0 < float((a - b)[ids].abs().max()) <= noise
        )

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
        lines = [f"Comparison over {plural(len(self.steps), 'step')}"]
        if self.first_flip is None:
            unknown = f" before step {self.unknown_from}; the rest is unknown"
            lines.append("no flip" + unknown * (self.unknown_from is not None))
        else:
            step, label = self.steps[self.first_flip], self.a.vocabulary.label
            a, b = ("nothing" if i is None else f"“{label(i)}”" for i in (step.pick_a, step.pick_b))
            lines.append(f"first flip at step {step.index}: {a} → {b}")
            if None not in (step.pick_a, step.pick_b):
                gaps = [number(gap, "+.3g") for gap in (step.gap, step.gap_b)]
                tie = ", a tie that rounding decides" * self.rounding_tie
                lines.append(f"logit gap there: {gaps[0]} in a, {gaps[1]} in b{tie}")
        for name in ("divergence", "raw_divergence"):
            sizes = [(getattr(s, name), -s.index) for s in self.steps]
            if known := [pair for pair in sizes if not math.isnan(pair[0])]:
                size, at = max(known)
                among = f" (of {len(known)} that are known)" * (len(known) < len(sizes))
                digits = ".2f" if size >= 0.01 else ".2g"
                lines.append(
                    f"largest {name.replace('_', ' ')} {size:{digits}}, at step {-at}{among}"
                )
        if self.cause:
            lines.append(f"the runs part at step {self.parts_at}; cause: {self.cause}")
        return "\n  ".join([*lines, *self.evidence, *self.notes])


def compare(a: Trace, b: Trace | Settings | Mapping[str, Any] | str | Model) -> Comparison:
    """Evaluate `b` along the tokens of `a`, under the same noise.

    `b` is another trace, whole settings, changes to a's settings, a preset's name or a model.
    """
    if not isinstance(a, TraceData):
        raise ValueError(f"The first thing to compare must be a Trace, not {type(a).__name__}.")
    side = other_side(a, b)
    plan, notes, ids = side.plan, side.notes, a.token_ids
    text_a, text_b = _outputs(a, side, notes)
    # Whether both sides have the same logits and the same rules for picking from them.
    alike = side.shares_logits and replay.choices(plan) == replay.choices(a.plan)
    alike &= plan.settings.forced_token_ids == a.settings.forced_token_ids
    budget = TraceBudget(plan, min(plan.settings.max_trace_bytes, _KEPT_BYTES))
    recorded = {id(row) for x in (a, side.trace or a) for step in x.steps for row in step.stored}
    agreed = len(commonprefix([ids, text_b]))  # noqa: RUF071
    prefix, steps, places = Prefix.root(side.prompt), [], []
    drifts: list[Drift] = []
    measures_drift = not side.shares_logits
    for (step, row, token_id), (logits, held) in zip(a.route(), rows_along(a, side), strict=False):
        t, own = step.index, step.distribution(row)
        logits = logits if held or alike else side.completed(prefix, logits)
        other = replay.checked(evaluate(plan, prefix, logits, held), t)
        pick_a = (token_id, True) if text_a else replay.known_pick(a.plan, t, own)
        pick_b = replay.known_pick(plan, t, other)
        if t < len(text_b) and t <= agreed:
            pick_b = text_b[t], True
        elif alike and not pick_b[1] and not plan.settings.has_beams:
            pick_b = pick_a
        steps.append(_compared(t, token_id, (own, other), (pick_a, pick_b), side, alike))
        # Where a reply has no entry, its token is a guess, so later rows may follow other tokens.
        measures_drift &= bool(own.raw.row.entries and other.raw.row.entries)
        if measures_drift:
            drifts.append(drift(t, own.raw, other.raw, steps[-1].kl))
        custom = {i: r.row for i, r in enumerate(other.stages) if isinstance(r.stage, Custom)}
        kept = {place: (scores,) for place, scores in (custom | held).items()}
        record = Step(plan, (prefix,), (0,), (logits,), kept, (), {})
        # A row that a trace holds anyway costs nothing to keep.
        if id(logits) not in recorded or set(kept) != set(held):
            record = budget.fitted(record, [other].__getitem__)
        places.append(((step, row), record))
        prefix = replay.extended(prefix, token_id, other)
    ended = replay.ending(plan, ids)
    if ended and ended[0] < len(steps):
        notes.append(f"On its own, b would end before step {ended[0]}, because of {ended[1]}.")
    if unknown := sum(not s.known or math.isnan(s.divergence + s.raw_divergence) for s in steps):
        notes.append(f"Some figures are unknown at {plural(unknown, 'step')} with only top logits.")
    parts_at, other_id = _parting(a, side, steps, ended and ended[0])
    cause, evidence = Inquiry(a, side, places, drifts).explain(parts_at, other_id)
    dtype = side.identity.dtype
    return Comparison(
        a=a,
        settings_b=plan.settings,
        name_b=side.name if dtype in (None, a.dtype) else f"{side.name} ({dtype})",
        steps=tuple(steps),
        notes=tuple(notes),
        _places=tuple(places),
        dtype_b=dtype,
        parts_at=parts_at,
        cause=cause,
        evidence=tuple(evidence),
        b=side.trace,
    )


def _parting(
    a: Trace, side: OtherSide, steps: list[ComparedStep], ended: int | None
) -> tuple[int | None, int | None]:
    """The first step at which b does not write a's token, and b's token unless a run has ended."""
    own, b = a.token_ids, side.trace
    if b:
        other = b.token_ids
        t = len(commonprefix([own, other]))  # noqa: RUF071
        if t < min(len(own), len(other)):
            return t, other[t]
        if replay.is_finished(b):
            # Some replies have no entry for their last token, the EOS.
            alike = own == other or a.text == b.text or not replay.is_finished(a)
            return None if alike else t, None
    for step in steps[:ended]:
        if not step.known:
            return None, None
        if step.pick_b != (step.token_id if replay.is_foreign_draw(a) else step.pick_a):
            return step.index, step.pick_b
    return ended, None


def _compared(
    t: int,
    token_id: int,
    sides: tuple[Distribution, Distribution],
    picks: tuple[tuple[int | None, bool], ...],
    side: OtherSide,
    alike: bool,
) -> ComparedStep:
    """Where two unknown figures come from the same logits and stages, they are still equal."""
    (own, other), ((pick_a, known_a), (pick_b, known_b)) = sides, picks
    final, raw = total_variation(own.final, other.final), total_variation(own.raw, other.raw)
    final = 1.0 if other.final.survivors == 0 else final  # nothing in common
    gaps = [0.0, 0.0]
    if pick_a != pick_b and pick_a is not None and pick_b is not None:
        gaps = [float(d.raw.scores[pick_a] - d.raw.scores[pick_b]) for d in sides]
    only = [_count_alone(*pair) for pair in ((own, other), (other, own))]
    # Padding that only one side has would make the KL divergence infinite.
    unpadded = (resized(d.raw.row, min(own.vocabulary.size, side.size)) for d in sides)
    return ComparedStep(
        *(t, token_id, pick_a, pick_b),
        divergence=0.0 if alike and math.isnan(final) else final,
        raw_divergence=0.0 if side.shares_logits and math.isnan(raw) else raw,
        prob_a=float(own.probs[token_id]),
        prob_b=float(other.probs[token_id]),
        only_a=0 if alike and only[0] is None else only[0],
        only_b=0 if alike and only[1] is None else only[1],
        gap=gaps[0],
        gap_b=gaps[1],
        known=known_a and known_b,
        kl=0.0 if side.shares_logits else kl_divergence(*unpadded),
    )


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


def _only(own: Distribution, other: Distribution) -> tuple[Tensor, Tensor]:
    """Masks of the tokens that one side alone surely keeps, and of those that it may."""
    keep, unknown = (mask.to(own.probs.device) for mask in (other.final.keep, other.final.unknown))
    return own.final.keep & ~keep & ~unknown, (own.final.keep | own.final.unknown) & ~keep


def _count_alone(own: Distribution, other: Distribution) -> int | None:
    surely, maybe = (int(mask.count_nonzero()) for mask in _only(own, other))
    return surely if surely == maybe else None


def _alone(own: Distribution, other: Distribution) -> list[int]:
    ids = _only(own, other)[0].nonzero()[:, 0]
    return ids[own.final.highest[ids].argsort(descending=True, stable=True)].tolist()
