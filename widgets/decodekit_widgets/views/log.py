"""A log's kinds of fault, and the replies of one kind."""

import json
from collections.abc import Sequence

import pandas as pd
from markupsafe import Markup

from decodekit.recorders.logs.log import Log
from decodekit.trace import Trace
from decodekit_widgets.views.chips import one_line
from decodekit_widgets.views.markup import render
from decodekit_widgets.views.page import static_copy

PAGE = 6  # replies
_HEAD, _TAIL = 60, 90  # characters of each
_SKIPPED = 20


def kinds(log: Log, summary: pd.DataFrame, chosen: str | None, is_live: bool) -> Markup:
    rows = summary.reset_index().to_dict("records")
    for row in rows:
        cures = {engine: cure for engine, cure in row["by_engine"].items() if cure}
        row["cures"] = {e: json.dumps(cure, ensure_ascii=False)[1:-1] for e, cure in cures.items()}
    return render(
        "log_kinds",
        total=len(log),
        rows=rows,
        quiet=len(log) - int(summary["count"].sum()),
        chosen=chosen,
        skipped=log.skipped,
        most_skipped=_SKIPPED,
        is_live=is_live,
    )


def replies(log: Log, listed: Sequence[int], page: int, chosen: int | None) -> Markup:
    start = page * PAGE
    items = [(i, log.rows[i], _excerpt(log.rows[i].text)) for i in listed[start : start + PAGE]]
    return render(
        "log_replies", items=items, start=start, page=page, total=len(listed), chosen=chosen
    )


def opened(log: Log, index: int | None, trace: Trace | None) -> Markup:
    if index is None or trace is None:
        return Markup()
    return render("log_opened", index=index, row=log.rows[index], trace=trace)


def snapshot(log: Log, summary: pd.DataFrame, tag: str) -> Markup:
    parts = [kinds(log, summary, None, is_live=False)]
    return static_copy(parts, tag)


def _excerpt(text: str) -> str:
    """Most faults show at the end."""
    text = text if len(text) <= _HEAD + _TAIL else f"{text[:_HEAD]} … {text[-_TAIL:]}"
    return one_line(text)
