"""How often `diagnose` and `compare` put the true cause of a public complaint first."""

import warnings
from collections import Counter

import decodekit as dk
from benchmarks import common as c
from benchmarks import complaints_held_out, complaints_tuning
from benchmarks.complaints_common import Complaint

VERDICTS = ("true cause first", "unexplained", "wrong")


def answer(complaint: Complaint) -> str | None:
    """What comes first. A note on another matter blames nothing, so it is no answer."""
    built = complaint.build()
    if isinstance(built, tuple):
        cause = dk.compare(*built).cause
        return None if cause == "unexplained" else cause
    first = next(iter(dk.diagnose(built, test=True)), None)
    return first.kind if first and (first.alarm or first.kind in complaint.kinds) else None


def report(title: str, complaints: list[Complaint]) -> None:
    c.table(f"Public complaints, {title}", "Source", "Cause", "Answer", "Verdict")
    counts: Counter[str] = Counter()
    for complaint in complaints:
        found = answer(complaint)
        verdict = VERDICTS[1 if found is None else 0 if found in complaint.kinds else 2]
        counts[verdict] += 1
        c.row(complaint.source.partition(".com/")[2], complaint.cause, found or "none", verdict)
    shares = (f"{name}: {counts[name]} ({counts[name] / len(complaints):.0%})" for name in VERDICTS)
    print(f"\nOf {len(complaints)}, {', '.join(shares)}.")


def run() -> None:
    with warnings.catch_warnings(action="ignore"):  # the faults draw warnings
        report("used for tuning", complaints_tuning.COMPLAINTS)
        report("held out", complaints_held_out.COMPLAINTS)
