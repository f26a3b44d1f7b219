"""Which slot holds each cached token. Texts that start alike share slots.

This is a radix tree over labels, one for each token. There are no tensors here.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

import numpy as np

Labels = tuple[Hashable, ...]
PADDING = 0  # a slot that is never given out


@dataclass(eq=False, slots=True)
class _Block:
    labels: Labels
    slots: np.ndarray
    parent: _Block | None = None
    children: dict[Hashable, _Block] = field(default_factory=dict)  # by their first label


class SlotTree:
    def __init__(self) -> None:
        self.used = 1  # slots, with the one for padding
        self._root = _Block((), np.empty(0, np.int64))
        self._is_free = np.zeros(1, bool)
        # Least recently used first. A block comes after its children, so the first is a leaf.
        self._blocks: OrderedDict[_Block, None] = OrderedDict()
        self._pinned: set[_Block] = set()

    def find(self, labels: Labels) -> np.ndarray:
        """The slots of as many of these tokens as are held. They are pinned until `unpin`."""
        return np.concatenate([block.slots for block in self._use(labels)])

    def unpin(self) -> None:
        self._pinned.clear()

    def spare(self, count: int) -> np.ndarray:
        """The lowest free slots. They stay free until `add`, so a failed pass loses nothing."""
        if (missing := self.used + count - len(self._is_free)) > 0:
            self._is_free = np.append(self._is_free, np.ones(missing, bool))
        return np.flatnonzero(self._is_free[: self.used + count])[:count]

    def add(self, labels: Labels, slots: np.ndarray) -> int:
        """Take the slots of those tokens that are not held yet. Returns the last token's slot."""
        path = self._use(labels)
        last, held = path[-1], sum(len(block.labels) for block in path)
        if held == len(labels):
            return int(last.slots[-1])
        self._is_free[slots[held:]] = False
        self.used += len(labels) - held
        if last.children or last is self._root:
            last.children[labels[held]] = _Block(labels[held:], slots[held:].copy(), last)
            self._use(labels)
        else:
            last.labels += labels[held:]
            last.slots = np.concatenate([last.slots, slots[held:]])
        return int(slots[-1])

    def evict(self, max_used: int) -> list[int]:
        """Free slots, from the ends of the texts that were used longest ago, and return them."""
        freed: list[int] = []
        while self.used > max_used and self._blocks:
            leaf = next(iter(self._blocks))
            if leaf in self._pinned:
                break
            stay = max(len(leaf.labels) - (self.used - max_used), 0)
            if not stay:
                assert leaf.parent
                del self._blocks[leaf], leaf.parent.children[leaf.labels[0]]
            freed += leaf.slots[stay:].tolist()
            self.used -= len(leaf.labels) - stay
            leaf.labels, leaf.slots = leaf.labels[:stay], leaf.slots[:stay]
        self._is_free[freed] = True
        return freed

    def _use(self, labels: Labels) -> list[_Block]:
        """The root, and the blocks that these labels start with, which become the newest."""
        path, at = [self._root], 0
        while at < len(labels) and (block := path[-1].children.get(labels[at])):
            wanted = labels[at : at + len(block.labels)]
            if wanted != block.labels:
                block = _split(block, sum(takewhile(bool, map(eq, wanted, block.labels))))
            path.append(block)
            at += len(block.labels)
        for block in path[:0:-1]:
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        self._pinned.update(path)
        return path


def _split(block: _Block, count: int) -> _Block:
    """A new parent takes the block's first tokens."""
    assert block.parent
    head = _Block(block.labels[:count], block.slots[:count].copy(), block.parent)
    block.parent.children[head.labels[0]] = head
    block.labels, block.slots, block.parent = block.labels[count:], block.slots[count:], head
    head.children[block.labels[0]] = block
    return head
