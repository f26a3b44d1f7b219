"""The cut chart: where each filter cut the sorted distribution."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullLocator, PercentFormatter

from decodekit.checks.values import expect
from decodekit.checks.wording import figure, percent
from decodekit.plots import style
from decodekit.plots.bars import WANTED, stage_title
from decodekit.plots.lettering import write_title
from decodekit.plots.style import BLUE, FAINT, GREY, RED, Figure
from decodekit.results.distributions import Distribution
from decodekit.results.stage_result import StageResult
from decodekit.stages import filters
from decodekit.stages.base import Stage

_FLOOR = 1e-7  # the cut chart's lowest probability, unless a cut lies lower


def cuts(distribution: Distribution) -> Figure:
    """For each stage that removes tokens: the sorted distribution it was given, and its cut."""
    expect(distribution, Distribution, WANTED)
    pairs = [
        (before, after)
        for before, after in pairwise((distribution.raw, *distribution.stages))
        if isinstance(after.stage, filters.Filter) or (before.keep & ~after.keep).any()
    ] or [(distribution.final, distribution.final)]
    with style.styled():
        width = 0.9 + max(2.7 * len(pairs), 4.2)
        page, grid = style.panels(width, 4.2, 2, len(pairs), sharex="col", sharey="row")
        lowest = min(_cut(grid[0, i], grid[1, i], *pair) for i, pair in enumerate(pairs))
        grid[0, 0].set(yscale="log", ylim=(lowest, 1.5), ylabel="probability")
        grid[0, 0].yaxis.set_major_formatter(FuncFormatter(_power_of_ten))
        grid[0, 0].yaxis.set_minor_locator(NullLocator())
        grid[1, 0].set(ylim=(0, 1.05), ylabel="cumulative mass")
        grid[1, 0].yaxis.set_major_formatter(PercentFormatter(1))
    return page


def _cut(upper: Axes, lower: Axes, before: StageResult, after: StageResult) -> float:
    """Draw one stage's column, and return the lowest probability that should be in view."""
    order = before.best(max(int((before.keep | before.unknown).count_nonzero()), 1))
    probs, keep = before.probs[order].cpu().double().numpy(), after.keep[order].cpu().numpy()
    name = "nothing is cut" if before is after else stage_title(after)
    counts = f"keeps {figure(after.survivors)} of {figure(before.survivors)}"
    if not order or np.isnan(probs).any() or after.unknown[order].any():
        write_title(upper, f"{name}\n{counts}; the cut is unknown")
        return _FLOOR
    # A log axis cannot show every rank, but each edge of the kept set has to be exact.
    sparse = np.geomspace(1, len(probs), 400).astype(int) - 1
    at = np.union1d(sparse, np.flatnonzero(keep[1:] != keep[:-1]) + 1)
    edges = np.append(at, len(probs)) + 1  # rank r spans r to r + 1
    for axes, values in ((upper, probs[at].clip(1e-45)), (lower, probs.cumsum()[at])):
        axes.stairs(values, edges, baseline=1e-45, fill=True, color=FAINT)
        axes.stairs(values, edges, baseline=None, color=GREY, linewidth=1.2)
        kept = np.where(keep[at], values, np.nan)
        axes.stairs(kept, edges, baseline=1e-45, fill=True, color="#a9d0e8")
        axes.stairs(kept, edges, baseline=None, color=BLUE, linewidth=1.6)
        axes.set(xscale="log", xlim=(1, max(len(probs) + 1, 10)))
    style.count_ticks(lower.xaxis, len(probs))
    lower.set_xlabel("rank")
    mass = math.nan if after.unknown.any() else float(before.probs[after.keep].sum().clamp(max=1))
    share = percent(1.0 if before is after else mass)
    cut_short = f"\n(only the top {len(probs):,} are known)" * bool(before.scores.isnan().any())
    write_title(upper, f"{name}\n{counts}, {share} of the mass{cut_short}")
    threshold = _rule(upper, lower, before, after.stage)
    weakest = probs[keep].min() if keep.any() and not keep[-1] else 1
    return max(min(max(probs.min(), _FLOOR), weakest, threshold or 1) / 10, 1e-38)


def _power_of_ten(value: float, _: object) -> str:
    raised = str(round(math.log10(value))).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    return f"{value:g}" if value > 0.005 else f"10{raised}"


def _rule(upper: Axes, lower: Axes, before: StageResult, stage: Stage | None) -> float | None:
    """Draw a filter's rule in its own terms, and return it if it is a probability."""
    line: dict[str, Any] = {"color": RED, "linewidth": 1, "linestyle": (0, (4, 2))}
    note: dict[str, Any] = {"color": RED, "fontsize": 8, "textcoords": "offset points"}
    note["bbox"] = {"boxstyle": "round,pad=0.2", "fc": "white", "ec": "none"}
    match before.cut_by(stage):
        case ("rank", k, symbol) if k < (before.survivors or math.inf):
            for axes in (upper, lower):
                axes.axvline(k + 1, **line)
            upper.annotate(f"{symbol} = {k:,}", (k + 1, 1), (5, -8), **note)
        case ("mass", p, symbol):
            lower.axhline(p, **line)
            where = lower.get_yaxis_transform()
            lower.annotate(f"{symbol} = {p:g}", (0, p), (5, -12 if p > 0.5 else 5), where, **note)
        case ("probability", level, symbol) if level:
            upper.axhline(level, **line)
            where = upper.get_yaxis_transform()
            # The curve meets the line at the cut, so the note goes to the end that is further away.
            early = (before.probs > level).sum() < math.sqrt(before.survivors or 1) and level < 0.05
            x, offset, side = (1, (-2, 5), "right") if early else (0, (5, -12), "left")
            upper.annotate(f"{symbol}: {level:.2g}", (x, level), offset, where, ha=side, **note)
            return level
    return None
