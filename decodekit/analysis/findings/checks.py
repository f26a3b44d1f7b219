"""Every check, in the order of causes, and which finding is a symptom of which."""

from collections.abc import Container
from dataclasses import replace

from decodekit.analysis.findings import (
    bans,
    choices,
    configuration,
    constraints,
    endings,
    loops,
    model,
    prompt,
    template,
    texts,
    weights,
)
from decodekit.analysis.findings.base import Evidence, Finding

_MODEL = (weights.training_mode, weights.near_uniform_model, weights.idle_adapter)
_PROMPT = (
    *(prompt.padding, prompt.double_bos, template.prompt_cut, template.chat_template),
    *(prompt.trailing_space, prompt.unknown_tokens),
)
# A cause comes before its symptoms.
_SETTINGS = (
    *(texts.broken_off, constraints.constraint_unfinished, constraints.constraint_forced),
    *(configuration.no_variation, bans.ban_evaded, endings.eos_suppressed, bans.overruled),
    *(weights.never_ends, texts.leaked_markup, texts.repeats_turn, endings.empty_reply),
    endings.stop_in_word,
    *(loops.loop, texts.unclosed_thinking, texts.invalid_json, configuration.inert_setting),
    *(configuration.hidden_default, choices.tail_draw, choices.beam_collapse, choices.near_tie),
    *(endings.truncated, configuration.ignored_setting),
)
# For a text that was split with no tokenizer, and so has no real tokens and no probabilities.
_WITHOUT_TOKENS = (
    *(texts.broken_off, texts.leaked_markup, texts.repeats_turn, loops.loop),
    *(texts.unclosed_thinking, endings.empty_reply, texts.invalid_json, endings.truncated),
    configuration.inert_setting,
)
_WITHOUT_LOGITS = (endings.empty_reply, loops.loop, configuration.inert_setting)
_MINOR_NOTES = ("tail_draw", "beam_collapse", "near_tie", "truncated")

_FATAL = ("tokenizer_mismatch", "non_finite", "broken_model", "training_mode")
_BASIC = (*_FATAL, "padding", "double_bos", "prompt_cut", "chat_template", "trailing_space")
# A symptom -> the kinds that can explain it, likeliest first.
_CAUSES = {
    "chat_template": ("padding",),
    "loop": (*_BASIC, "eos_suppressed", "never_ends", "constraint_forced"),
    "empty_reply": _BASIC,
    "leaked_markup": (*_BASIC, "eos_suppressed"),
    "invalid_json": (*_FATAL, "prompt_cut", "overruled"),
    "eos_suppressed": ("tokenizer_mismatch", "chat_template"),
    "never_ends": _BASIC,
    "truncated": ("broken_model", "never_ends", "unclosed_thinking", "loop"),
    **dict.fromkeys(("tail_draw", "overruled", "no_variation"), ("broken_model",)),
}


def raw_findings(facts: Evidence) -> list[Finding]:
    """At most one of each kind, each with its own suggestion. No model is run."""
    mismatch, broken = model.tokenizer_mismatch(facts), model.non_finite(facts)
    # Under the wrong tokenizer, the prompt's text is not what the model read.
    early = [mismatch] if mismatch else [check(facts) for check in (*_MODEL, *_PROMPT)]
    checks: tuple[texts.Check, ...] = _SETTINGS
    if facts.trace.tokens_from == "split" or not facts.ids:
        checks = _WITHOUT_TOKENS
    elif broken and broken.steps:  # nothing else matters to a text that was picked from NaN
        checks = _WITHOUT_LOGITS
    later = _earlier_first([finding for check in checks if (finding := check(facts))])
    return [*filter(None, (*early, broken)), *later]


def linked(found: list[Finding], unrelated: Container[tuple[str, str]]) -> list[Finding]:
    """Alarms first. A symptom names its cause, and leaves the cure to it.

    `unrelated` has the pairs of a cause and a symptom where the symptom outlasted the cause's cure.
    """
    alarms = {finding.kind: finding for finding in found if finding.alarm}
    if not alarms.keys().isdisjoint(_BASIC):  # curing that will change the text anyway
        found = [finding for finding in found if finding.alarm or finding.kind not in _MINOR_NOTES]
    findings = []
    for finding in found:
        kinds = (k for k in _CAUSES.get(finding.kind, ()) if (k, finding.kind) not in unrelated)
        causes = (alarms[kind] for kind in kinds if kind in alarms)
        if cause := next((cause for cause in causes if _explains(cause, finding)), None):
            message = (
                f"{finding.message} It is a likely symptom of {cause.kind}, so cure that first."
            )
            finding = replace(finding, message=message, suggestion={}, caused_by=cause.kind)
        findings.append(finding)
    return sorted(findings, key=lambda finding: not finding.alarm)


def _explains(cause: Finding, symptom: Finding) -> bool:
    if symptom.kind == "eos_suppressed":  # a missing end token, and not a penalty on it
        return "eos_token_id" in symptom.suggestion
    if symptom.kind == "truncated" and cause.kind == "loop":  # more room would only be filled up
        return symptom.alarm and symptom.steps[0] in cause.steps
    if symptom.kind == "chat_template":  # the padding was read as the end of a turn
        return set(symptom.prompt_positions) <= set(cause.prompt_positions)
    if cause.kind in ("eos_suppressed", "overruled", "constraint_forced") and symptom.steps:
        return cause.steps[0] <= symptom.steps[0]
    return True


def _earlier_first(findings: list[Finding]) -> list[Finding]:
    """One penalty can displace both EOS and other tokens. The earlier finding is the cause."""
    rivals = [f for f in findings if f.kind in ("eos_suppressed", "overruled")]
    ordered = iter(sorted(rivals, key=lambda finding: finding.steps[0]))
    return [next(ordered) if finding in rivals else finding for finding in findings]
