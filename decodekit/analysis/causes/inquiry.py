"""Name why two runs part. Each cause needs evidence of its own, from the step where they do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Literal

from decodekit.analysis import replay
from decodekit.analysis.causes import logits
from decodekit.analysis.causes.logits import Drift
from decodekit.analysis.causes.swaps import Swaps, changes
from decodekit.analysis.other_side import OtherSide
from decodekit.checks.wording import listing, number, percent, shortened
from decodekit.config.options import OPTIONS
from decodekit.results.distributions import UNKNOWN, Distribution
from decodekit.results.mismatch import rounding
from decodekit.results.stage_result import StageResult
from decodekit.results.step import Step, evaluate
from decodekit.stages import STAGES
from decodekit.stages.base import REMOVED
from decodekit.tokens.prefix import Prompt
from decodekit.trace import Trace

Cause = Literal["prompt", "reporting", "weights", "settings", "noise", "unexplained"]

# The tolerance for logits, in multiples of the usual rounding error: the largest of many errors
# exceeds that, and more so between a model and its own copy in 16 bits.
_TOLERANCE, _CAST_TOLERANCE = 2, 4
_FITTED_STEPS, _MOST_RESIDUAL = 8, 0.15  # of a line that is fitted through both sides' entries
_DRAWABLE = 1e-6  # the least probability of a token that chance is blamed for
_NOT_BLAMED = (
    "seed",
    "max_trace_bytes",
    "num_return_sequences",
    "do_sample",
    "chat_template_kwargs",
)
_ENDING = ("max_new_tokens", "max_length", "eos_token_id", "stop_strings")
_ENDINGS = {"length": _ENDING[:2], "eos": ("eos_token_id",), "stop": ("stop_strings",)}
_SEARCH = ("num_beams", "length_penalty", "early_stopping", "stochastic_beams", "forced_token_ids")
# They never remove the best token, so they cannot explain a greedy run.
_KEEP_THE_BEST = tuple(n for n, s in STAGES.items() if s.sampling_only and s.value_acts_as == "cut")


@dataclass
class Inquiry:
    a: Trace
    side: OtherSide
    places: Sequence[tuple[replay.Place, Step]]
    drifts: Sequence[Drift]  # from the first step on; none if the sides share their logits

    def explain(self, t: int | None, other_id: int | None) -> tuple[Cause | None, list[str]]:
        """The cause of a parting at step `t`, where b has that token, and sentences of evidence."""
        prompt = self._prompt()
        reporting = None if prompt else self._reporting()
        # Another prompt moves the logits anyway, and so does the way in which they are reported.
        worst = None if prompt or reporting else self._worst()
        if t is None:
            found = prompt or reporting or (worst and self._weights(worst))
            return None, [f"The runs do not part, although {found}."] if found else []
        here = worst and self._at_the_parting(t, other_id)
        causes: dict[Cause, str | None] = {
            "prompt": prompt,
            "reporting": reporting,
            "weights": here and self._weights(here),
            "settings": self._settings(t, other_id, logits_agree=not (prompt or here)),
        }
        named = {cause: text for cause, text in causes.items() if text}
        if "weights" in named and "settings" in named and not self._logits_change_pick(t):
            named["weights"] = named.pop("weights")  # listed last, so the settings are the cause
        if not named:
            noise = self._noise(t, other_id)
            named = {"noise": noise} if noise else {"unexplained": self._unexplained(t)}
        aside = [f"Elsewhere, {self._weights(worst)}."] if worst and not here else []
        return next(iter(named)), [*(f"{cause}: {text}." for cause, text in named.items()), *aside]

    @property
    def _noise_differs(self) -> bool:
        """Whether either side drew with random numbers that the other did not have."""
        b = self.side.trace
        if replay.is_foreign_draw(self.a) or (b and replay.is_foreign_draw(b)):
            return True
        return bool(b and b.settings.sampling and b.settings.seed != self.a.settings.seed)

    @property
    def _has_text(self) -> bool:
        """Whether either side's tokens were read from a text, and not reported by an engine."""
        return any(x and x.tokens_from != "engine" for x in (self.a, self.side.trace))

    def _sides(self, t: int) -> tuple[Distribution, Distribution]:
        (step, row), record = self.places[t]
        return step.distribution(row), record.distribution()

    def _prompt(self) -> str | None:
        if self.side.shares_logits:
            return None
        a, b = self.a.prompt, self.side.prompt
        counts = self.a.prompt_count, self.side.trace and self.side.trace.prompt_count
        own, other = (count or len(p.input_ids) for count, p in zip(counts, (a, b), strict=True))
        ids = [list(p.input_ids) for p in (a, b)]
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

    def _reporting(self) -> str | None:
        """Whether one side's entries are the other's logits after some of the settings."""
        origins = self.a.logits_from, self.side.logits_from
        if origins == ("model", "model") or not self._worst():
            return None
        at = int(origins[0] == "model")  # the side that reports
        plan, count = (self.a.plan, self.side.plan)[at], min(len(self.drifts), _FITTED_STEPS)
        pairs = [
            (step.stored[row], record.stored[0]) for (step, row), record in self.places[:count]
        ]
        prefixes = [record.prefixes[0] for _, record in self.places[:count]]
        try:
            own = [
                evaluate(plan, p, pair[1 - at], {}) for p, pair in zip(prefixes, pairs, strict=True)
            ]
        except ValueError:  # a recorded stage cannot run on other input
            return None
        for place, stage in enumerate([None, *plan.stages]):
            rows = [(d.raw, *d.stages)[place].row for d in own]
            line = logits.line_through([pair[at] for pair in pairs], rows)
            if line and line.slope > 0 and line.residual <= _MOST_RESIDUAL * max(line.slope, 1):
                steps = [stage.name] if stage else []
                if abs(line.slope - 1) > 0.03:
                    steps.append(f"a temperature of {1 / line.slope:.2g}")
                is_cut = all(math.exp(pair[at].tail) < 1e-4 for pair in pairs)
                if not (steps or is_cut):
                    return None
                return (
                    f"{'ab'[at]} reports its log-probabilities from after "
                    f"{listing(steps) or 'a cut'}. A line through both sides' top entries has a "
                    f"slope of {line.slope:.3g} and misses none by more than {line.residual:.1g}, "
                    "so the models agree"
                )
        return None

    def _worst(self) -> Drift | None:
        """The step whose logits differ most, if that is beyond rounding."""
        worst = max(self.drifts, key=lambda d: d.gap / self._tolerance(d), default=None)
        return worst if worst and worst.gap > self._tolerance(worst) else None

    def _at_the_parting(self, t: int, other_id: int | None) -> Drift | None:
        """Logits that differ elsewhere count here only if they differ here, or decide this step."""
        if t >= len(self.drifts):
            is_unseen = self.a.settings.has_beams or t >= len(self.places)
            return self._worst() if is_unseen else None
        here = self.drifts[t]
        if here.gap > self._tolerance(here):
            return here
        # A beam search weighs all of its steps together.
        is_decided = (
            other_id is not None and not self._noise_differs and self._logits_change_pick(t)
        )
        return self._worst() if is_decided or self.a.settings.has_beams else None

    def _logits_change_pick(self, t: int) -> bool:
        """Whether a's settings would pick otherwise from b's logits, as far as that is known."""
        if t >= len(self.places) or self._noise_differs or self.a.settings.has_beams:
            return True
        try:
            swapped = self.places[t][1].distribution(0, self.a.plan)
        except ValueError:
            return True
        return replay.known_pick(self.a.plan, t, swapped) != (self.a.token_ids[t], True)

    def _weights(self, worst: Drift) -> str:
        sides = [d.raw for d in self._sides(worst.step)]
        own, theirs = (_chance(result, worst.token_id) for result in sides)
        traces = filter(None, (self.a, self.side.trace))
        unseen = any(trace.prompt_count or not trace.prompt.ids for trace in traces)
        size = logits.size_of(self.drifts, not all(result.row.is_whole for result in sides))
        return (
            f"before any setting, “{self.a.vocabulary.label(worst.token_id)}” at step {worst.step} "
            f"has {own} in a and {theirs} in b: a gap of {worst.gap:.2g} in log-probability, where "
            f"rounding explains {self._tolerance(worst):.2g}. {size}. {self._difference(worst)}"
            + ", unless the server read other prompt tokens"
            * unseen
        )

    def _difference(self, worst: Drift) -> str:
        """What is known of how the models differ."""
        a, b = self.a.identity, self.side.identity
        is_same = a.weights is not None and a.weights == b.weights
        if (config := logits.config_changes(a, b)) and (is_same or len(config) <= 3):
            start = (
                "The weights are the same, and the configs differ"
                if is_same
                else "The configs differ"
            )
            return f"{start}: {shortened(listing(config), 300)}"
        first = next(d.step for d in self.drifts if d.gap > self._tolerance(d))
        position = len(self.a.prompt.ids) + first - 1 if first and self.a.prompt.ids else None
        own, other, prompt = self.a.model, self.side.usable_model, self.a.prompt
        can_run = is_same and not (first or prompt.source or self.a.model_mismatch())
        if can_run and own and other:  # they differ within the prompt
            position = logits.first_position(own, other, prompt, self._tolerance(worst))
        if is_same or (position and first >= 3):
            start = "The weights are the same, but the model" if is_same else "The model"
            since = "" if position is None else f" from position {position:,} on"
            hint = ", as with a sliding window or a RoPE setting that was lost" * bool(position)
            return f"{start} computes differently{since}{hint}"
        return "That is another checkpoint, adapter, quantisation or precision, or other code"

    def _tolerance(self, drift: Drift) -> float:
        a, b = self.a.identity, self.side.identity
        dtypes = [dtype for dtype in (a.dtype, b.dtype) if dtype and "float" in dtype]
        is_cast = len(set(dtypes)) > 1 and self.a.model_name == self.side.name
        if self.a.logits_from != "model" or self.side.logits_from != "model":
            dtypes.append("float16")  # a server's KV cache, whatever its weights
        if a.weights and a.weights == b.weights:
            dtypes.append(a.dtype or "float32")  # a quantised model against itself
        return (_CAST_TOLERANCE if is_cast else _TOLERANCE) * rounding(drift.logit, *dtypes)

    def _settings(self, t: int, other_id: int | None, logits_agree: bool) -> str | None:
        """Which settings part the runs at step `t`: stated ones, or else a server's own."""
        own, other = self.a.settings, self.side.plan.settings
        if other_id is None and (ending := self._ending(t)):
            return ending
        if (
            t >= len(self.places)
            or own.has_beams
            or other.has_beams
            or any(changes(own, other, _SEARCH))
        ):
            names = [name for name in OPTIONS if name not in (*_NOT_BLAMED, *_ENDING)]
            modes = ["one samples and the other does not"] * (own.sampling != other.sampling)
            rules = ["their presets' stages differ"] * (self.a.stages != self.side.plan.stages)
            return listing([*modes, *changes(own, other, names)] or rules) or None
        (a, b), token_id = self._sides(t), self.a.token_ids[t]
        ruled_out = self._ruled_out(b, "b", token_id, t)
        unknown = [x and not x.has_settings for x in (self.a, self.side.trace)]
        if not any(unknown) and (blamed := self._swaps(t).blamed()):
            return "; ".join(filter(None, (listing(blamed), ruled_out)))
        if other_id is not None and self._is_tie(t, other_id):
            return None
        # A text has no logits of its own, so another model could have written it just as well.
        if any(unknown) and (logits_agree or not self._has_text):
            found = ruled_out if unknown[0] else self._ruled_out(a, "a", other_id, t)
            return (
                found if not self._has_text or self._is_plausible(t, other_id, raw=True) else None
            )
        if self._has_text:
            return None
        unstated = self._ruled_out(a, "a", token_id, t) or self._ruled_out(b, "b", other_id, t)
        if logits_agree and self.a.logits_from == "reply" and self.drifts[t:]:
            unstated = unstated or ruled_out  # its own entries may not show what it passed over
        return (
            unstated and f"{unstated}, yet it wrote that: its server applied a setting of its own"
        )

    def _swaps(self, t: int) -> Swaps:
        (step, row), record = self.places[t]
        own = record.stored[0] if step.approximate else step.stored[row]
        prefix = record.prefixes[0] if step.approximate else step.prefixes[row]
        return Swaps(
            (self.a.plan, record.plan), self._sides(t), prefix, own, not self._noise_differs
        )

    def _ending(self, t: int) -> str | None:
        """The rule that ends one run at step `t`. A reply that just stops has drawn its EOS."""
        shorter = self.a if len(self.a.token_ids) == t else self.side.trace
        reason = shorter.finish_reason if shorter else None
        names = _ENDINGS.get(reason or "", _ENDING)
        differing = list(changes(self.a.settings, self.side.plan.settings, names))
        if differing or reason in ("length", "context"):
            return f"one run ends at step {t}: {listing(differing) or 'it has reached its limit'}"
        return None

    def _ruled_out(self, d: Distribution, name: str, token_id: int | None, t: int) -> str | None:
        stage = None if token_id is None else d.removed_by(token_id)
        if token_id is None or stage in (None, UNKNOWN):
            return None
        if stage == "greedy" or (stage in _KEEP_THE_BEST and d.final.name == "greedy"):
            stage = "greedy search"  # whichever filter came before it
        return f"{name}'s {stage} rules out “{self.a.vocabulary.label(token_id)}” at step {t}"

    def _leads(self, t: int, other_id: int, unfiltered: bool = False) -> list[float]:
        """How far each side puts a's token above b's."""
        results = [d.unfiltered if unfiltered else d.raw for d in self._sides(t)]
        return [r.row.score(self.a.token_ids[t]) - r.row.score(other_id) for r in results]

    def _is_tie(self, t: int, other_id: int) -> bool:
        """Whether the sides' logits rank the two tokens differently, or hardly tell them apart."""
        own, other = self._leads(t, other_id)
        return other < 0 < own or any(
            abs(x) <= rounding(0.0) for x in self._leads(t, other_id, True)
        )

    def _is_plausible(self, t: int, other_id: int | None, raw: bool = False) -> bool:
        """Whether each side could have drawn the other's token."""
        if t >= len(self.places):
            return True
        a, b = (d.raw if raw else d.final for d in self._sides(t))
        pairs = [(b, self.a.token_ids[t]), *([(a, other_id)] if other_id is not None else [])]
        return not any(
            result.row.prob(i) < _DRAWABLE or result.row.score(i) == REMOVED for result, i in pairs
        )

    def _noise(self, t: int, other_id: int | None) -> str | None:
        """Whether other random numbers, or rounding, part the runs at step `t`."""
        b, here = self.side.trace, next(iter(self.drifts[t:]), None)
        gap = here.gap if here else 0.0
        agree = f"the log-probabilities agree to {gap:.1g}" if gap else "the logits are the same"
        if not (here or self.side.shares_logits):
            agree = "the logits there cannot be compared"
        if self._noise_differs and self._is_plausible(t, other_id):
            if b and not (replay.is_foreign_draw(self.a) or replay.is_foreign_draw(b)):
                return f"{agree}, but the seeds are {self.a.settings.seed} and {b.settings.seed}"
            unknown = not (self.a.has_settings and (b or self.a).has_settings)
            how = "one side's settings are unknown" if unknown else "the stated settings act alike"
            return f"{agree} and {how}; each engine draws with its own random numbers"
        if other_id is None or t >= len(self.places):
            return None
        own, other = self._leads(t, other_id)
        room = self._tolerance(here) if here else rounding(0.0)
        # Rounding can also move a token across a cut, or tip a draw or a search.
        is_nudged = bool(gap) and (self.a.settings.has_beams or self._logits_change_pick(t))
        is_nudged &= (
            self.a.settings.sampling
            or self.a.settings.has_beams
            or min(abs(own), abs(other)) <= room
        )
        if not (is_nudged or self._is_tie(t, other_id)):
            return None
        first, second = (f"“{self.a.vocabulary.label(i)}”" for i in (self.a.token_ids[t], other_id))
        dtypes = self.a.dtype, self.side.identity.dtype
        between = f" between {dtypes[0]} and {dtypes[1]}" * (all(dtypes) and dtypes[0] != dtypes[1])
        return (
            f"rounding{between} decides step {t}. There {first} leads {second} by "
            f"{number(own, '.2g')} in a and by {number(other, '.2g')} in b, and rounding can move "
            f"a logit by {room:.2g}"
        )

    def _unexplained(self, t: int) -> str:
        if self._has_text:
            return (
                f"a text has no logits of its own, so at step {t} another model, prompt or setting "
                "cannot be told apart. Ask the server for log-probabilities"
            )
        return f"nothing that is known of the prompts, logits and settings accounts for step {t}"


def _chance(result: StageResult, token_id: int) -> str:
    known = not math.isnan(prob := float(result.probs[token_id]))
    return percent(prob) if known else "a place below the listed ones"


def _kind(prompt: Prompt) -> type | None:
    return type(prompt.given[0]) if prompt.given else None
