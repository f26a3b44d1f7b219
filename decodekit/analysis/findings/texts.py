"""Findings from the text alone: each symptom at its steps, with a cure."""

from collections.abc import Callable
from functools import wraps

from decodekit.analysis.findings import symptoms
from decodekit.analysis.findings.base import Changes, Evidence, Finding
from decodekit.analysis.findings.symptoms import Symptom, Written

Check = Callable[[Evidence], Finding | None]
Cure = Callable[[Evidence, Symptom], Changes]
_AMPLE_THOUGHT = 2048  # tokens


def _from(check: Callable[[Written], Symptom | None]) -> Callable[[Cure], Check]:
    """Turn a function that returns a symptom's cure into a check that returns its finding."""

    def with_cure(cure: Cure) -> Check:
        @wraps(cure)
        def finding(facts: Evidence) -> Finding | None:
            if not (found := check(facts.written)):
                return None
            return Finding(
                found.kind, found.message, facts.steps_of(found.span), cure(facts, found)
            )

        return finding

    return with_cure


def broken_off(facts: Evidence) -> Finding | None:
    """Only for a pasted or logged reply: a run in decodekit is cancelled on purpose."""
    found = symptoms.broken_off(facts.written) if facts.trace.is_secondhand else None
    return found and Finding(found.kind, found.message, facts.steps_of(None), {})


@_from(symptoms.leaked_markup)
def leaked_markup(facts: Evidence, found: Symptom) -> Changes:
    return {"stop_strings": [*facts.settings.stop_strings, found.detail]} if found.detail else {}


@_from(symptoms.unclosed_thinking)
def unclosed_thinking(facts: Evidence, found: Symptom) -> Changes:
    return facts.longer(_AMPLE_THOUGHT) if facts.sequence.finish_reason == "length" else {}


@_from(symptoms.repeats_turn)
def repeats_turn(facts: Evidence, found: Symptom) -> Changes:
    messages = facts.written.messages
    asked = [at - 1 for at in found.detail if messages[at - 1]["role"] == "user"]
    kept = [dict(m) for at, m in enumerate(messages) if at not in (*found.detail, *asked)]
    return {} if facts.trace.unrepeatable else {"prompt": kept}


@_from(symptoms.invalid_json)
def invalid_json(facts: Evidence, found: Symptom) -> Changes:
    """A schema constrains the whole text, so it is suggested only if the JSON starts there."""
    source = found.detail or facts.sequence.text
    is_whole = found.detail or facts.written.before.rstrip().endswith(":")
    if not is_whole or facts.settings.json_schema or facts.settings.regex:
        return {}
    return {"json_schema": {"type": "array" if source.lstrip().startswith("[") else "object"}}
