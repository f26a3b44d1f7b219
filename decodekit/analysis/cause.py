"""Why two runs part. The first cause is blamed: the prompt, the weights, the settings, noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Literal, NamedTuple

import torch

from decodekit.analysis import replay
from decodekit.analysis.other_side import OtherSide
from decodekit.checks.wording import listing, percent, shortened
from decodekit.config.options import OPTIONS
from decodekit.config.settings import UNKNOWN as UNKNOWN_ORIGIN
from decodekit.config.settings import Settings
from decodekit.results.distributions import UNKNOWN, Distribution
from decodekit.results.mismatch import rounding
from decodekit.results.stage_result import StageResult, total_variation
from decodekit.results.step import Step
from decodekit.results.trace_data import TraceData
from decodekit.stages import STAGES
from decodekit.tokens.prefix import Prompt

Cause = Literal["prompt", "weights", "settings", "noise"]

_LIKELY = math.log(0.01)  # rounding is judged on tokens that could be picked
_USUAL_LOGIT = 32.0  # for log-probabilities, which do not show how large the logits were
_MANY = 2  # the largest of many rounding errors, against the usual one
_SAME = 1e-4  # total variation
_IDLE = ("seed", "max_trace_bytes", "num_return_sequences", "do_sample", "chat_template_kwargs")
_ENDING = ("max_new_tokens", "max_length", "eos_token_id", "stop_strings")
_ENDINGS = {"length": _ENDING[:2], "eos": ("eos_token_id",), "stop": ("stop_strings",)}
_SEARCH = ("num_beams", "length_penalty", "early_stopping", "stochastic_beams", "forced_token_ids")
# They never remove the best token, so they are the last to blame when greedy runs part.
_SPARE_THE_BEST = tuple(
    n for n, s in STAGES.items() if s.sampling_only and s.value_acts_as == "cut"
)


class Drift(NamedTuple):
    """The likely token on which two raw distributions disagree most."""

    gap: float  # between its log-probabilities; at least this, if one is only bounded
    step: int
    token_id: int
    logit: float  # the size of the logits


def drift(t: int, a: StageResult, b: StageResult) -> Drift:
    (known_a, most_a), (known_b, most_b) = _logprobs(a), _logprobs(b)
    gaps = [(x - y).where(x >= _LIKELY, 0) for x, y in ((known_a, most_b), (known_b, most_a))]
    gap, token_id = torch.maximum(*gaps).nan_to_num(0, math.inf, 0).max(0)
    true = [r for r in (a, b) if not r.row.is_logprobs]
    sizes = (abs(float(r.scores[i])) for r in true for i in r.best(1))
    return Drift(float(gap), t, int(token_id), max(sizes, default=_USUAL_LOGIT))


def _logprobs(result: StageResult) -> tuple[torch.Tensor, torch.Tensor]:
    """With unknown ones as NaN, and as high as they can be."""
    total = result.row.normaliser()
    return result.scores.cpu() - total, result.highest.cpu() - total


@dataclass
class Inquiry:
    a: TraceData
    side: OtherSide
    places: Sequence[tuple[replay.Place, Step]]
    drifts: Sequence[Drift]  # none if the sides share their logits

    def explain(self, t: int | None, other_id: int | None) -> tuple[Cause | None, list[str]]:
        """The cause of a parting at step `t`, where b has that token, and sentences of evidence."""
        prompt = self._prompt()
        weights = None if prompt else self._weights()  # another prompt moves them anyway
        if t is None:
            found = prompt or weights
            return None, [f"The runs do not part, although {found}."] if found else []
        settings = self._settings(t, other_id)
        causes: dict[Cause, str | None] = {
            "prompt": prompt,
            "weights": weights,
            "settings": settings,
        }
        if not (named := {cause: text for cause, text in causes.items() if text}):
            named = {"noise": self._noise(t)}
        return next(iter(named)), [f"{cause}: {text}." for cause, text in named.items()]

    def _prompt(self) -> str | None:
        if self.side.shares_logits:
            return None
        a, b = self.a.prompt, self.side.prompt
        counts = self.a.prompt_count, self.side.trace and self.side.trace.prompt_count
        own, other = (
            count or len(p.source or p.ids) for count, p in zip(counts, (a, b), strict=True)
        )
        ids = [list(p.source or p.ids) for p in (a, b)]
        if all(ids) and (own, other) == tuple(map(len, ids)) and ids[0] != ids[1]:
            at = len(commonprefix(ids))  # noqa: RUF071
            texts = [
                shortened("".join(map(self.a.vocabulary.label, x[at : at + 12])), 48) for x in ids
            ]
            return (
                f"a read {own:,} prompt tokens and b {other:,}. From token {at} on, a has "
                f"“{texts[0]}” and b “{texts[1]}”"
            )
        if own and other and own != other:
            hint = ", as with another chat template, system prompt or BOS" * (a.given == b.given)
            return f"a read {own:,} prompt tokens and b {other:,}{hint}"
        if not all(ids) and _kind(a) is _kind(b) is not None and a.given != b.given:
            return "the prompts were different as given"
        return None

    def _weights(self) -> str | None:
        worst = max(self.drifts, key=lambda d: d.gap / self._tolerance(d), default=None)
        if not worst or worst.gap <= self._tolerance(worst):
            return None
        (step, row), other = self.places[worst.step]
        sides = step.distribution(row).raw, other.distribution().raw
        own, theirs = (_chance(result, worst.token_id) for result in sides)
        traces = filter(None, (self.a, self.side.trace))
        unseen = any(trace.prompt_count or not trace.prompt.ids for trace in traces)
        return (
            f"before any setting, “{self.a.vocabulary.label(worst.token_id)}” at step {worst.step} "
            f"has {own} in a and {theirs} in b: a gap of {worst.gap:.2g} in log-probability, where "
            f"rounding explains {self._tolerance(worst):.2g}. That is another checkpoint, adapter, "
            "quantisation or precision" + ", unless the server read other prompt tokens" * unseen
        )

    def _tolerance(self, drift: Drift) -> float:
        dtypes = [
            dtype
            for dtype in (self.a.dtype, self.side.identity.dtype)
            if dtype and "float" in dtype
        ]
        if self.a.logits_from != "model" or self.side.logits_from != "model":
            dtypes.append("float16")  # a server's KV cache, whatever its weights
        if self.a.identity.weights and self.a.identity.weights == self.side.identity.weights:
            dtypes.append(self.a.dtype or "float32")  # a quantised model against itself
        return _MANY * rounding(drift.logit, *dtypes)

    def _settings(self, t: int, other_id: int | None) -> str | None:
        own, other = self.a.settings, self.side.plan.settings
        if other_id is None and (ending := self._ending(t)):
            return ending
        names = [name for name in OPTIONS if name not in (*_IDLE, *_ENDING)]
        changes = list(_changes(own, other, names))
        if not any(side.sampling or side.has_beams for side in (own, other)):
            weighty = _changes(own, other, [name for name in names if name not in _SPARE_THE_BEST])
            changes = list(weighty) or changes
        if own.sampling != other.sampling:
            changes.insert(
                0, "a samples and b does not" if own.sampling else "b samples and a does not"
            )
        if not changes and self.a.stages != self.side.plan.stages:
            presets = (f"the {s.preset} preset" if s.preset else "no preset" for s in (own, other))
            changes = ["a has {} and b has {}, so their stages differ".format(*presets)]
        searches = own.has_beams or other.has_beams or any(_changes(own, other, _SEARCH))
        if t >= len(self.places) or searches:
            return listing(changes) or None
        (step, row), record = self.places[t]
        a, b, token_id = step.distribution(row), record.distribution(), self.a.token_ids[t]
        ruled_out = self._ruled_out(b, "b", token_id, t)
        unknown = [x and not x.has_settings for x in (self.a, self.side.trace)]
        if changes and not any(unknown) and self._acts(step, row, record):
            return "; ".join(filter(None, (listing(changes), ruled_out)))
        if other_id is not None and _is_tie(a, b, token_id, other_id):
            return None
        if any(unknown):
            return ruled_out if unknown[0] else self._ruled_out(a, "a", other_id, t)
        unstated = self._ruled_out(a, "a", token_id, t) or self._ruled_out(b, "b", other_id, t)
        return (
            unstated and f"{unstated}, yet it wrote that: its server applied a setting of its own"
        )

    def _ending(self, t: int) -> str | None:
        """The rule that ends one run at step `t`. A reply that just stops has drawn its EOS."""
        shorter = self.a if len(self.a.token_ids) == t else self.side.trace
        reason = shorter.finish_reason if shorter else None
        names = _ENDINGS.get(reason or "", _ENDING)
        changes = list(_changes(self.a.settings, self.side.plan.settings, names))
        if changes or reason in ("length", "context"):
            return f"one run ends at step {t}: {listing(changes) or 'it has reached its limit'}"
        return None

    def _acts(self, step: Step, row: int, record: Step) -> bool:
        """Whether the two plans could make different things of the same logits."""
        place, plan = ((record, 0), self.a.plan) if step.approximate else ((step, row), record.plan)
        try:
            finals = (place[0].distribution(place[1], p).final for p in (None, plan))
            return not total_variation(*finals) <= _SAME
        except ValueError:  # a recorded stage cannot run on other input
            return True

    def _ruled_out(self, d: Distribution, name: str, token_id: int | None, t: int) -> str | None:
        stage = None if token_id is None else d.removed_by(token_id)
        if token_id is None or stage in (None, UNKNOWN):
            return None
        if stage == "greedy" or (stage in _SPARE_THE_BEST and d.final.name == "greedy"):
            stage = "greedy search"  # whichever filter came before it
        return f"{name}'s {stage} rules out “{self.a.vocabulary.label(token_id)}” at step {t}"

    def _noise(self, t: int) -> str:
        b, gap = self.side.trace, max((d.gap for d in self.drifts), default=0.0)
        agree = f"the log-probabilities agree to {gap:.1g}" if gap else "the logits are the same"
        if replay.is_foreign_draw(self.a) or (b and replay.is_foreign_draw(b)):
            unknown = not (self.a.has_settings and (b or self.a).has_settings)
            how = "one side's settings are unknown" if unknown else "the stated settings act alike"
            return f"{agree} and {how}; each engine draws with its own random numbers"
        if b and b.settings.sampling and b.settings.seed != self.a.settings.seed:
            return f"{agree}, but the seeds are {self.a.settings.seed} and {b.settings.seed}"
        return f"{agree}, and step {t} is so close that rounding decides it"


def _is_tie(a: Distribution, b: Distribution, own_id: int, other_id: int) -> bool:
    """Whether the sides' logits rank the two tokens differently, or hardly tell them apart."""
    results = a.raw, b.raw, a.unfiltered, b.unfiltered
    own, other, *adjusted = (float(r.scores[own_id] - r.scores[other_id]) for r in results)
    return other < 0 < own or any(abs(lead) <= rounding(0.0) for lead in adjusted)


def _changes(a: Settings, b: Settings, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        is_known = UNKNOWN_ORIGIN not in (a.origin(name), b.origin(name))
        if is_known and (own := getattr(a, name)) != (other := getattr(b, name)):
            needs = OPTIONS[name].needs
            if not needs or any(getattr(s, n) != OPTIONS[n].default for s in (a, b) for n in needs):
                yield f"{name} is {_value(own)} in a and {_value(other)} in b"


def _value(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else shortened(repr(value), 40)


def _chance(result: StageResult, token_id: int) -> str:
    known = not math.isnan(prob := float(result.probs[token_id]))
    return percent(prob) if known else "a place below the listed ones"


def _kind(prompt: Prompt) -> type | None:
    return type(prompt.given[0]) if prompt.given else None
