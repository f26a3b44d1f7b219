"""Say what is wrong with a run, on what evidence, and what to try."""

import pandas as pd

from decodekit.analysis.findings import loops
from decodekit.analysis.findings.base import Evidence, Finding
from decodekit.analysis.findings.checks import linked, raw_findings
from decodekit.analysis.findings.trials import Bench, other_model, trying
from decodekit.checks.values import expect, flag
from decodekit.checks.wording import warn
from decodekit.trace import Trace


def diagnose(
    trace: Trace | pd.DataFrame, sequence: int = 0, *, test: bool = False
) -> list[Finding]:
    """At most one finding of each kind about one sample or beam, the likeliest cause first.

    With `test`, each suggestion is tried on the trace's model, and the findings are ranked by the
    results. Without it, no model is run. A table from `score` is searched for a loop.
    """
    if isinstance(trace, pd.DataFrame):
        return loops.scored_loop(trace)
    expect(trace, Trace, "a Trace")
    facts = Evidence(trace, sequence)
    if flag("test", test):
        if trace.model is None:
            warn("The trace holds no model, so nothing is tried. See trace.with_model.")
        elif note := other_model(trace):
            warn(f"Nothing is tried. {note}")
        else:
            work = trying(Bench(trace, trace.model), facts.index)
            try:
                while True:
                    next(work)
            except StopIteration as done:
                return list(done.value)
    return linked(raw_findings(facts), ())
