"""Say what is wrong with a run, on what evidence, and which settings to try."""

from decodekit.analysis.findings import choices, configuration, endings, loops
from decodekit.analysis.findings.base import Evidence, Finding
from decodekit.checks.values import expect
from decodekit.results.trace_data import TraceData

# A cause comes before its symptoms.
_CHECKS = (
    configuration.no_variation,
    endings.eos_suppressed,
    loops.loop,
    configuration.inert_setting,
    configuration.hidden_default,
    choices.tail_draw,
    choices.beam_collapse,
    choices.near_tie,
    endings.truncated,
)


def diagnose(trace: TraceData) -> list[Finding]:
    """At most one finding of each kind about the first sequence, alarms first. No model is run."""
    expect(trace, TraceData, "a Trace")
    facts = Evidence(trace)
    findings = [finding for check in _CHECKS if (finding := check(facts))]
    return sorted(findings, key=lambda finding: not finding.alarm)
