"""A finding, and the evidence that the checks share."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

from decodekit.analysis.findings.markup import turns_in
from decodekit.analysis.findings.symptoms import Written, text_of
from decodekit.analysis.replay import replan
from decodekit.checks import limits
from decodekit.checks.wording import shortened
from decodekit.config.options import OPTIONS
from decodekit.config.plan import Plan
from decodekit.config.settings import ARGUMENT, PRESET
from decodekit.results.distributions import Distribution
from decodekit.results.stage_result import StageResult
from decodekit.results.step import TokenSummary
from decodekit.results.trace_data import TraceData
from decodekit.stages.base import Stage
from decodekit.stages.own.custom import Custom
from decodekit.trace import Trace

Changes = dict[str, Any]
_BEFORE = 512  # tokens of a prompt's end that the checks of a text look at


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str  # the evidence
    steps: tuple[int, ...]  # where it shows; empty if it is about the prompt or the settings
    suggestion: Changes = field(hash=False)  # for trace.rerun(**suggestion)
    alarm: bool = True  # False for a mere note
    prompt_positions: tuple[int, ...] = ()  # the faulty tokens, in trace.prompt_tokens()
    caused_by: str | None = None  # for a symptom, the kind of the finding that explains it
    # Only once the suggestion has been tried: whether the symptom went and no new alarm came.
    cured: bool | None = None
    after: Trace | None = field(default=None, compare=False, repr=False)  # that run
    outcome: str = ""  # what happened there, in words

    def __str__(self) -> str:
        changes = ", ".join(
            f"{name}={shortened(repr(value), 160)}" for name, value in self.suggestion.items()
        )
        advice = f" Try {changes}." if changes else ""
        if self.outcome:
            advice = f" Tried{' ' * bool(changes)}{changes}: {self.outcome}."
        return f"{self.kind}: {self.message}{advice}"


class Evidence:
    """One sequence of a trace, with the figures and phrases that several checks need."""

    def __init__(self, trace: TraceData, sequence: int) -> None:
        self.trace, self.settings, self.route = trace, trace.settings, trace.route(sequence)
        self.index = int(sequence) % len(trace.sequences)
        self.sequence = trace.sequences[self.index]
        self.ids, self.logprobs = self.sequence.token_ids, self.sequence.logprobs
        # The steps whose tokens were not forced.
        self.free = range(len(self.settings.forced_token_ids), len(self.ids))

    @cached_property
    def summaries(self) -> list[TokenSummary]:
        return [step.summary(row, token_id) for step, row, token_id in self.route]

    @cached_property
    def places(self) -> list[int]:
        """The position of each of the prompt's ids among its tokens, which include padding."""
        masked = dict(self.trace.prompt.masked)
        return [i for i in range(len(self.trace.prompt.padded())) if i not in masked]

    @cached_property
    def written(self) -> Written:
        trace, text, reason = self.trace, self.sequence.text, self.sequence.finish_reason
        given: Any = trace.prompt.given
        messages = given if trace.prompt.is_chat else ()
        before = self.spelled(trace.prompt.ids[-_BEFORE:])
        if trace.conventions.chat and trace.prompt.ids and not messages:  # a template, written out
            whole = self.spelled(trace.prompt.ids)
            turns = turns_in(whole, trace.conventions.chat)
            messages = [{"role": role, "content": whole[a:b]} for role, a, b in turns if a < b]
        if not trace.prompt.ids:
            before = given if isinstance(given, str) else ""
            before = text_of(given[-1]) if messages and given[-1]["role"] == "assistant" else before
        # A schema that decodekit applied itself has findings of its own.
        must_be_json = bool(self.settings.json_schema) and trace.is_secondhand
        return Written(text, reason, messages, before, must_be_json, self.spelled(self.ids))

    def steps_of(self, span: tuple[int, int] | None) -> tuple[int, ...]:
        """The steps that wrote these bytes of the text. None stands for the last."""
        vocabulary, text = self.trace.vocabulary, self.sequence.text.encode()
        pieces = [vocabulary.piece(i) for i in self.ids]
        shown = (
            len(piece) * (i not in vocabulary.special_ids or piece in text)
            for i, piece in zip(self.ids, pieces, strict=True)
        )
        ends, last = list(accumulate(shown)), len(self.ids) - 1
        first, final = (
            (bisect_right(ends, at) for at in (span[0], span[1] - 1)) if span else (last, last)
        )
        return tuple(range(max(min(first, last), 0), min(final, last) + 1))

    def longer(self, least: int) -> Changes:
        """Changes that raise the length limit fourfold, and to at least `least`."""
        settings = self.settings
        most = min(limits.STEPS, limits.RUN_TOKENS // settings.max_rows)
        count = max(len(self.ids), settings.max_new_tokens or 0)
        changes: Changes = {"max_new_tokens": min(max(4 * count, least), most)}
        return changes | ({"max_length": None} if settings.max_length else {})

    def favourites(self, t: int, count: int) -> dict[int, float]:
        """The model's own best tokens at a step with their probabilities, as far as known."""
        if t >= len(self.route):
            return {}
        raw = self.raw(t)
        return {i: prob for i in raw.best(count) if (prob := probability(raw, i)) > 0}

    def spelled(self, ids: Iterable[int]) -> str:
        return self.trace.vocabulary.spell(ids).decode(errors="replace")

    def about_prompt(
        self, kind: str, message: str, positions: Iterable[int], repaired: Any, alarm: bool = True
    ) -> Finding:
        changes = {} if self.trace.unrepeatable else {"prompt": repaired}
        return Finding(kind, message, (), changes, alarm, tuple(sorted(positions)))

    def raw(self, t: int) -> StageResult:
        """`distribution(t).raw`, without the work of the stages."""
        step, row, _ = self.route[t]
        return StageResult("raw", None, step.stored[row])

    def distribution(self, t: int, plan: Plan | None = None) -> Distribution:
        step, row, _ = self.route[t]
        return step.distribution(row, plan)

    def token(self, token_id: int) -> str:
        return f"“{self.trace.vocabulary.label(token_id)}”"

    def assignment(self, name: str) -> str:
        value = getattr(self.settings, name)
        return name if isinstance(value, tuple | str) else f"{name}={value}"

    def setting(self, name: str) -> str:
        """A setting with its value and, unless it was passed, its origin."""
        text, origin = self.assignment(name), self.settings.origin(name)
        source = f"{self.settings.preset} default" if origin == PRESET else origin
        return text if origin == ARGUMENT else f"{text} ({source})"

    def cause(self, stage: Stage) -> str:
        is_setting = stage.name in OPTIONS and not isinstance(stage, Custom)
        return self.setting(stage.name) if is_setting else f"the stage {stage.name}"

    def sampling_on(self) -> Changes:
        cold = self.settings.temperature <= 0
        return {"do_sample": True} | ({"temperature": 1.0} if cold else {})

    def repair(
        self, culprit: Callable[[Plan], Stage | None], gentler: Callable[[Stage], list[Changes]]
    ) -> Changes:
        """Change stages, one at a time, until `culprit` finds none to blame.

        A stage's `gentler` changes are tried first, and then it is switched off.
        """
        changes: Changes = {}
        plan, tried = self.trace.plan, []
        try:
            while stage := culprit(plan):
                options = (*gentler(stage), *_switched_off(plan, stage))
                if not (change := next((o for o in options if o not in tried), None)):
                    break
                tried.append(change)
                changes |= change
                plan = replan(self.trace, changes)
        except ValueError:
            pass  # a recorded stage cannot run on other input, so this much goes unchecked
        return changes


def probability(result: StageResult, token_id: int) -> float:
    """In float64, as for a partial row, so that a compact trace rounds to the same figure."""
    score = result.row.score(token_id)
    return 0.0 if score == -math.inf else math.exp(score - result.row.normaliser())


def displacing_stage(d: Distribution, token_ids: Sequence[int]) -> StageResult | None:
    """The stage that took the first place from these tokens, if no later stage gave it back.

    A token whose score is unknown counts as first for as long as its upper bound allows.
    """
    blamed = None
    for result in d.stages:
        rival = result.scores.nan_to_num(-math.inf).max()
        is_first = result.survivors != 0 and result.highest[list(token_ids)].max() >= rival
        blamed = None if is_first else blamed or result
    return blamed


def _switched_off(plan: Plan, stage: Stage) -> Iterator[Changes]:
    if isinstance(stage, Custom):
        yield {"stages": [s for s in plan.settings.stages if s != stage]}
    elif stage.name in OPTIONS:
        yield {stage.name: OPTIONS[stage.name].default}
    elif stage.name != "greedy":
        yield {"preset": None}  # an engine's quirk has no setting
