"""Rank what goes wrong in a log, say where each kind concentrates, and what to try."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd

from decodekit.analysis.findings.diagnose import diagnose
from decodekit.checks.wording import percent
from decodekit.config.settings import Settings
from decodekit.engines.reading import SOURCES
from decodekit.recorders.logs.rows import SETTINGS, LogRow
from decodekit.trace import Trace

_COLUMNS = ("count", "share", "where", "suggestion", "engine", "examples", "message", "by_engine")
_EXAMPLES = 5
_GROUPS = 12  # of a column's commonest values
# Many groups are tested, so one is named only if its rate is this far above the others'.
_STANDARD_ERRORS, _RATIO = 3.5, 2


def summarise(
    frame: pd.DataFrame, rows: Sequence[LogRow], text_trace: Callable[[int], Trace]
) -> pd.DataFrame:
    groups, records = list(_groups(frame)), {}
    for kind, count in frame["finding"].value_counts().items():
        has_it = frame["finding"] == kind
        found = frame.index[has_it].tolist()
        by_form = {}
        for form, _ in Counter(rows[i].form for i in found).most_common():
            example = _typical([i for i in found if rows[i].form == form], rows)
            by_form[form] = _cure(text_trace(example), rows[example])
        engine, cure = next(iter(by_form.items()))
        facts = _where(has_it, groups), cure, engine, found[:_EXAMPLES], rows[found[0]].message
        records[kind] = (count, count / len(frame), *facts, by_form)
    summary = pd.DataFrame(list(records.values()), list(records), list(_COLUMNS), dtype=object)
    return summary.astype({"count": int, "share": float}).rename_axis("kind")


def _typical(found: list[int], rows: Sequence[LogRow]) -> int:
    """The first reply with the commonest settings."""
    settings = Counter(rows[i].settings for i in found).most_common(1)[0][0]
    return next(i for i in found if rows[i].settings == settings)


def _cure(trace: Trace, row: LogRow) -> dict[str, Any]:
    """What `diagnose` suggests, as fields for that engine's request."""
    findings = diagnose(trace, min(row.choice, len(trace.sequences) - 1))
    changes = next((f.suggestion for f in findings if f.kind == row.finding), {})
    settings = {name: value for name, value in changes.items() if name != "prompt"}
    return SOURCES[row.form].request_fields(Settings(**settings))


def _groups(frame: pd.DataFrame) -> Iterator[tuple[str, "pd.Series[bool]", "pd.Series[bool]"]]:
    """A description, a mask of the replies that it fits, and one of those with a known value."""
    everything = pd.Series(True, frame.index)
    for name in ("model", *(name for name in SETTINGS if name in frame), "engine"):
        for value in frame[name].value_counts().index[:_GROUPS]:
            label = f"{name} {value}" if isinstance(value, str) else f"{name}={value:g}"
            yield label, frame[name] == value, everything
    for name, unit in (("prompt_tokens", "tokens"), ("prompt_characters", "characters")):
        sizes = frame[name].astype(float)
        shares = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95]
        for size in sizes.quantile(shares, interpolation="lower").dropna().unique():
            yield f"prompts over {size:,.0f} {unit}", sizes > size, sizes.notna()
            yield f"prompts of up to {size:,.0f} {unit}", sizes <= size, sizes.notna()


def _where(has_it: "pd.Series[bool]", groups: list[Any]) -> str:
    """The groups that stand out most. Several can hold the very same replies."""
    found: dict[str, list[str]] = {}
    best = _STANDARD_ERRORS
    for label, inside, known in groups:
        own, others = has_it[inside], has_it[known & ~inside]
        if len(own) and len(others) and own.mean() >= _RATIO * others.mean() and own.sum() >= 3:
            rate = (own.sum() + others.sum()) / (len(own) + len(others))
            error = math.sqrt(rate * (1 - rate) * (1 / len(own) + 1 / len(others)))
            score = round((own.mean() - others.mean()) / error, 6)
            rest = percent(others.mean()) if others.any() else "none"
            rates = f"{percent(own.mean())} of {len(own):,} replies, against {rest} of the others"
            found, best = ({}, score) if score > best else (found, best)
            if score == best:
                found.setdefault(rates, []).append(label)
    return next((f"{', or '.join(labels[:3])}: {rates}" for rates, labels in found.items()), "")
