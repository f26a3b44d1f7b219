"""Work out how much of a held KV state a new batch can use. No tensors here.

Rows are padded on the left, so they all end in the same column.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from decodekit.tokens.prefix import Prefix


@dataclass(frozen=True)
class Reuse:
    rows: list[int]  # the held row that each new row continues
    crop: int  # columns to drop from the end of the state
    feed: list[tuple[int, ...]]  # the tokens that each row still needs, equally many


def find_reuse(held: Sequence[Prefix], wanted: Sequence[Prefix], keep: int = 1) -> Reuse | None:
    """None means starting afresh. At least `keep` tokens are fed, for their logits."""
    row_of = {prefix: row for row, prefix in enumerate(held)}
    parents = [row_of[prefix.parent] for prefix in wanted if prefix.parent in row_of]
    if keep == 1 and len(parents) == len(wanted):
        return Reuse(parents, 0, [(prefix.token_id,) for prefix in wanted])

    held_ids, wanted_ids = [p.ids() for p in held], [p.ids() for p in wanted]
    rows, growths, count = [], set(), keep
    for prefix, ids in zip(wanted, wanted_ids, strict=True):
        shared = [
            _shared(ids, other) if p.prompt.other_inputs == prefix.prompt.other_inputs else 0
            for p, other in zip(held, held_ids, strict=True)
        ]
        if not any(shared):
            return None
        rows.append(shared.index(max(shared)))
        growths.add(len(ids) - held[rows[-1]].length)
        count = max(count, len(ids) - max(shared))
    if len(growths) > 1 or count >= min(map(len, wanted_ids)):
        return None
    return Reuse(rows, count - growths.pop(), [ids[-count:] for ids in wanted_ids])


def pad_left(rows: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    width = max(map(len, rows))
    return [(0,) * (width - len(row)) + tuple(row) for row in rows]


def _shared(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(takewhile(bool, map(int.__eq__, a, b)))
