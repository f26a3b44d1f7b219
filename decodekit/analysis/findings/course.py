"""Findings about how a text goes on and ends: it loops, may not stop, or is cut off."""

import numpy as np

from decodekit import limits
from decodekit.analysis.findings.base import Case, Changes, Finding, percent
from decodekit.analysis.replay import context_of, pick, replan
from decodekit.distributions import Distribution
from decodekit.pipeline import Plan
from decodekit.settings import ARGUMENT
from decodekit.stages.base import Stage
from decodekit.vocabulary import visible

_LONGEST_PERIOD = 256
_SHORT_LOOP, _LONG_LOOP = 8, 16  # tokens
_BREAK_WITHIN = 6  # repeated tokens; no loop is reported with fewer
_AMPLE_TOKENS = 256


def loop(case: Case) -> Finding | None:
    found = _longest_loop(case.ids[case.free.start :], case.trace.finish_reason != "eos")
    if not found:
        return None
    length, period, start = found
    start += case.free.start
    phrase = visible(b"".join(map(case.trace.vocabulary.piece, case.ids[start : start + period])))
    phrase = phrase if len(phrase) <= 60 else f"{phrase[:59]}…"
    steps = range(start, start + length)
    belief = np.mean([case.summaries[t].raw_prob for t in steps[-period:]])
    message = (
        f"“{phrase}” comes {length // period} times in a row from step {start}. In the last "
        f"round, the model gives its tokens {percent(float(belief))} on average."
    )
    repeats = steps[period : period + _BREAK_WITHIN]
    return Finding("loop", message, tuple(steps), _loop_breaker(case, repeats))


def _longest_loop(ids: list[int], open_ended: bool) -> tuple[int, int, int] | None:
    """(length, period, start). A loop that the text gets out of needs more evidence."""
    tokens, found = np.array(ids), []
    for period in range(1, min(len(ids) // 2, _LONGEST_PERIOD) + 1):
        same = np.concatenate([[False], tokens[period:] == tokens[:-period], [False]])
        runs = np.flatnonzero(np.diff(same)).reshape(-1, 2)
        for start, stop in runs[runs[:, 1] - runs[:, 0] >= _BREAK_WITHIN].tolist():
            length = stop - start + period
            thrice, long = length >= 3 * period, length >= _LONG_LOOP
            if (thrice and long) or (
                open_ended
                and start + length == len(ids)
                and ((thrice and length >= _SHORT_LOOP) or (long and length >= 2 * period))
            ):
                found.append((length, period, start))
    return max(found, key=lambda item: (item[0], -item[1]), default=None)


def _loop_breaker(case: Case, repeats: range) -> Changes:
    """The mildest remedy of this engine that breaks the recorded loop early."""
    settings = case.settings
    if settings.engine.has("no_repeat_ngram_size"):
        return {"no_repeat_ngram_size": 4}
    ladder: list[Changes]
    if settings.engine.has("dry_multiplier"):
        # A newline is a sequence breaker, and Mirostat replaces the penalties.
        base = {"dry_sequence_breakers": ()} | ({"mirostat": 0} if settings.mirostat else {})
        ladder = [{"dry_multiplier": x} | base for x in (2, 8, 32) if x > settings.dry_multiplier]
    else:
        ladder = [{"repetition_penalty": settings.repetition_penalty * x} for x in (1.3, 2, 4)]
        if settings.engine.has("frequency_penalty"):
            # It grows with each repeat, so it also breaks a loop that starts later.
            ladder = [rung | {"frequency_penalty": 2.0} for rung in ladder]
            ladder[:0] = [
                {"frequency_penalty": x} for x in (1.0, 2.0) if x > settings.frequency_penalty
            ]
    for changes in ladder:
        plan = replan(case.trace, changes)
        try:
            picks = (pick(plan, t, case.distribution(t, plan).final.scores) for t in repeats)
            if any(token_id != case.ids[t] for t, token_id in zip(repeats, picks, strict=True)):
                return changes
        except ValueError:  # a recorded stage cannot run on other input
            return changes
    return ladder[-1] if ladder else {"dry_multiplier": 4 * settings.dry_multiplier} | base


def eos_suppressed(case: Case) -> Finding | None:
    settings, eos = case.settings, case.settings.eos_token_id
    wanted = [
        t
        for t in (case.free if eos else ())
        if case.ids[t] not in eos and case.summaries[t].rank > 1 and case.logits(t).argmax() in eos
    ]
    blamed = {t: stage for t in wanted if (stage := _demoter(case.distribution(t), eos))}
    if not blamed:
        return None

    def culprit(plan: Plan) -> Stage | None:
        stages = (_demoter(case.distribution(t, plan), eos) for t in wanted)
        return next(filter(None, stages), None)

    t, stage = next(iter(blamed.items()))
    in_prompt = any(token_id in case.trace.prompt.ids for token_id in eos)

    def gentler(stage: Stage) -> list[Changes]:
        spares = in_prompt and stage.parameters.get("penalize_prompt")
        return (
            [{"penalize_prompt": False}]
            if spares and settings.engine.has("penalize_prompt")
            else []
        )

    d = case.distribution(t)
    before, after = float(d.raw.probs[list(eos)].sum()), float(d.probs[list(eos)].sum())
    effect = f"left it {percent(after)}" if after else "ruled it out"
    why = (
        ", because the prompt contains it"
        if in_prompt and stage.parameters.get("penalize_prompt")
        else ""
    )
    more = f" That happened at {len(blamed)} steps." if len(blamed) > 1 else ""
    message = (
        f"At step {t} EOS was the model's first choice, with {percent(before)}, but "
        f"{case.cause(stage)} {effect}{why}.{more}"
    )
    asked = all(
        stage.name in ("min_new_tokens", "min_length") and settings.origin(stage.name) == ARGUMENT
        for stage in blamed.values()
    )
    return Finding(
        "eos_suppressed", message, tuple(blamed), case.repair(culprit, gentler), not asked
    )


def _demoter(d: Distribution, eos: tuple[int, ...]) -> Stage | None:
    """The stage that took the first place from EOS for good."""
    blamed = None
    for result in d.stages:
        first = result.survivors and result.scores[list(eos)].max() == result.scores.max()
        blamed = None if first else blamed or result.stage
    return blamed


def truncated(case: Case) -> Finding | None:
    trace, settings, count = case.trace, case.settings, len(case.ids)
    forcing = any(stage.name in ("forced_eos_token_id", "force_last_eos") for stage in trace.stages)
    forced = forcing and count == trace.plan.max_steps and case.summaries[-1].rank > 1
    if trace.finish_reason not in ("length", "context") and not forced:
        return None
    if not settings.eos_token_id and not settings.stop_strings:
        return None  # nothing else could have ended it
    given, prompt_length = trace.prompt.given, len(trace.prompt.ids)
    pieces = map(trace.vocabulary.special_ids.__contains__, trace.prompt.ids[1:])
    chat = not isinstance(given, str) and any(isinstance(item, dict) for item in given)
    answers = chat or bool(trace.prompt.source) or any(pieces)
    changes: Changes = {"max_new_tokens": min(max(4 * count, _AMPLE_TOKENS), limits.STEPS)}
    if trace.finish_reason == "context":
        limit, alarm = f"the end of the model's context ({context_of(trace):,} tokens)", True
        if prompt_length > 1 and not trace.prompt.source:
            changes["max_input_length"] = prompt_length // 2
    else:
        name = "max_new_tokens" if settings.max_new_tokens == count else "max_length"
        limit = case.setting(name) if getattr(settings, name) else "the default length limit"
        alarm = answers and settings.origin(name) != ARGUMENT
    message = f"The text was cut off after {count} tokens by {limit}."
    if not answers and not settings.stop_strings and (stop := _stop_string(trace.text)):
        message += " A model that continues plain text rarely ends it without a stop string."
        changes["stop_strings"] = stop
    return Finding("truncated", message, (count - 1,), changes, alarm)


def _stop_string(text: str) -> list[str]:
    """Marks that end prose, preferably those that let all of this text stand."""
    if not any(character.isalpha() for character in text) and "\n" not in text:
        return []
    marks = [".", "\n"]
    return [mark for mark in marks if mark not in text] or marks[:1]
