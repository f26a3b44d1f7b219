"""A KV cache that texts share. It feeds the model only uncached tokens, within a byte budget."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodekit.backends.kv.checkpoints import Checkpoints, Saved
from decodekit.backends.kv.pool import Columns, Pool
from decodekit.backends.kv.texts import Text
from decodekit.backends.kv.tree import PADDING, SlotTree

CHUNK = 256  # the most tokens of a row in one pass, which keeps the attention mask small
_MAX_REFED = 64  # tokens that a batch may feed again, rather than run a pass for each row
_SLOT_OVERHEAD = 64  # bytes for a token in the tree


@dataclass
class Feed:
    """The inputs of one forward pass."""

    texts: Sequence[Text]
    past: int  # columns that are already cached. Rows are padded on the left.
    keep: int  # how many of the last positions need logits
    columns: Any = None  # `Columns`, where the KV state is the store's
    # Checkpoints, one for each row. The pass starts from `resumed`, and fills `saved`.
    resumed: list[Any] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)

    @property
    def is_later_chunk(self) -> bool:
        """Whether it continues a chunked prefill. Background work yields the lock before each."""
        return bool(self.past and self.columns.width - self.past == CHUNK)

    @property
    def positions(self) -> np.ndarray:
        """[rows, width]: each column's position in its row. Padding is negative."""
        lengths = np.array([[len(text.ids)] for text in self.texts])
        return np.arange(-lengths.max(), 0) + lengths

    @property
    def ids(self) -> list[tuple[int, ...]]:
        """[rows, new]"""
        new = max(len(text.ids) for text in self.texts) - self.past
        return [((0,) * new + text.ids[-new:])[-new:] for text in self.texts]


Pass = Callable[[Feed], Tensor]


class KvStore:
    """The texts of the latest call are held even if they alone are over the budget."""

    def __init__(self, is_recurrent: bool = False, has_encoder: bool = False) -> None:
        self._is_recurrent, self._has_encoder = is_recurrent, has_encoder
        self._column_bytes = 0  # the part of the budget that is not for checkpoints
        self._clear()

    @property
    def nbytes(self) -> int:
        return self._pool.capacity * self._slot_bytes + self._prompts.nbytes + self._steps.nbytes

    def lacks_past(self, text: Text) -> bool:
        """Whether more than the last token would have to be fed."""
        self._begin()
        lacks = self._uncached(text, 1) > 1
        self._is_changing = False
        return lacks

    @torch.inference_mode()
    def read(
        self,
        texts: Sequence[Text],
        keep: int,
        run: Pass,
        max_bytes: int,
        can_chunk: Callable[[], bool],
    ) -> Tensor:
        """Logits [rows, keep, vocabulary].

        `can_chunk` says whether the model may be fed several tokens after cached ones. If not,
        it is fed either the last token or the whole text.
        """
        self._begin()
        has_checkpoints = self._is_recurrent or self._has_encoder
        self._column_bytes = max_bytes // 2 if has_checkpoints else max_bytes
        needs, width = (
            [self._uncached(text, keep) for text in texts],
            max(len(t.ids) for t in texts),
        )
        if max(needs) > 1 and self._pool.capacity > self._max_slots > len(texts) * width:
            self._clear()  # an earlier text was over the budget, and the pool cannot shrink
            self._is_changing, needs = True, [len(text.ids) for text in texts]
        is_short = len(texts) == 1 and needs[0] == width <= CHUNK
        if max(needs) == 1 or is_short:
            logits = self._pass(run, texts, needs[0], keep)
        elif not can_chunk():
            logits = self._pass(run, texts, width, keep)
        else:
            logits = self._batched(run, texts, needs, keep)
        for checkpoints in (self._prompts, self._steps):
            checkpoints.trim(max_bytes // 4, len(texts))
        self._is_changing = False
        return logits

    def _clear(self) -> None:
        self._tree, self._pool = SlotTree(), Pool()
        # Separate, so that a long reply's checkpoints do not push out those of other prompts.
        self._prompts, self._steps = Checkpoints(), Checkpoints()
        self._is_changing = False

    def _begin(self) -> None:
        if self._is_changing:  # an interrupt may have left the tree half updated
            self._clear()
        self._is_changing = True
        self._tree.unpin()

    @property
    def _slot_bytes(self) -> int:
        return self._pool.slot_bytes + _SLOT_OVERHEAD

    @property
    def _max_slots(self) -> int:
        return self._column_bytes // self._slot_bytes

    def _uncached(self, text: Text, keep: int) -> int:
        """How many of its last tokens have to be fed."""
        slots = self._tree.find(text.labels)
        held = min(len(slots), len(text.ids) - keep)
        if self._has_encoder and text.prefix.prompt.source not in self._prompts:
            held = 0
        while self._is_recurrent and held and not self._checkpoints_with(int(slots[held - 1])):
            held -= 1
        return len(text.ids) - (held if held >= text.prefill else 0)

    def _checkpoints_with(self, key: Hashable) -> Checkpoints | None:
        return next((held for held in (self._prompts, self._steps) if key in held), None)

    def _batched(self, run: Pass, texts: Sequence[Text], needs: list[int], keep: int) -> Tensor:
        """Rows with many uncached tokens are prefilled one by one, which needs no padding."""
        # A recurrent row can resume only at a checkpoint, so it is never fed a token again.
        slack = 0 if self._is_recurrent else _MAX_REFED
        count = max(needs)
        if texts[1:] and max(count - keep, len(texts) * count - sum(needs)) > slack:
            for text in texts:
                if (behind := self._uncached(text, keep) - keep) > 0:
                    self._in_chunks(run, [text.up_to(-keep)], behind, 1)
            count = keep
        return self._in_chunks(run, texts, count, keep)

    def _in_chunks(self, run: Pass, texts: Sequence[Text], count: int, keep: int) -> Tensor:
        parts, width = [], max(len(text.ids) for text in texts)
        while count:
            new = min(count, CHUNK + (texts[0].prefill if count == width else 0))
            count -= new
            so_far = [text.up_to(len(text.ids) - count) for text in texts]
            logits = self._pass(run, so_far, new, max(min(keep - count, new), 1))
            if count < keep:
                parts.append(logits)
        return torch.cat(parts, 1) if parts[1:] else parts[0]

    def _pass(self, run: Pass, texts: Sequence[Text], new: int, keep: int) -> Tensor:
        past = max(len(text.ids) for text in texts) - new
        slots = np.full((len(texts), past + new), PADDING)
        for row, text in zip(slots, texts, strict=True):
            if (held := len(text.ids) - new) > 0:
                row[past - held : past] = self._tree.find(text.labels)[:held]
        slots[:, past:] = self._spare(len(texts) * new).reshape(-1, new)
        feed = Feed(texts, past, keep, Columns(self._pool, slots, past))
        sources = [text.prefix.prompt.source for text in texts]
        last_cached = slots[:, past - 1].tolist() if past else []
        for key in sources if self._has_encoder else last_cached:
            if holder := self._checkpoints_with(key):
                feed.resumed.append(holder.use(key))
        self._is_changing = False  # the pass writes only to slots that are still free
        logits = run(feed)
        self._is_changing = True
        rows = zip(texts, slots, strict=True)
        ends = [self._tree.add(text.labels, row[-len(text.ids) :]) for text, row in rows]
        keys: Sequence[Hashable] = sources if self._has_encoder else ends
        for text, key, saved in zip(texts, keys, feed.saved, strict=False):
            is_prompt = self._has_encoder or len(text.ids) == len(text.prefix.prompt.ids)
            (self._prompts if is_prompt else self._steps).put(key, saved)
        return logits

    def _spare(self, count: int) -> np.ndarray:
        """Free slots for a pass. Old texts are evicted, and the pool grows, as needed."""
        most, pool = self._max_slots, self._pool
        freed = self._tree.evict(most - count)
        self._prompts.drop(freed)
        self._steps.drop(freed)
        if (wanted := self._tree.used + count) > pool.capacity:
            roomy = min(2 * wanted, most) if wanted <= most else wanted + wanted // 8
            pool.capacity = roomy if pool.capacity else wanted  # a slot's size is not known yet
        return self._tree.spare(count)
