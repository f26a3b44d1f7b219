"""The cut chart: for each filter, the sorted distribution that it met and where it cut."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from markupsafe import Markup
from torch import Tensor

from decodekit.checks.wording import figure
from decodekit.results.distributions import Distribution
from decodekit.results.stage_result import StageResult
from decodekit.stages import stage_label
from decodekit.stages.filters import Filter
from decodekit.stages.own.custom import Custom
from decodekit.stages.ranking import top
from decodekit_widgets.views.markup import percent, render

_BARS = 56


@dataclass(frozen=True)
class Rule:
    """A stage's cut line, placed in the chart."""

    axis: str  # "rank", "mass" or "probability"
    at: float  # percent of the chart, from the left or from the top
    text: str


@dataclass(frozen=True)
class CutChart:
    title: str
    caption: str
    partial: bool = False  # the ranks past the last bar are unknown
    kept: str = ""  # SVG paths in a 100 × 100 box
    removed: str = ""
    zone: str = ""
    cumulative: str = ""
    rule: Rule | None = None


def cuts(d: Distribution) -> Markup:
    pairs = [p for p in pairwise((d.raw, *d.stages)) if _is_cut(*p)]
    pairs = pairs or [(d.raw if d.final.name == "greedy" else d.final, d.final)]
    widest = max(after.survivors or 0 for _, after in pairs)
    # One rank axis for all, in powers of ten, so that it seldom moves with a slider.
    ranks = min(10 ** math.ceil(math.log10(max(widest * 1.25, 100))), d.vocabulary.size)
    ticks = [10**power for power in range(int(math.log10(ranks)) + 1)]
    charts = [_cut(before, after, ranks) for before, after in pairs if before.survivors != 0]
    return render(
        "cuts",
        cuts=charts,
        has_rule=any(chart.rule for chart in charts),
        ticks=[
            (f"{t // 1000}k" if t > 999 else t, (_x(t - 1, ranks) + _x(t, ranks)) / 2)
            for t in ticks
        ],
    )


def _is_cut(before: StageResult, after: StageResult) -> bool:
    """A user's stage counts as a filter where it has removed tokens."""
    if isinstance(after.stage, Custom) and after.row.is_whole:
        return after.survivors != before.survivors
    return isinstance(after.stage, Filter)


def _x(rank: float, ranks: int) -> float:
    """Where the bar of a rank ends."""
    return 100 * math.log1p(rank) / math.log1p(ranks)


def _cut(before: StageResult, after: StageResult, ranks: int) -> CutChart:
    name = "no filter" if before is after else f"{stage_label(after.name)} {after.value_text}"
    caption = _caption(before, after)
    count = min(ranks, before.survivors or ranks)
    ids = _ranked(before, after, count)
    if not len(ids):
        return CutChart(name, caption, partial=True)
    probs, keep = before.probs[ids].cpu().numpy(), after.keep[ids].cpu().numpy()
    # Far ranks share a bar, but no bar straddles a cut.
    flips = np.flatnonzero(keep[1:] != keep[:-1])[:_BARS] + 1
    edges = np.unique([0, *np.geomspace(1, len(probs), _BARS).round().astype(int), *flips])
    bars, curve, mass = {True: "", False: ""}, "M0 100", probs.cumsum()
    for start, end in pairwise(edges.tolist()):
        left, right = _x(start, ranks), _x(end, ranks)
        gap = 0.5 if right - left > 2 else 0
        if (top_edge := round(100 - 100 * probs[start] / probs[0])) < 100:
            bars[bool(keep[start])] += f"M{left:.1f} 100V{top_edge}H{right - gap:.1f}V100"
        curve += f"L{right:.1f} {100 - 100 * mass[end - 1]:.1f}"
    turns = [edge for last, edge in pairwise(edges[:-1]) if keep[edge] != keep[last]]
    spans = (span for span in pairwise([0, *turns, len(probs)]) if keep[span[0]])
    kept = [(_x(start, ranks), _x(end, ranks)) for start, end in spans]
    zone = "".join(f"M{left:.1f} 0H{right:.1f}V100H{left:.1f}" for left, right in kept)
    rule = _rule(before, after, float(probs[0]), ranks)
    return CutChart(name, caption, len(ids) < count, bars[True], bars[False], zone, curve, rule)


def _ranked(before: StageResult, after: StageResult, count: int) -> Tensor:
    """The likeliest ids, up to the first whose probability or fate is unknown."""
    if before.row.is_whole:
        return top(before.probs[None], count)[1][0]
    ids = torch.tensor(before.best(count), dtype=torch.long)
    known = before.keep[ids] & ~before.probs[ids].isnan() & ~after.unknown[ids]
    return ids[known.cummin(0).values]


def _caption(before: StageResult, after: StageResult) -> str:
    if before is after:
        return f"{figure(after.survivors)} tokens"
    share = math.nan if after.unknown.any() else float(before.probs[after.keep].sum())
    if after.survivors is not None and after.survivors == before.survivors:
        share = 1.0
    return f"{figure(before.survivors)} → {figure(after.survivors)}, keeps {percent(share)}"


def _rule(before: StageResult, after: StageResult, best: float, ranks: int) -> Rule | None:
    match before.cut_by(after.stage):
        case ("rank", k, _) if k <= ranks:
            return Rule("rank", _x(k, ranks), f"rank {k:,}")
        case ("mass", p, _):
            return Rule("mass", 100 - 100 * p, f"total {p:g}")
        case ("probability", p, symbol):
            level = percent(p) if p >= 0.01 else f"{p:.2g}"
            return Rule("probability", max(100 - 100 * p / best, 0), f"{symbol} = {level}")
    return None
