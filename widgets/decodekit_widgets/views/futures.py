"""The icicle chart of what could be said, and its likeliest answers."""

from collections import defaultdict
from dataclasses import dataclass

from markupsafe import Markup

from decodekit.analysis.futures.growth import Future
from decodekit.analysis.futures.icicle import Slab, icicle
from decodekit.analysis.futures.tree import Futures, text_of
from decodekit_widgets.views.chips import spell
from decodekit_widgets.views.markup import percent, render
from decodekit_widgets.views.ribbon import prompt_tail
from decodekit_widgets.views.scene import Focus, Scene

_ROWS, _THINNEST, _ANSWERS = 7, 0.004, 4
_HUES, _PROMPT = 6, 44


@dataclass(frozen=True)
class Tile:
    slab: Slab
    label: str
    title: str
    key: str  # the ids up to its last token; empty for what is left of a parent
    hue: str
    is_cut: bool = False  # by the length limit


def futures(scene: Scene, focus: Focus) -> Markup:
    tree = scene.tree
    assert tree
    path = tree.path(focus.zoom)
    root = path[-1] if path else tree.nodes[0]
    start = root.branch.prefix.output()
    words = spell(tree.plan.vocabulary, start)
    masses: dict[tuple[str, bool], float] = defaultdict(float)  # by text, and whether it was cut
    for row in (r for r in tree.rows if r.branch.prefix.output()[: len(start)] == start):
        masses[text_of(row), _is_cut(row)] += row.prob
    prompt = prompt_tail(scene.trace)
    return render(
        "futures",
        prompt=prompt if len(prompt) <= _PROMPT else f"…{prompt[-_PROMPT:]}",
        crumbs=[(text, zoom_key(node)) for (text, _), node in zip(words, path, strict=True)],
        root=root,
        ending=_ending(root),
        is_open=root.prob - sum(masses.values()) > 1e-6 * root.prob,
        tiles=tiles(tree, root),
        rows=_ROWS,
        answers=sorted(masses.items(), key=lambda item: -item[1])[:_ANSWERS],
        tree=tree,
        notes=scene.notices,
        forced=len(tree.settings.forced_token_ids),
        editable=scene.editable,
    )


def tiles(tree: Futures, root: Future) -> list[Tile]:
    if root.branch.finish_reason:
        return []
    slabs = icicle(tree, root.branch.prefix, _ROWS, _THINNEST)
    found = []
    for slab in sorted(slabs, key=lambda slab: (slab.row, slab.left)):
        hue = "" if slab.family is None else str(slab.family % _HUES)
        if not slab.run:
            what = "not explored" if slab.kind == "unexplored" else "too thin to draw here"
            found.append(Tile(slab, "", f"{percent(slab.prob)} {what}", "", hue))
            continue
        last = slab.run[-1]
        ids = last.branch.prefix.output()
        label = "".join(text for text, _ in spell(tree.plan.vocabulary, ids)[-len(slab.run) :])
        title = f"{percent(last.prob)} of outputs start “{text_of(last)}”{_ending(last)}"
        found.append(Tile(slab, label, title, zoom_key(last), hue, _is_cut(last)))
    return found


def zoom_key(node: Future) -> str:
    return ",".join(map(str, node.branch.prefix.output()))


def read_ids(key: str) -> tuple[int, ...]:
    return tuple(map(int, filter(None, key.split(","))))


def _is_cut(node: Future) -> bool:
    return node.branch.finish_reason in ("length", "context")


def _ending(node: Future) -> str:
    if _is_cut(node):
        return ", and the length limit cuts them off there"
    return ", and they end there" if node.branch.finish_reason else ""
