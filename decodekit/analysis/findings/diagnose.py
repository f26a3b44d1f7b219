"""Say what is wrong with a run, on what evidence, and what to try."""

from dataclasses import replace

import pandas as pd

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
)
from decodekit.analysis.findings.base import Evidence, Finding
from decodekit.checks.values import expect
from decodekit.results.trace_data import TraceData

_PROMPT = (prompt.padding, prompt.double_bos, template.chat_template, prompt.trailing_space)
# A cause comes before its symptoms.
_SETTINGS = (
    texts.broken_off,
    constraints.constraint_unfinished,
    constraints.constraint_forced,
    configuration.no_variation,
    bans.ban_evaded,
    endings.eos_suppressed,
    bans.overruled,
    texts.leaked_markup,
    texts.repeats_turn,
    endings.empty_reply,
    loops.loop,
    texts.unclosed_thinking,
    texts.invalid_json,
    configuration.inert_setting,
    configuration.hidden_default,
    choices.tail_draw,
    choices.beam_collapse,
    choices.near_tie,
    endings.truncated,
)
# A text that is merely split has no figures, and no real tokens.
_OF_A_TEXT = (
    *(texts.broken_off, texts.leaked_markup, texts.repeats_turn, loops.loop),
    *(texts.unclosed_thinking, endings.empty_reply, texts.invalid_json, endings.truncated),
    configuration.inert_setting,
)
_WITHOUT_LOGITS = (endings.empty_reply, loops.loop, configuration.inert_setting)
_ASIDES = ("tail_draw", "beam_collapse", "near_tie", "truncated")


def diagnose(trace: TraceData | pd.DataFrame, sequence: int = 0) -> list[Finding]:
    """At most one finding of each kind about one sample or beam. No model is run.

    Alarms come first, and among them the first cause: tokenizer, prompt, numerics, settings.
    A table from `score` is searched for a loop.
    """
    if isinstance(trace, pd.DataFrame):
        return loops.scored_loop(trace)
    expect(trace, TraceData, "a Trace")
    facts = Evidence(trace, sequence)
    mismatch, broken = model.tokenizer_mismatch(facts), model.non_finite(facts)
    # Under the wrong tokenizer, the prompt's text is not what the model read.
    early = [mismatch] if mismatch else [check(facts) for check in _PROMPT]
    causes = [finding for finding in (*early, broken) if finding]
    # Nothing else matters to a text that was picked from NaN.
    cause = broken or next((finding for finding in causes if finding.alarm), None)
    checks: tuple[texts.Check, ...] = _WITHOUT_LOGITS if broken and broken.steps else _SETTINGS
    checks = _OF_A_TEXT if trace.tokens_from == "split" or not facts.ids else checks
    later = _earlier_first([finding for check in checks if (finding := check(facts))])
    if cause:  # notes on the text would not outlast its cure
        later = [finding for finding in later if finding.alarm or finding.kind not in _ASIDES]
    findings = [*causes, *(_explained(finding, cause, later) for finding in later)]
    return sorted(findings, key=lambda finding: not finding.alarm)


def _earlier_first(findings: list[Finding]) -> list[Finding]:
    """One penalty can displace both EOS and other tokens. The first blow led to the rest."""
    rivals = [f for f in findings if f.kind in ("eos_suppressed", "overruled")]
    ordered = iter(sorted(rivals, key=lambda finding: finding.steps[0]))
    return [next(ordered) if finding in rivals else finding for finding in findings]


def _explained(finding: Finding, cause: Finding | None, others: list[Finding]) -> Finding:
    """A symptom names its cause, and leaves the cure to it."""
    if finding.kind == "loop":  # a model that may not stop has nothing left to say
        held = (f for f in others if f.kind == "eos_suppressed" and f.alarm)
        cause = cause or next((f for f in held if f.steps[0] <= finding.steps[0]), None)
    elif finding.kind == "eos_suppressed" and "eos_token_id" in finding.suggestion:
        cause = cause if cause and cause.kind in ("tokenizer_mismatch", "chat_template") else None
    elif finding.kind == "truncated" and finding.alarm:  # more room would only be filled up
        cause = next((f for f in others if f.kind == "loop" and finding.steps[0] in f.steps), None)
    elif finding.kind != "empty_reply":
        return finding
    if cause is None:
        return finding
    message = f"{finding.message} It is a likely symptom of {cause.kind}, so cure that first."
    return replace(finding, message=message, suggestion={}, caused_by=cause.kind)
