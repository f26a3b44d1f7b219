"""Whether two sides mean the same by their token ids.

A model's output layer is often padded past its last real token, and a conversion can change that
padding. Two vocabularies that differ only there can be compared.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch

from decodekit.results.partial_row import PartialRow
from decodekit.results.row import Row, WholeRow
from decodekit.stages.base import REMOVED
from decodekit.tokens.vocabulary import Vocabulary

_SAMPLED_TOKENS = 256


def vocabulary_difference(own: Vocabulary, other: Vocabulary, ids: Iterable[int]) -> str | None:
    """A phrase for how they differ: in their number of real tokens, or at one of these ids."""
    small, large = sorted((own, other), key=lambda vocabulary: vocabulary.size)
    if any(map(large.piece, range(small.size, large.size))):
        return size_difference(own, other)
    unnamed = Vocabulary(small.size)
    for i in ids:
        if i >= small.size:
            return f"only one of them has the id {i}"
        is_special = i in own.special_ids and i in other.special_ids  # engines name these freely
        if not is_special and len({own.piece(i), other.piece(i)} - {unnamed.piece(i), b""}) > 1:
            return f"id {i} is “{own.label(i)}” against “{other.label(i)}”"
    return None


def size_difference(own: Vocabulary, other: Vocabulary) -> str | None:
    return None if own.size == other.size else f"{own.size:,} tokens against {other.size:,}"


def check_tokenizers(
    reference: Vocabulary, candidate: Vocabulary, ids: Iterable[int] | None = None
) -> None:
    """Refuse vocabularies that differ at these ids, or by default at an even sample of all ids."""
    if ids is None:
        size = min(reference.size, candidate.size)
        ids = range(0, size, size // _SAMPLED_TOKENS + 1)
    if difference := vocabulary_difference(reference, candidate, ids):
        raise ValueError(
            f"The candidate has another tokenizer than the reference: {difference}. Their "
            "vocabularies differ, so their probabilities cannot be compared."
        )


def resized(row: Row, size: int) -> Row:
    """The row without its padding, or with padding that is never picked."""
    if row.size == size:
        return row
    if isinstance(row, PartialRow):
        real = row.ids < size
        facts = row.tail, row.ceiling, row.alive
        listed = PartialRow.listing(size, row.ids[real], row.values[real], *facts)
        return replace(listed, is_logprobs=row.is_logprobs)
    return WholeRow(torch.nn.functional.pad(row.scores(), (0, size - row.size), value=REMOVED))
