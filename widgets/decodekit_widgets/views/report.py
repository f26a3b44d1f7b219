"""Two models over many prompts: the figures, where they come from, and the worst steps."""

import math

import pandas as pd
from markupsafe import Markup

from decodekit.analysis.fidelity.report import ModelReport
from decodekit.analysis.fidelity.wording import prompt_text
from decodekit_widgets.views.chips import one_line
from decodekit_widgets.views.markup import render
from decodekit_widgets.views.page import static_copy

_ROWS = 6  # of each table
_MEANINGS = {
    "kl": ("KL divergence", "How far the candidate's probabilities are off, in nats a step"),
    "kl_p99": ("its 99th percentile", "One step in a hundred is off by more than this"),
    "top1": ("same top token", "The share of steps at which both find the same token likeliest"),
    "perplexity_ratio": ("perplexity ratio", "The candidate's on these texts ÷ the reference's"),
    "changed": ("choice changes", "How often your settings would pick another token"),
}


def figures(report: ModelReport) -> Markup:
    spans, prompts = report.by_position(_ROWS), report.to_frame().nlargest(_ROWS, "kl")
    positions = [f"{a:,} to {b:,}" for a, b in zip(spans["first"], spans["last"], strict=True)]
    texts = [one_line(prompt_text(given)) for given in prompts.prompt]
    top = max(filter(math.isfinite, [*spans.kl, *prompts.kl]), default=0.0)
    return render(
        "report_figures",
        report=report,
        tiles=[(*_MEANINGS[name], value, span) for name, value, span in report.lines()],
        charts={
            "by position, the prompt's tokens counted": _bars(positions, spans.kl, top),
            "by prompt, worst first": _bars(texts, prompts.kl, top),
        },
    )


def worst(
    report: ModelReport, chosen: int | None = None, status: str = "", is_live: bool = True
) -> Markup:
    rows = report.worst(_ROWS).to_dict("records")
    rows = [row | {"after": one_line(row["after"])} for row in rows]
    return render("report_worst", rows=rows, chosen=chosen, status=status, is_live=is_live)


def snapshot(report: ModelReport, tag: str) -> Markup:
    parts = [figures(report), worst(report, is_live=False)]
    return static_copy(parts, tag)


def _bars(labels: list[str], kl: "pd.Series[float]", top: float) -> list[tuple[str, float, float]]:
    """Each with its width, in percent."""
    widths = (100 * min(value / top, 1) if top else 0.0 for value in kl)
    return list(zip(labels, kl, widths, strict=True))
