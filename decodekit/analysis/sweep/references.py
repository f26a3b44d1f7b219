"""Scores of each sample against its prompt's reference texts."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from decodekit.checks.values import several, text

COLUMNS = ("exact_match", "chrf", "bleu")


def read_references(references: Any, prompts: int) -> list[list[str]] | None:
    """For each prompt, in order, its one or more references."""
    if references is None:
        return None
    if isinstance(references, Mapping | pd.DataFrame) or not isinstance(references, Iterable):
        raise ValueError(f"references must be a list, not {type(references).__name__}.")
    items = several("references", references)
    if len(items) != prompts:
        raise ValueError(f"There are {len(items):,} references for {prompts:,} prompts.")
    read = [
        [text(f"reference {i}", one) for one in several("references", item)]
        for i, item in enumerate(items)
    ]
    if not all(read):
        raise ValueError(f"Reference {read.index([])} is an empty list.")
    return read


def against(texts: Iterable[str], references: Iterable[list[str]]) -> pd.DataFrame:
    from sacrebleu.metrics import BLEU, CHRF

    scorers = CHRF(), BLEU(effective_order=True)
    rows = [
        (
            own.strip() in map(str.strip, wanted),
            *(scorer.sentence_score(own.strip(), wanted).score for scorer in scorers),
        )
        for own, wanted in zip(texts, references, strict=True)
    ]
    return pd.DataFrame(rows, columns=list(COLUMNS))
