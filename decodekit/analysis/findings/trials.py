"""Show a cause by experiment: take it away, and see whether the symptom goes.

The generators yield after each step, so that the explorer can cancel them there.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple, TypeVar

from decodekit.analysis.findings import loops, weights
from decodekit.analysis.findings.base import Changes, Evidence, Finding
from decodekit.analysis.findings.checks import linked, raw_findings
from decodekit.config.settings import UNKNOWN, Settings
from decodekit.loop import Run, drive
from decodekit.models.base import Model
from decodekit.trace import Trace

Result = TypeVar("Result")
Work = Generator[None, None, Result]
_SEEDS, _MAY_FAIL = 4, 1  # a sampled cure is tried with this many seeds, of which one may fail
# Curing one fault often reveals these, so their cures are added to its cure.
_REVEALED = ("inert_setting", "truncated", "loop")


class Bench:
    """How a trial's runs are started and driven. The explorer overrides it."""

    def __init__(self, trace: Trace, model: Model) -> None:
        self.trace, self.model = trace, model

    def start(self, changes: Changes) -> Run:
        """The run that `trace.rerun(**changes)` makes."""
        return self.trace.start(**changes)

    def steps(self, runs: list[Run]) -> Iterator[object]:
        return drive(self.model, runs)

    def holding(self) -> AbstractContextManager[None]:
        """A context to enter around passes of the model that are not part of a run."""
        return nullcontext()


class _Trial(NamedTuple):
    changes: Changes
    after: Trace  # with the trace's own seed
    alarms: list[Finding]  # of that run
    cured: bool
    outcome: str


def other_model(trace: Trace) -> str | None:
    """Why a cure on the trace's model would prove nothing.

    A mismatch is expected, and ignored, for a server's reply and for a call with dropout or
    padding.
    """
    is_expected = (
        trace.logits_from == "reply" or trace.identity.facts.dropout or trace.prompt.masked
    )
    return None if is_expected else trace.model_mismatch()


def trying(
    bench: Bench, sequence: int, is_wanted: Callable[[Finding], bool] = lambda finding: True
) -> Work[list[Finding]]:
    """Try the suggestion of each wanted finding, and return the findings ranked by the results."""
    facts = Evidence(bench.trace, sequence)
    found = raw_findings(facts)
    yield
    with bench.holding():
        found = list(filter(is_wanted, _probed(facts, found, bench.model)))
    alarms = {finding.kind for finding in found if finding.alarm}
    tried: dict[str, Finding] = {}
    unrelated: set[tuple[str, str]] = set()  # a cause, and a symptom that outlasted its cure
    while waiting := [
        f for f in linked(found, unrelated) if f.kind not in tried and not f.caused_by
    ]:
        finding = tried[waiting[0].kind] = yield from _tested(bench, facts, waiting[0], alarms)
        if finding.after is not None:
            left = raw_findings(Evidence(finding.after, _clamped(finding.after, sequence)))
            unrelated |= {(finding.kind, f.kind) for f in left if f.alarm}
    results = [tried.get(finding.kind, finding) for finding in linked(found, unrelated)]
    return sorted(results, key=lambda f: (not f.alarm, f.caused_by is not None, f.cured is False))


def _probed(facts: Evidence, found: list[Finding], model: Model) -> list[Finding]:
    """Add what only a pass of the model can show."""
    if any(finding.kind in ("tokenizer_mismatch", "non_finite") for finding in found):
        return found
    shown = [f for probe in weights.PROBES if (f := probe(facts, model))]
    dropped = {finding.kind for finding in shown}
    if weights.ends_a_plain_reply(facts, model):
        dropped.add("never_ends")
    rest = (finding for finding in found if finding.kind not in dropped)
    return shown + [_with_second_pass(finding, facts, model) for finding in rest]


def _with_second_pass(finding: Finding, facts: Evidence, model: Model) -> Finding:
    if finding.kind != "training_mode" or not facts.ids:
        return finding
    step = facts.trace.steps[0]
    again = model.cache.rows(step.prefixes[:1])[0].scores().cpu()
    gap = float((step.stored[0].scores().cpu() - again).abs().nan_to_num(0, 0, 0).max())
    return replace(finding, message=f"{finding.message} In eval mode, they differ by {gap:.2g}.")


def _tested(bench: Bench, facts: Evidence, finding: Finding, alarms: set[str]) -> Work[Finding]:
    if not (finding.suggestion or finding.kind == "training_mode"):  # a rerun is in eval mode
        return finding
    cures = loops.cures(facts, finding) if finding.kind == "loop" else [finding.suggestion]
    best = None
    for cure in cures:
        trial = yield from _with_revealed(
            bench, facts, finding, alarms, _greedy_if_it_was(facts) | cure
        )
        if trial and trial.cured:
            best = yield from _smallest(bench, facts, finding, alarms, cure, trial)
            break
        best = best or trial
    if best is None:
        return finding
    result = replace(
        finding, suggestion=best.changes, cured=best.cured, after=best.after, outcome=best.outcome
    )
    # A penalty that keeps the text out of a loop is doing its job.
    is_needed = finding.kind == "overruled" and any(f.kind == "loop" for f in best.alarms)
    return replace(result, alarm=False) if is_needed and "loop" not in alarms else result


def _smallest(
    bench: Bench, facts: Evidence, finding: Finding, alarms: set[str], cure: Changes, best: _Trial
) -> Work[_Trial]:
    """Drop each setting of a cure that works without it, but keep at least one."""
    for name in cure:
        fewer = {key: value for key, value in best.changes.items() if key != name}
        if fewer.keys() & cure.keys():
            trial = yield from _trial(bench, facts, finding, alarms, fewer)
            best = trial if trial and trial.cured else best
    return best


def _with_revealed(
    bench: Bench, facts: Evidence, finding: Finding, alarms: set[str], cure: Changes
) -> Work[_Trial | None]:
    """Try a cure and, if it reveals new alarms, try it again with their cures added."""
    first = trial = yield from _trial(bench, facts, finding, alarms, cure)
    revealed = _REVEALED[:-1] if finding.kind in ("overruled", "loop") else _REVEALED
    for _ in revealed:
        new = [f for f in trial.alarms if f.kind not in alarms] if trial else []
        if not trial or trial.cured or not new or any(f.kind not in revealed for f in new):
            break
        more = {name: value for f in new for name, value in f.suggestion.items()}
        trial = yield from _trial(bench, facts, finding, alarms, more | trial.changes)
    return trial if trial and trial.cured else first


def _trial(
    bench: Bench, facts: Evidence, finding: Finding, alarms: set[str], changes: Changes
) -> Work[_Trial | None]:
    """None if the run cannot be made, as with a stage that is known only by its record."""
    try:
        [(after, found)] = yield from _runs(bench, facts, [changes])
        fault, left = _why_not_cured(finding, alarms, found), [f for f in found if f.alarm]
        # The trace's own seed must be cured. Other seeds are tried only for an alarm that samples.
        if fault or not (after.settings.sampling and finding.alarm):
            return _Trial(changes, after, left, not fault, fault or "that cures it")
        seeds = [{"seed": (after.plan.seed + i) % 2**64} for i in range(1, _SEEDS)]
        others = yield from _runs(bench, facts, [changes | seed for seed in seeds])
    except ValueError:
        return None
    # Another seed writes another text, in which a note of this one can be an alarm.
    usual = alarms | {f.kind for f in found}
    faults = [fault for _, own in others if (fault := _why_not_cured(finding, usual, own))]
    if len(faults) > _MAY_FAIL:
        outcome = f"with {len(faults)} of {_SEEDS} seeds, {faults[0]}"
        return _Trial(changes, after, left, False, outcome)
    outcome = f"that cures it, with {_SEEDS - len(faults)} of {_SEEDS} seeds"
    return _Trial(changes, after, left, True, outcome)


def _runs(
    bench: Bench, facts: Evidence, changes: list[Changes]
) -> Work[list[tuple[Trace, list[Finding]]]]:
    runs, results = [bench.start(own) for own in changes], []
    for _ in bench.steps(runs):
        yield
    for run in runs:
        after = Trace.of(run, bench.model)
        results.append(
            (after, linked(raw_findings(Evidence(after, _clamped(after, facts.index))), ()))
        )
        yield
    return results


def _why_not_cured(finding: Finding, alarms: set[str], found: list[Finding]) -> str:
    """Why a run is not cured, or "". A truncated text counts even where that is only a note."""
    is_any_kind = not finding.alarm or finding.kind == "truncated"
    if any(f.kind == finding.kind and (f.alarm or is_any_kind) for f in found):
        return "it stays"
    new = next((f.kind for f in found if f.alarm and f.kind not in alarms), None)
    return f"it goes, but “{new.replace('_', ' ')}” comes" if new else ""


def _greedy_if_it_was(facts: Evidence) -> Changes:
    """A text whose every token is the model's favourite was greedy, and is tried that way."""
    settings: Settings = facts.settings
    is_unknown = settings.origin("do_sample") == settings.origin("temperature") == UNKNOWN
    is_greedy = is_unknown and len(facts.ids) >= 8 and all(s.rank == 1 for s in facts.summaries)
    return {"do_sample": False} if is_greedy else {}


def _clamped(trace: Trace, sequence: int) -> int:
    """A cure can leave fewer sequences, as when it ends a beam search."""
    return min(sequence, len(trace.sequences) - 1)
