"""The beam lattice. Data coordinates are inches from the top left, so type never has to shrink."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path

from decodekit.analysis import lattice as layout
from decodekit.checks import limits
from decodekit.checks.values import COUNT, Number, expect
from decodekit.checks.wording import number
from decodekit.plots import style
from decodekit.plots.lettering import SANS, legible, write
from decodekit.plots.style import BLUE, FAINT, GREY, INK, MUTED, PALE_BLUE, RED, Figure
from decodekit.results.step import Sequence as Outcome
from decodekit.results.trace_data import TraceData
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import visible

Ranks = Mapping[Prefix, int]  # of the finished beams that are held
_MOST_NODES = 3_000  # more would not fit on any page

_BOX, _GAP, _TALL, _ROW = 0.96, 0.28, 0.16, 0.205
_LEFT, _HEAD, _BAND_HEAD, _LINE = 0.36, 0.52, 0.3, 0.19
_LETTER = 0.065  # the width of a character in the list of hypotheses
_POOLED, _EVICTED = 16, 3  # the most hypotheses listed: in the pool, and pushed out of it
_LOOKS = {  # fill, border, ink
    "winning": (BLUE, BLUE, "white"),
    "kept": (PALE_BLUE, PALE_BLUE, INK),
    "finished": ("#fdf0d5", "#9a6700", INK),
    "pruned": ("white", FAINT, "#7d8690"),
}


def lattice(
    trace: TraceData, steps: slice | None = None, near_misses: int = 2, wrap: int = 10
) -> Figure:
    """Every beam of every step, with the finished hypotheses and their scores below.

    `steps` picks a span, such as `slice(10, 20)`. A new band starts after `wrap` steps.
    """
    expect(trace, TraceData, "a Trace")
    if not isinstance(steps, slice | None) or (steps and steps.step not in (None, 1)):
        raise ValueError(f"steps must be a span such as slice(10, 20), not {steps!r:.80}.")
    wrap = Number(1, 100, whole=True)("wrap", wrap)
    shown = layout.lattice(trace, COUNT("near_misses", near_misses))[steps or slice(None)]
    if not shown:
        raise ValueError(f"There are no steps to plot: the trace has {len(trace.steps)}.")
    nodes = sum(len(column.nodes) for column in shown)
    limits.check("The number of nodes (pick fewer with steps=slice(...))", nodes, _MOST_NODES)

    bands = [shown[start : start + wrap] for start in range(0, len(shown), wrap)]
    heights = [_BAND_HEAD + _ROW * max(map(_depth, band)) for band in bands]
    pool = trace.steps[-1].pool
    evicted = sorted((s for step in trace.steps for s in step.evicted), key=lambda s: -s.score)
    listed = [*pool[:_POOLED], *evicted[:_EVICTED]]
    width = max(_LEFT + len(bands[0]) * (_BOX + _GAP), 7.4)
    height = _HEAD + sum(heights) + (0.45 + _LINE * len(listed) if listed else 0.1)
    ranks = {outcome.prefix: rank for rank, outcome in enumerate(pool, 1)}
    with style.styled():
        page = Figure((width, height))
        axes = page.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
        axes.set_axis_off()
        _heading(axes, trace, width)
        for place, band in enumerate(bands):
            _band(axes, trace, band, _HEAD + sum(heights[:place]), ranks)
        if listed:
            _outcomes(axes, trace, listed, ranks, _HEAD + sum(heights), width)
    return page


def _depth(column: layout.Column) -> int:
    return 1 + max(max(node.place, node.parent_place) for node in column.nodes)


def _heading(axes: Axes, trace: TraceData, width: float) -> None:
    end = trace.vocabulary.decode(trace.prompt_ids[-200:]).replace("\n", "↵")
    prompt = legible(end, int((width - 1.8) / 0.075), keep_end=True)
    write(axes, _LEFT, 0.17, f"{trace.settings.num_beams} beams after “{prompt}”", SANS)
    names = {"winning": "winner", "kept": "kept, with its sum", "finished": "finished"}
    x = _LEFT
    for look, name in (names | {"pruned": "pruned, with its margin"}).items():
        axes.add_patch(_box(x, 0.42, look, 0.2, 0.11))
        write(axes, x + 0.26, 0.42, name, SANS, fontsize=7.5, color=MUTED)
        x += 0.5 + 0.054 * len(name)
    axes.plot([x, x + 0.2], [0.42] * 2, color=RED, linewidth=0.9, dashes=(3, 1.5))
    write(axes, x + 0.26, 0.42, "survival line", SANS, fontsize=7.5, color=MUTED)


def _band(
    axes: Axes, trace: TraceData, band: Sequence[layout.Column], top: float, ranks: Ranks
) -> None:
    def middle(place: float) -> float:
        return top + _BAND_HEAD + _ROW * (place + 0.5)

    boxes, edges, line = [], [], []
    for offset, column in enumerate(band):
        x, step = _LEFT + offset * (_BOX + _GAP), column.nodes[0].step
        write(axes, x + 0.04, top + 0.21, f"step {step}", SANS, fontsize=6.5, color=MUTED)
        line += [(x + end, middle(column.line - 0.5)) for end in (-_GAP / 2, _BOX + _GAP / 2)]
        for node in sorted(column.nodes, key=lambda node: (node.winning, -node.place)):
            c, y = node.candidate, middle(node.place)
            look = "winning" if node.winning else c.fate
            boxes.append(_box(x, y, look))
            edges.append(_edge(x, middle(node.parent_place), y, look))
            if c.fate == "pruned" and c.margin is not None:
                value = number(c.margin, "+.2f")
            else:
                value = number(c.sum, ".2f" if c.sum > -10 else ".1f")
            if c.fate == "finished":
                value = f"#{ranks[c.prefix]}" if c.prefix in ranks else "out"
            label = legible(trace.vocabulary.label(c.token_id), 9)
            write(axes, x + 0.04, y, label, fontsize=7, color=_LOOKS[look][2])
            ink = MUTED if look == "kept" else _LOOKS[look][2]
            write(axes, x + _BOX - 0.035, y, value, SANS, fontsize=6, ha="right", color=ink)
    axes.add_collection(PatchCollection(edges, match_original=True, zorder=1))
    axes.add_collection(PatchCollection(boxes, match_original=True, zorder=2))
    axes.plot(*zip(*line, strict=True), color=RED, linewidth=0.9, dashes=(3, 1.5))


def _box(x: float, y: float, look: str, width: float = _BOX, tall: float = _TALL) -> FancyBboxPatch:
    fill, border, _ = _LOOKS[look]
    shape = "round,pad=0,rounding_size=0.035"
    return FancyBboxPatch((x, y - tall / 2), width, tall, shape, fc=fill, ec=border, lw=0.7)


def _edge(x: float, start: float, end: float, look: str) -> PathPatch:
    points = [(x - _GAP, start), (x - 0.7 * _GAP, start), (x - 0.3 * _GAP, end), (x, end)]
    colour, weight = {"winning": (BLUE, 1.8), "pruned": (FAINT, 0.7)}.get(look, (GREY, 0.8))
    return PathPatch(
        Path(points, [Path.MOVETO, *[Path.CURVE4] * 3]), fill=False, ec=colour, lw=weight
    )


def _outcomes(
    axes: Axes, trace: TraceData, listed: list[Outcome], ranks: Ranks, top: float, width: float
) -> None:
    axes.plot([_LEFT, width - _GAP], [top + 0.12] * 2, color=FAINT, linewidth=1)
    by_length = any(outcome.length for outcome in listed)
    title = "sum ÷ length^length_penalty = score" if by_length else "sums, in the order drawn"
    total = len(ranks) + sum(len(step.evicted) for step in trace.steps)
    title += f" ({len(listed)} of {total:,} shown)" if len(listed) < total else ""
    write(axes, _LEFT, top + 0.27, f"Finished: {title}", SANS, fontsize=7.5, color=MUTED)
    sums = [_arithmetic(outcome, trace.settings.length_penalty) for outcome in listed]
    wide = max(map(len, sums))
    start = _LEFT + 0.5 + _LETTER * wide
    for place, (outcome, arithmetic) in enumerate(zip(listed, sums, strict=True)):
        y, rank = top + 0.47 + _LINE * place, ranks.get(outcome.prefix)
        ink: dict[str, Any] = {
            "color": BLUE if rank == 1 else INK if rank else MUTED,
            "fontsize": 7.5,
        }
        write(axes, _LEFT, y, f"{f'#{rank}' if rank else 'out':<5}{arithmetic:>{wide}}", **ink)
        text = " ".join(visible(word.encode()) for word in outcome.text.split(" "))
        # Hypotheses differ at their ends.
        write(axes, start, y, legible(text, int((width - start - _GAP) / _LETTER), True), **ink)


def _arithmetic(outcome: Outcome, penalty: float) -> str:
    total = number(outcome.prefix.total, ".3f")
    if not outcome.length:
        return total
    score = number(outcome.score, ".3f")
    return f"{total} ÷ {outcome.length}^{number(penalty, 'g')} = {score}"
