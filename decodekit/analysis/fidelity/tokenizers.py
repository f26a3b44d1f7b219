"""Whether two sides mean the same by their ids. A table of logits may be padded past the tokens."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from decodekit.models.base import Model
from decodekit.results.partial_row import PartialRow
from decodekit.results.row import Row, WholeRow
from decodekit.stages.base import REMOVED
from decodekit.tokens.vocabulary import Vocabulary
from decodekit.trace import Trace

_SAMPLED_TOKENS = 256


def check_tokenizers(reference: Model | Trace, candidate: Model | Trace) -> None:
    small, large = sorted((reference.vocabulary, candidate.vocabulary), key=lambda v: v.size)
    if any(map(large.piece, range(small.size, large.size))):
        sizes = f"{reference.vocabulary.size:,} tokens against {candidate.vocabulary.size:,}"
        raise _other_tokenizer(sizes)
    check_tokens(reference, candidate, range(0, small.size, small.size // _SAMPLED_TOKENS + 1))


def check_tokens(reference: Model | Trace, candidate: Model | Trace, ids: Iterable[int]) -> None:
    own, other = reference.vocabulary, candidate.vocabulary
    unnamed = Vocabulary(size := min(own.size, other.size))
    for i in ids:
        if i >= size:
            raise _other_tokenizer(f"only one of them has the id {i}")
        is_special = i in own.special_ids and i in other.special_ids  # engines name these freely
        if not is_special and len({own.piece(i), other.piece(i)} - {unnamed.piece(i), b""}) > 1:
            raise _other_tokenizer(f"id {i} is “{own.label(i)}” against “{other.label(i)}”")


def _other_tokenizer(evidence: str) -> ValueError:
    return ValueError(
        f"The candidate has another tokenizer than the reference: {evidence}. Their vocabularies "
        "differ, so their probabilities cannot be compared."
    )


def resized(row: Row, size: int) -> Row:
    """Without its padding, or with padding that is never picked."""
    if row.size == size:
        return row
    if isinstance(row, PartialRow):
        real = row.ids < size
        facts = row.tail, row.ceiling, row.alive
        listed = PartialRow.listing(size, row.ids[real], row.values[real], *facts)
        return replace(listed, is_logprobs=row.is_logprobs)
    return WholeRow(torch.nn.functional.pad(row.scores(), (0, size - row.size), value=REMOVED))
