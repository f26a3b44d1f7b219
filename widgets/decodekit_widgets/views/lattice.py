"""The beam lattice: a column of candidates for each step."""

from dataclasses import dataclass
from unicodedata import east_asian_width

from markupsafe import Markup

from decodekit.analysis.lattice import Column, Node, lattice
from decodekit.checks.wording import shortened
from decodekit.results.step import Sequence, Step
from decodekit.tokens.prefix import Prefix
from decodekit.trace import Trace
from decodekit_widgets.views.markup import digits, number, render
from decodekit_widgets.views.scene import Focus, Scene, key_of, locate

_ROW, _TOP, _GAP, _CHARACTER, _FIGURE = 23, 22, 26, 6.7, 6.1  # pixels
_LABEL = 14  # characters
_NEAR_MISSES = 2
_LANE = 2  # finished beams written under one column
_PAGE_NODES = 1_200


@dataclass(frozen=True)
class Box:
    key: str
    parent: str
    place: int  # in its column, from the top
    parent_place: int
    label: str
    figure: str
    title: str
    marks: str

    @property
    def y(self) -> int:
        return _TOP + self.place * _ROW

    @property
    def edge(self) -> str:
        end = (self.parent_place - self.place) * _ROW + 9
        return f"M0 9C{-_GAP // 2} 9 {-_GAP // 2} {end} {-_GAP} {end}"

    @property
    def width(self) -> float:
        cells = sum(2 if east_asian_width(c) in "WF" else 1 for c in self.label)
        return cells * _CHARACTER + len(self.figure) * _FIGURE + 20


def page_of(trace: Trace, focus: Focus) -> range:
    """The steps that are drawn. A long search is shown a page at a time."""
    size = max(_PAGE_NODES // (trace.settings.num_beams + _NEAR_MISSES), 1)
    start = min(focus.step, len(trace.steps) - 1) // size * size
    return range(start, min(start + size, len(trace.steps)))


def score_digits(trace: Trace) -> int:
    return digits((sequence.score for sequence in trace.steps[-1].pool), 3)


def arithmetic(trace: Trace, sequence: Sequence, places: int) -> Markup:
    power = trace.settings.length_penalty
    return render("arithmetic", sequence=sequence, power=power, places=places)


def draw_lattice(scene: Scene, page: range) -> Markup:
    trace, followed, lost = scene.trace, _followed(scene), scene.lost
    columns, places = lattice(trace, _NEAR_MISSES), score_digits(trace)
    drawn, line, x, rows = [], [], _GAP, trace.settings.num_beams + _NEAR_MISSES + 1
    for index in page:
        column, finished = columns[index], _finished(trace, trace.steps[index], places)
        sums = digits((n.candidate.sum for n in column.nodes if n.candidate.fate != "pruned"), 1)
        boxes = [_box(trace, node, sums, followed) for node in column.nodes]
        if lost and lost.step.index == index and all(box.key != lost.key for box in boxes):
            boxes.append(_lost_box(scene, columns, len(boxes)))
        # A score may run into the gap.
        under = [len(score) * _CHARACTER - _GAP for _, score, _ in finished[:_LANE]]
        width, rows = round(max(*(box.width for box in boxes), *under, 0)), max(rows, len(boxes))
        drawn.append((index, x, width, boxes, finished[:_LANE], len(finished[_LANE:])))
        line.append(f"{x - 4} {_TOP + column.line * _ROW - 2}h{width + 8}")
        x += width + _GAP
    turns = {"earlier": page.start - 1, "later": page.stop}
    return render(
        "lattice",
        columns=drawn,
        line="M" + "L".join(line),
        lane_top=_TOP + rows * _ROW,
        width=x,
        page=page,
        steps=len(trace.steps),
        turns={
            way: locate(trace, Focus(step)).key
            for way, step in turns.items()
            if 0 <= step < len(trace.steps)
        },
        ranked=trace.settings.ranks_beams,
        following=bool(scene.followed),
    )


def _followed(scene: Scene) -> set[Prefix]:
    """The wanted text and, if it survived, the best finished beam that goes on from it."""
    if not scene.followed:
        return set()
    wanted = Prefix.root(scene.trace.prompt).extend_by(scene.followed.token_ids)
    paths = (sequence.prefix.path() for sequence in scene.trace.steps[-1].pool)
    return set(next((path for path in paths if wanted in path), wanted.path()))


def _finished(trace: Trace, step: Step, places: int) -> list[tuple[str, Markup, bool]]:
    """The beams that end here: key, score, and whether the pool held on to them."""
    held = {sequence.prefix for sequence in trace.steps[-1].pool}
    return [
        (key_of(trace, s.prefix), arithmetic(trace, s, places), s.prefix in held)
        for s in (*step.pool, *step.evicted)
        if s.prefix.position == step.index + 1
    ]


def _margin(margin: float) -> str:
    return number(margin, digits([margin, 0], 2), sign="+")


def _box(trace: Trace, node: Node, places: int, followed: set[Prefix]) -> Box:
    c, parent = node.candidate, node.candidate.prefix.parent
    margin, total = _margin(c.margin or 0.0), number(c.sum, max(places, 2))
    return Box(
        key_of(trace, c.prefix),
        key_of(trace, parent) if parent and parent.position else "",
        node.place,
        node.parent_place,
        shortened(trace.vocabulary.label(c.token_id), _LABEL),
        margin if c.fate == "pruned" else number(c.sum, places),
        f"{c.fate}: {number(c.logprob)} makes {total}, {margin} from the line",
        f"dk-{c.fate}" + " dk-winning" * node.winning + " dk-followed" * (c.prefix in followed),
    )


def _lost_box(scene: Scene, columns: list[Column], place: int) -> Box:
    """The followed token, where it fell too far to be among the near misses."""
    trace, lost, followed = scene.trace, scene.lost, scene.followed
    assert lost and followed
    parent = lost.step.prefixes[lost.row]
    before = columns[parent.position - 1].nodes if parent.position else ()
    margin = "?" if followed.margin is None else _margin(followed.margin)
    return Box(
        lost.key,
        key_of(trace, parent) if parent.position else "",
        place,
        next((node.place for node in before if node.candidate.prefix == parent), 0),
        shortened(trace.vocabulary.label(lost.token_id), _LABEL),
        "✕" if followed.margin is None and followed.removed_by else margin,
        followed.message,
        "dk-pruned dk-followed",
    )
