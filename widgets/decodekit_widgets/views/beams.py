"""Beam search: the ranked outcomes, and the lattice that led to them."""

import math
from dataclasses import dataclass
from unicodedata import east_asian_width

from markupsafe import Markup

from decodekit.analysis.lattice import Column, Node, lattice
from decodekit.results.step import Sequence, Step
from decodekit.tokens.prefix import Prefix
from decodekit.trace import Trace
from decodekit_widgets.views.chips import Chip, spell, surprise
from decodekit_widgets.views.markup import number, percent, render
from decodekit_widgets.views.ribbon import prompt_tail
from decodekit_widgets.views.scene import Focus, Scene, key_of

_ROW, _TOP, _GAP, _CHARACTER = 23, 22, 26, 6.7  # pixels
_LABEL = 14  # characters
_NEAR_MISSES = 2
_LANE = 2  # finished beams written under one column
_PAGE_NODES = 1_200
_OUTCOMES = 16


@dataclass(frozen=True)
class Box:
    key: str
    parent: str
    x: int
    y: int
    width: int
    edge: str
    label: str
    figure: str
    title: str
    marks: str


def page_of(trace: Trace, focus: Focus) -> range:
    """The steps that are drawn. A long search is shown a page at a time."""
    size = max(_PAGE_NODES // (trace.settings.num_beams + _NEAR_MISSES), 1)
    start = min(focus.step, len(trace.steps) - 1) // size * size
    return range(start, min(start + size, len(trace.steps)))


def beams(scene: Scene, focus: Focus, every_step: bool = False) -> Markup:
    trace, ranked = scene.trace, _ranked(scene.trace)
    page = range(len(trace.steps)) if every_step else page_of(trace, focus)
    return render(
        "outcomes",
        prompt=prompt_tail(trace),
        outcomes=[
            (sequence, _chips(trace, sequence, True), _arithmetic(trace, sequence))
            for sequence in ranked[:_OUTCOMES]
        ],
        unlisted=len(ranked[_OUTCOMES:]),
        greedy=scene.greedy and _greedy(ranked, scene.greedy),
        followed=scene.followed,
        unfollowed=scene.unfollowed,
        drawn=trace.settings.stochastic_beams,
        editable=scene.editable,
    ) + _lattice(scene, page)


def _ranked(trace: Trace) -> list[Sequence]:
    """The whole pool, however few were asked for. Until the end, the live beams lead."""
    last = trace.steps[-1]
    if any(s.finish_reason not in (None, "cancelled") for s in trace.sequences) and last.pool:
        return list(last.pool)
    live = [Sequence(c.prefix, "", c.sum, None) for c in last.beams if c.fate == "kept"]
    return [*live, *last.pool]


def _chips(trace: Trace, sequence: Sequence, selectable: bool) -> list[Chip]:
    chips, spelled = [], spell(trace.vocabulary, sequence.token_ids)
    for node, (text, part) in zip(sequence.prefix.path(), spelled, strict=True):
        prob, key = math.exp(node.raw_logprob), key_of(trace, node) if selectable else ""
        title = f"step {node.position - 1}: {percent(prob)}"
        chips.append(Chip(text, key, surprise(prob), title, part=part))
    return chips


def _arithmetic(trace: Trace, sequence: Sequence) -> Markup:
    return render("arithmetic", sequence=sequence, power=trace.settings.length_penalty)


def _greedy(ranked: list[Sequence], greedy: Trace) -> tuple[Sequence, list[Chip], int | None]:
    sequence = greedy.sequences[0]
    ranks = (i for i, s in enumerate(ranked, 1) if s.prefix == sequence.prefix)
    return sequence, _chips(greedy, sequence, False), next(ranks, None)


def _lattice(scene: Scene, page: range) -> Markup:
    trace = scene.trace
    columns = lattice(trace, _NEAR_MISSES)[page.start : page.stop]
    wanted = Prefix.root(trace.prompt).extend_by(scene.followed.token_ids if scene.followed else ())
    followed = set(wanted.path())
    rows = max(trace.settings.num_beams + _NEAR_MISSES + 1, *(len(c.nodes) for c in columns))
    boxes, heads, lane, line, x = [], [], [], [], _GAP
    for index, column in zip(page, columns, strict=True):
        finished = _finished(trace, trace.steps[index])
        width = _width(trace, column, [score for _, score, _ in finished[:_LANE]])
        boxes += [_box(trace, node, x, width, followed) for node in column.nodes]
        heads.append((x, index))
        lane.append((x, finished[:_LANE], len(finished[_LANE:])))
        line.append(f"{x - 4} {_TOP + column.line * _ROW - 2}h{width + 8}")
        x += width + _GAP
    return render(
        "lattice",
        boxes=boxes,
        heads=heads,
        line="M" + "L".join(line),
        lane=lane,
        lane_top=_TOP + rows * _ROW,
        width=x,
        root=_TOP + 9,
        page=page,
        steps=len(trace.steps),
    )


def _finished(trace: Trace, step: Step) -> list[tuple[str, Markup, bool]]:
    """The beams that end here: key, score, and whether the pool held on to them."""
    held = {sequence.prefix for sequence in trace.steps[-1].pool}
    return [
        (key_of(trace, s.prefix), _arithmetic(trace, s), s.prefix in held)
        for s in (*step.pool, *step.evicted)
        if s.prefix.position == step.index + 1
    ]


def _label(trace: Trace, node: Node) -> str:
    label = trace.vocabulary.label(node.candidate.token_id)
    return label if len(label) <= _LABEL else label[: _LABEL - 1] + "…"


def _width(trace: Trace, column: Column, scores: list[Markup]) -> int:
    cells = max(
        sum(2 if east_asian_width(c) in "WF" else 1 for c in _label(trace, node))
        for node in column.nodes
    )
    under = max(map(len, scores), default=0) * _CHARACTER - _GAP  # a score may run into the gap
    return round(max(cells * _CHARACTER + 54, under))


def _box(trace: Trace, node: Node, x: int, width: int, followed: set[Prefix]) -> Box:
    c, parent = node.candidate, node.candidate.prefix.parent
    rise, margin = (node.parent_place - node.place) * _ROW, number(c.margin or 0.0, sign="+")
    return Box(
        key_of(trace, c.prefix),
        key_of(trace, parent) if parent and parent.position else "",
        x,
        _TOP + node.place * _ROW,
        width,
        f"M0 9C{-_GAP // 2} 9 {-_GAP // 2} {rise + 9} {-_GAP} {rise + 9}",
        _label(trace, node),
        margin if c.fate == "pruned" else number(c.sum, 1),
        f"{c.fate}: {number(c.logprob)} makes {number(c.sum)}, {margin} from the line",
        f"dk-{c.fate}" + " dk-winning" * node.winning + " dk-followed" * (c.prefix in followed),
    )
