"""Findings about how a text ends: it was not allowed to stop, or was cut off."""

import math
import re

from decodekit.analysis.findings import symptoms
from decodekit.analysis.findings.base import Changes, Evidence, Finding, displacing_stage
from decodekit.analysis.replay import context_of
from decodekit.checks.wording import percent, plural, shortened
from decodekit.config.plan import Plan
from decodekit.config.settings import ARGUMENT
from decodekit.stages.base import Stage

_SHORT_REPLY, _AMPLE_TOKENS = 8, 256
_LETTERS = re.compile(r"[^\W\d\u2e80-\ud7ff]+")  # of a script that puts spaces between words
# A config can lack the token that ends a chat turn.
TURN_ENDS = (b"<|im_end|>", b"<|eot_id|>", b"<end_of_turn>")
_END_TOKENS = {b"<|endoftext|>", b"<|end_of_text|>", b"</s>", b"<eos>", *TURN_ENDS}


def eos_suppressed(facts: Evidence) -> Finding | None:
    return _ignored_end(facts) or _demoted_end(facts)


def _ignored_end(facts: Evidence) -> Finding | None:
    """The model wrote an end token that `eos_token_id` does not list."""
    eos, vocabulary = facts.settings.eos_token_id, facts.trace.vocabulary
    known = facts.trace.conventions
    own = {*known.model_eos_ids, known.chat.end_id if known.chat else None}
    special = vocabulary.special_ids.intersection(facts.ids)
    ends = {*own, *(i for i in special if vocabulary.piece(i) in _END_TOKENS)}.difference(eos)
    steps = [t for t in facts.free[:-1] if facts.ids[t] in ends]
    if not steps:
        return None
    missing = dict.fromkeys(facts.ids[t] for t in steps)
    first = facts.ids[steps[0]]
    message = (
        f"At step {steps[0]} the model wrote the end token {facts.token(first)} (id {first}), "
        f"but {facts.setting('eos_token_id')} does not list it, so the text went on."
    )
    asked = not eos and facts.settings.origin("eos_token_id") == ARGUMENT
    changes = {"eos_token_id": [*eos, *missing]}
    return Finding("eos_suppressed", message, tuple(steps), changes, not asked)


def _demoted_end(facts: Evidence) -> Finding | None:
    settings, eos = facts.settings, facts.settings.eos_token_id
    wanted = [
        t
        for t in (facts.free if eos else ())
        if facts.ids[t] not in eos
        and facts.summaries[t].rank != 1
        and not set(eos).isdisjoint(facts.raw(t).best(1))
    ]

    def demoter(t: int, plan: Plan | None = None) -> Stage | None:
        result = displacing_stage(facts.distribution(t, plan), eos)
        return result.stage if result else None

    blamed = {t: stage for t in wanted if (stage := demoter(t))}
    if not blamed:
        return None

    def culprit(plan: Plan) -> Stage | None:
        return next(filter(None, (demoter(t, plan) for t in wanted)), None)

    t, stage = next(iter(blamed.items()))
    in_prompt = any(token_id in facts.trace.prompt.ids for token_id in eos)

    def penalizes_prompt_eos(stage: Stage) -> bool:
        return in_prompt and bool(stage.parameters.get("penalize_prompt"))

    def gentler(stage: Stage) -> list[Changes]:
        spares = penalizes_prompt_eos(stage) and settings.engine.has("penalize_prompt")
        return [{"penalize_prompt": False}] if spares else []

    d = facts.distribution(t)
    demoted = next(result for result in d.stages if result.stage is stage)
    before, after = (float(result.probs[list(eos)].sum()) for result in (d.raw, demoted))
    effect = f"left it {percent(after)}" if after else "ruled it out"
    why = ", because the prompt contains it" if penalizes_prompt_eos(stage) else ""
    more = f" That happened at {len(blamed)} steps." if len(blamed) > 1 else ""
    message = (
        f"At step {t} EOS was the model's first choice, with {percent(before)}, but "
        f"{facts.cause(stage)} {effect}{why}.{more}"
    )
    asked = all(
        stage.name in ("min_new_tokens", "min_length", "json_schema", "regex")
        and settings.origin(stage.name) == ARGUMENT
        for stage in blamed.values()
    )
    return Finding(
        "eos_suppressed", message, tuple(blamed), facts.repair(culprit, gentler), not asked
    )


def empty_reply(facts: Evidence) -> Finding | None:
    settings, sequence, t = facts.settings, facts.sequence, len(facts.ids) - 1
    is_shown = not sequence.text.strip() and t in facts.free and facts.trace.tokens_from != "split"
    if not is_shown:
        found = symptoms.empty_reply(facts.written) if facts.trace.is_secondhand else None
        return found and Finding(
            found.kind, found.message, facts.steps_of(None), _min_length(facts)
        )
    if sequence.finish_reason == "stop":
        written = facts.spelled(facts.ids)
        stop = next((stop for stop in settings.stop_strings if stop in written), None)
        message = f"The reply is empty, because the stop string {stop!r} came at step {t}."
        others = [other for other in settings.stop_strings if other != stop]
        return Finding("empty_reply", message, (t,), {"stop_strings": others}) if stop else None
    if sequence.finish_reason != "eos" or facts.spelled(facts.ids[:-1]).strip():
        return None
    message = f"The reply is empty: it ends with {facts.token(facts.ids[t])} at step {t}"
    prob = math.exp(facts.logprobs[t])
    message += "." if math.isnan(prob) else f", to which the model gave {percent(prob)}."
    changes = _min_length(facts)
    if not changes and settings.engine.has("logit_bias"):
        changes["logit_bias"] = dict(settings.logit_bias) | {facts.ids[t]: -100.0}
    return Finding("empty_reply", message, (t,), changes)


def stop_in_word(facts: Evidence) -> Finding | None:
    """A stop string of letters, such as "END" or "Q", also matches inside a word."""
    text, stops = facts.sequence.text, facts.settings.stop_strings
    if facts.sequence.finish_reason != "stop" or not _LETTERS.fullmatch(text[-1:]):
        return None
    rest = facts.spelled(facts.ids).rpartition(text[-32:])[2]
    if not (stop := next((s for s in stops if _LETTERS.fullmatch(s) and rest.startswith(s)), None)):
        return None
    word = shortened(text.split()[-1] + rest.split()[0], 40)
    message = f"The stop string {stop!r} matched inside “{word}”, and ended the text there."
    changes = {"stop_strings": [other for other in stops if other != stop]}
    return Finding("stop_in_word", message, (len(facts.ids) - 1,), changes)


def _min_length(facts: Evidence) -> Changes:
    """Changes that forbid so early an end. Hosted APIs use vLLM's preset, but lack the setting."""
    is_hosted = facts.trace.engine in ("openai", "gemini")
    if is_hosted or not facts.settings.engine.has("min_new_tokens"):
        return {}
    least = max(len(facts.ids) - 1, 0) + _SHORT_REPLY
    return {"min_new_tokens": min(least, facts.trace.plan.max_steps)}


def truncated(facts: Evidence) -> Finding | None:
    trace, settings, count = facts.trace, facts.settings, len(facts.ids)
    forcing = any(stage.name in ("forced_eos_token_id", "force_last_eos") for stage in trace.stages)
    forced = forcing and count and count == trace.plan.max_steps and facts.summaries[-1].rank != 1
    if facts.sequence.finish_reason not in ("length", "context") and not forced:
        return None
    if trace.is_secondhand and (found := symptoms.truncated(facts.written)):
        # Whoever reads a reply wants to know, even if its request set the limit.
        limit = "max_new_tokens" in settings.given and facts.assignment("max_new_tokens")
        message = f"The reply was cut off by {limit}." if limit else found.message
        return Finding("truncated", message, facts.steps_of(None), facts.longer(_AMPLE_TOKENS))
    if settings.json_schema or settings.regex:
        return None  # constraint_unfinished says it
    if not settings.eos_token_id and not settings.stop_strings:
        return None  # nothing else could have ended it
    prompt_length = len(trace.prompt.ids)
    # A reply is meant to end. Special tokens inside a prompt are the mark of a chat template.
    templated = not trace.vocabulary.special_ids.isdisjoint(trace.prompt.ids[1:])
    is_reply = trace.prompt.is_chat or bool(trace.prompt.source) or templated
    changes = facts.longer(_AMPLE_TOKENS)
    if facts.sequence.finish_reason == "context":
        limit, alarm = f"the end of the model's context ({context_of(trace):,} tokens)", True
        if prompt_length > 1 and not trace.prompt.source:
            changes["max_input_length"] = prompt_length // 2
    else:
        name = "max_new_tokens" if settings.max_new_tokens == count else "max_length"
        limit = facts.setting(name) if getattr(settings, name) else "the default length limit"
        alarm = is_reply and settings.origin(name) != ARGUMENT
    message = f"The text was cut off after {plural(count, 'token')} by {limit}."
    if not is_reply and not settings.stop_strings and (stop := _stop_string(facts.sequence.text)):
        message += " A model that continues plain text rarely ends it without a stop string."
        changes["stop_strings"] = stop
    return Finding("truncated", message, (count - 1,), changes, alarm)


def _stop_string(text: str) -> list[str]:
    """Marks that end prose, preferably those that let all of this text stand."""
    if not any(character.isalpha() for character in text) and "\n" not in text:
        return []
    marks = [".", "\n"]
    return [mark for mark in marks if mark not in text] or marks[:1]
