"""One sequence, step by step."""

import numpy as np
from matplotlib.ticker import PercentFormatter

from decodekit.checks.values import Number, expect
from decodekit.plots import style
from decodekit.plots.lettering import MOST_LABELS, label_tokens
from decodekit.plots.style import BLUE, FAINT, GREY, MUTED, Figure
from decodekit.results.trace_data import TraceData


def steps(trace: TraceData, sequence: int = 0) -> Figure:
    """Each token's probability, and each step's entropy and number of surviving tokens."""
    expect(trace, TraceData, "a Trace")
    which = Number(0, len(trace.sequences) - 1, whole=True)("sequence", sequence)
    path = trace.route(which)
    if not path:
        raise ValueError("The trace has no steps to plot.")
    facts = []
    for step, row, token_id in path:
        d = step.distribution(row)
        chances = float(d.raw.probs[token_id]), float(d.probs[token_id])
        facts.append((*chances, d.raw.entropy, d.final.entropy, d.final.survivors))
    raw_prob, prob, raw_entropy, entropy, survivors = np.array(facts, float).T
    x, labelled = np.arange(len(path)), len(path) <= MOST_LABELS
    line = {"color": BLUE, "ms": 3.5 if labelled else 0, "lw": 1, "clip_on": False}

    with style.styled():
        width = float(np.clip(1.2 + 0.17 * len(path), 5.5, 11))
        page, grid = style.panels(width, 5.2, 3, 1, sharex=True)
        prob_axes, entropy_axes, count_axes = grid[:, 0]
        for axes, raw, final in ((prob_axes, raw_prob, prob), (entropy_axes, raw_entropy, entropy)):
            axes.bar(x, raw, 0.72 if labelled else 1, color=GREY, alpha=0.6, label="model")
            axes.plot(x, final, "o-", label="after the stages", **line)
        prob_axes.set(ylim=(-0.04, 1.06), ylabel="probability\nof the token")
        prob_axes.yaxis.set_major_formatter(PercentFormatter(1))
        entropy_axes.set_ylabel("entropy\n(nats)")
        most = np.nanmax([1, *survivors])
        count_axes.plot(x, survivors, "o-", **line)
        count_axes.set(yscale="log", ylim=(0.7, max(2 * most, 12)), ylabel="surviving\ntokens")
        style.count_ticks(count_axes.yaxis, most)
        page.align_ylabels()
        count_axes.set_xlim(-0.7, len(path) - 0.3)
        for axes in grid[:, 0]:
            axes.grid(axis="y")
        if rough := [t for t in trace.approximate_steps if t < len(path)]:
            shade = {"color": FAINT, "zorder": 0, "label": "approximate"}
            for axes in (entropy_axes, count_axes):
                axes.bar(rough, 1, 1, transform=axes.get_xaxis_transform(), **shade)
        handles, names = entropy_axes.get_legend_handles_labels()
        page.legend(handles, names, loc="outside upper right", ncols=3, labelcolor=MUTED)
        label_tokens(
            count_axes, [trace.vocabulary.label(token_id) for *_, token_id in path], "step"
        )
    return page
