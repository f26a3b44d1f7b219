"""Score both sides along the same tokens, and keep a few numbers of each step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodekit.analysis import replay
from decodekit.analysis.divergence import kl_divergence
from decodekit.analysis.fidelity.cases import Case, LeftOut
from decodekit.analysis.fidelity.rounding import OwnRounding, forget_kv, own_rounding
from decodekit.analysis.sweep.grid import blaming
from decodekit.analysis.vocabularies import check_tokenizers, resized
from decodekit.backends.server.model import ServerModel
from decodekit.config.plan import Plan
from decodekit.loop import Run, prepare, sufficient_row
from decodekit.models.base import Model
from decodekit.results.row import Row
from decodekit.results.step import evaluate
from decodekit.search.partial import AMPLE_ENTRIES
from decodekit.tokens.prefix import Prefix
from decodekit.trace import Trace

# The reference's own rounding is measured on the first steps of the first prompts.
_ROUNDING_PROMPTS, _ROUNDING_STEPS = 2, 32
_FULL = "a context was full"
_UNLISTED = "a reply had no entry for a token, as where a character spans several"


class StepFigures(NamedTuple):
    """A figure is NaN where partial rows leave it unknown."""

    kl: float
    same_top: float  # 1 or 0
    changed: float  # 1 if the settings would pick another token, under the same noise
    loss: float  # the log-probability that the text's token loses
    token_id: float
    top_reference: float  # each side's likeliest token
    top_candidate: float
    prob_reference: float  # of the reference's likeliest token, on each side
    prob_candidate: float


@dataclass(frozen=True)
class ScoredText:
    place: int
    label: Any
    given: Any  # the prompt, as the user holds it
    prompt_key: bytes
    prompt_tokens: int
    prompt_counts: tuple[int, int] | None  # as in `Case`
    figures: NDArray[np.float64]  # [steps, StepFigures]
    is_bound: bool
    has_unlisted: bool  # whether the candidate's entries lacked one of the text's tokens
    cut_by: str | None  # what ended the comparison before the text's end
    rounding: OwnRounding | None


class _Tally:
    """Collects one text's figures, a step at a time. It keeps no row of logits."""

    def __init__(self, case: Case, plan: Plan, sides: Sequence[Model | Trace]) -> None:
        self.case, self.sides = case, sides
        self.plan = replace(plan, settings=plan.settings.replace(forced_token_ids=()))
        # Each side has a prefix of its own, since Mirostat reads the sum that it carries.
        self.prefixes = [Prefix.root(case.prompt)] * 2
        self.figures: list[StepFigures] = []
        self.is_bound = self.has_unlisted = False
        self.cut_by: str | None = None

    def add(self, token_id: int, rows: Sequence[Row]) -> None:
        reference, candidate = (side.vocabulary for side in self.sides)
        rows = [self._fetched(token_id, at, row) for at, row in enumerate(rows)]
        a, b = (resized(row, min(reference.size, candidate.size)) for row in rows)
        is_broken = [not (row.values < math.inf).all() for row in (a, b)]
        if is_broken[0]:
            raise ValueError(
                f"The reference has NaN or infinite logits at step {len(self.figures)}."
            )
        tops = [_top(a), None if is_broken[1] else _top(b)]
        prompt = () if self.figures else self.case.prompt.input_ids
        used = (*prompt, token_id, *(i for i in tops if i is not None))
        check_tokenizers(reference, candidate, used)
        picks = [self._pick(token_id, at, row) for at, row in enumerate(rows)]
        self.is_bound |= not (a.is_whole and b.is_whole)
        self.has_unlisted |= not b.is_whole and math.isnan(b.score(token_id))
        first, second = (math.nan if i is None else i for i in tops)
        probs = [math.nan if tops[0] is None else row.prob(tops[0]) for row in (a, b)]
        if is_broken[1]:
            differences = math.inf, 0.0, 1.0, math.inf
        else:
            same_top = _equal(first, second)
            changed, loss = 1 - _equal(*picks), a.logprob(token_id) - _logprob_at_most(b, token_id)
            differences = kl_divergence(a, b), same_top, changed, loss
        self.figures.append(StepFigures(*differences, token_id, first, second, *probs))

    def result(self, rounding: OwnRounding | None = None) -> ScoredText:
        case, figures = self.case, np.array(self.figures).reshape(-1, len(StepFigures._fields))
        return ScoredText(
            place=case.place,
            label=case.label,
            given=case.prompt.given,
            prompt_key=Prefix.root(case.prompt).key,
            prompt_tokens=len(case.prompt.ids),
            prompt_counts=case.prompt_counts,
            figures=figures,
            is_bound=self.is_bound,
            has_unlisted=self.has_unlisted,
            cut_by=self.cut_by,
            rounding=rounding,
        )

    def _fetched(self, token_id: int, at: int, row: Row) -> Row:
        """A server's row, with the text's token and all that the settings need."""
        if isinstance(side := self.sides[at], ServerModel):
            if math.isnan(row.score(token_id)):
                row = side.cache.fetch_more(self.prefixes[at], row, row.size, False)
            if side.vocab_size == self.plan.vocabulary.size and not self.plan.settings.has_beams:
                return sufficient_row(side, self.plan, self.prefixes[at], row)
        return row

    def _pick(self, token_id: int, at: int, row: Row) -> float:
        """What the settings would pick from this row. It also moves that side's prefix on."""
        plan, prefix, reply = self.plan, self.prefixes[at], self.case.reply
        self.prefixes[at] = prefix.extend(token_id)
        is_unknown = reply and not (reply.has_settings or plan.settings.given)
        is_recorded = any(getattr(stage, "function", True) is None for stage in plan.stages)
        if is_unknown or is_recorded or plan.settings.has_beams:
            return math.nan
        d = evaluate(plan, prefix, resized(row, plan.vocabulary.size), {})
        self.prefixes[at] = replay.extended(prefix, token_id, d)
        pick, is_known = replay.known_pick(plan, prefix.position, d)
        return (-1 if pick is None else pick) if is_known else math.nan


def _top(row: Row) -> int | None:
    """Of tied tokens it is the first, as in greedy search."""
    return int(row.values.argmax()) if row.is_whole else next(iter(row.best(1)), None)


def _equal(a: float, b: float) -> float:
    return math.nan if math.isnan(a) or math.isnan(b) else float(a == b)


def _logprob_at_most(row: Row, token_id: int) -> float:
    logprob = row.logprob(token_id)
    return min(row.ceiling - row.normaliser(), 0.0) if math.isnan(logprob) else logprob


def score_batch(*arguments: Any) -> Iterator[ScoredText | LeftOut]:
    """The arguments are the sides that are models, and then a list of cases."""
    *models, batch = arguments
    yield from (case for case in batch if isinstance(case, LeftOut))
    cases = [case for case in batch if isinstance(case, Case)]
    for model in models:
        model.cache.refresh()
    try:
        if len(models) == 2:
            yield from _generated(models[0], models[1], cases)
        else:
            yield from (_logged(case, *models) for case in cases)
    finally:
        for model in models:
            forget_kv(model)


def _generated(reference: Model, candidate: Model, cases: list[Case]) -> Iterator[ScoredText]:
    """Both models take each step together, so that no logits have to be kept."""
    live = []
    for case in cases:
        plan, _ = prepare(reference, case.prompt, case.settings)
        run = Run(plan, case.prompt, observer=lambda step, scores: None)
        live.append((run, _Tally(case, plan, (reference, candidate)), list[Row]()))
    room, finished = candidate.context_length or math.inf, []
    try:
        while live:
            for run, tally, _ in live:
                if run.prefixes and run.prefixes[0].length > room:
                    tally.cut_by = _FULL
            finished += [entry for entry in live if entry[1].cut_by or not entry[0].prefixes]
            live = [entry for entry in live if entry[0].prefixes and not entry[1].cut_by]
            prefixes = [run.prefixes[0] for run, _, _ in live]
            rows = (_rows_once(model, prefixes) for model in (reference, candidate))
            for (run, tally, first_rows), own, other in zip(live, *rows, strict=True):
                with blaming(f"Prompt {tally.case.label!r}"):
                    step = run.advance_on(reference, [own])
                    tally.add(step.token_id, (step.stored[0], other))
                if tally.case.place < _ROUNDING_PROMPTS and step.index < _ROUNDING_STEPS:
                    first_rows.append(own)
    except (Exception, KeyboardInterrupt):
        # The start of a text is better than nothing, but beside whole ones it would skew the means.
        started = [entry for entry in live if entry[1].case.place == 0]
        yield from (tally.result() for _, tally, _ in [*finished, *started] if tally.figures)
        raise
    for _, tally, first_rows in finished:
        yield tally.result(own_rounding(reference, tally.prefixes[0], first_rows))


def _logged(case: Case, model: Model | None = None) -> ScoredText:
    assert case.reply
    sides: list[Any] = [reply or model for reply in case.replies]
    tally, ids = _Tally(case, case.logged_plan, sides), case.reply.token_ids
    # Only the reference's rounding is measured: the model is the reference, or wrote its replies.
    is_reference = model and (
        case.replies[1] or model.served_name == (case.reply.served_name or "")
    )
    is_measured, first_rows = is_reference and case.place < _ROUNDING_PROMPTS, list[Row]()
    with blaming(f"Reply {case.label!r}"):
        check_tokenizers(sides[0].vocabulary, sides[1].vocabulary, (*case.prompt.ids, *ids))
        along = (_rows_along(side, case, ids) for side in sides)
        for token_id, *rows in zip(ids, *along, strict=False):
            if not all(row.entries for row in rows):  # then even the token is uncertain
                is_last = len(tally.figures) == len(ids) - 1 > 0  # an EOS seldom has an entry
                tally.cut_by = None if is_last else _UNLISTED
                break
            if is_measured and len(first_rows) < _ROUNDING_STEPS:
                first_rows.append(rows[case.replies.index(None)])
            tally.add(token_id, rows)
        else:
            if len(tally.figures) < len(ids):
                tally.cut_by = _FULL if model else "the two replies part"
    return tally.result(own_rounding(model, tally.prefixes[0], first_rows) if model else None)


def _rows_along(side: Model | Trace, case: Case, ids: list[int]) -> Iterator[Row]:
    """As far as the side's own text, or its context, goes along with these tokens."""
    if isinstance(side, Trace):
        for (step, at, own), token_id in zip(side.route(), ids, strict=False):
            yield step.stored[at]
            if own != token_id:
                return
        return
    room = side.context_length and max(side.context_length - len(case.prompt.ids) + 1, 0)
    last = Prefix.root(case.prompt).extend_by(ids[:room])
    if not side.precise:
        yield from (_rows_once(side, [prefix])[0] for prefix in last.before())
        return
    fresh = [not side.cache.holds(prefix) for prefix in last.before()]
    for prefix, is_fresh, row in zip(
        last.before(), fresh, side.cache.rows_along(last), strict=True
    ):
        if is_fresh:
            side.cache.discard(prefix)
        yield row


def _rows_once(model: Model, prefixes: list[Prefix]) -> Sequence[Row]:
    """Leave the cache as it was, or memory would grow with the prompts until that is full."""
    fresh = [prefix for prefix in prefixes if not model.cache.holds(prefix)]
    rows = model.cache.rows(prefixes, entries=AMPLE_ENTRIES)
    for prefix in fresh:
        model.cache.discard(prefix)
    return rows
