"""Where each beam candidate sits in a lattice: a column per step, best sum first."""

from dataclasses import dataclass

from decodekit.results.step import Candidate
from decodekit.results.trace_data import TraceData
from decodekit.tokens.prefix import Prefix


@dataclass(frozen=True)
class Node:
    candidate: Candidate
    step: int
    place: int  # in its column, from the top
    parent_place: int  # in the previous column; the prompt is at 0
    winning: bool  # on the path of the best sequence


@dataclass(frozen=True)
class Column:
    nodes: tuple[Node, ...]
    line: int  # how many nodes lie above the survival line


def lattice(trace: TraceData, near_misses: int = 2) -> list[Column]:
    """Every survivor of each step, and the best few of the candidates that it pruned."""
    if not trace.settings.has_beams:
        raise ValueError("A lattice needs a beam search. Set num_beams above 1.")
    winner = set(trace.sequences[0].prefix.path())
    places: dict[Prefix | None, int] = {}
    columns = []
    for step in trace.steps:
        line = 1 + max((i for i, c in enumerate(step.beams) if c.fate != "pruned"), default=-1)
        nodes = tuple(
            Node(c, step.index, place, places.get(c.prefix.parent, 0), c.prefix in winner)
            for place, c in enumerate(step.beams[: line + near_misses])
        )
        places = {node.candidate.prefix: node.place for node in nodes}
        columns.append(Column(nodes, line))
    return columns
