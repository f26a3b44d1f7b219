"""Where each prefix sits in an icicle chart: width is probability, and a row is a choice."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from itertools import count

from decodekit.analysis.futures.growth import Future
from decodekit.analysis.futures.tree import Futures
from decodekit.tokens.prefix import Prefix

_SOLE = 0.995  # of its parent's mass, from which a child shares the parent's box
_MAJORITY = 0.6  # of the chart


@dataclass(frozen=True)
class Slab:
    """A run of tokens with no real choice among them, or what is left of a parent."""

    kind: str  # "open", "finished", "narrow" (explored, but too thin to draw) or "unexplored"
    row: int
    left: float  # of the chart's width
    width: float
    prob: float
    family: int | None  # a colour's number, which a branch takes once it has no large majority
    run: tuple[Future, ...] = ()


def icicle(tree: Futures, root: Prefix | None, rows: int, thinnest: float) -> list[Slab]:
    """The slabs under a prefix, which fills the width. None is the prompt."""
    children: dict[Prefix | None, list[Future]] = defaultdict(list)
    for node in sorted(tree.nodes, key=lambda node: -node.logprob):
        children[node.branch.prefix.parent].append(node)
    top = next((node for node in tree.nodes if node.branch.prefix == root), tree.nodes[0])
    slabs, families = [], count()
    waiting: deque[tuple[Future, int, float, int | None]] = deque([(top, 0, 0.0, None)])

    def share(node: Future, of: Future = top) -> float:
        return math.exp(node.logprob - of.logprob)

    while waiting:
        parent, row, left, family = waiting.popleft()
        end, narrow = left + share(parent), 0.0
        for child in children[parent.branch.prefix]:
            if share(child) < thinnest:
                narrow += share(child)
                continue
            run = [child]
            while (below := children[run[-1].branch.prefix]) and share(below[0], child) >= _SOLE:
                run.append(below[0])
            ended, width = run[-1].branch.finish_reason, share(child)
            own = next(families) if family is None and width <= _MAJORITY else family
            kind = "finished" if ended else "open"
            slabs.append(Slab(kind, row, left, width, child.prob, own, tuple(run)))
            if not ended and row + 1 < rows:
                waiting.append((run[-1], row + 1, left, own))
            left += share(child)
        for kind, width in (("narrow", narrow), ("unexplored", end - left - narrow)):
            if width > 1e-6:
                slabs.append(Slab(kind, row, left, width, width * top.prob, family))
                left += width
    # The widest families get the first colours, which are the most distinct.
    widest = sorted(slabs, key=lambda slab: -slab.width)
    order = list(dict.fromkeys(slab.family for slab in widest if slab.family is not None))
    return [s if s.family is None else replace(s, family=order.index(s.family)) for s in slabs]
