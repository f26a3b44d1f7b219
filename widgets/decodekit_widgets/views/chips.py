"""A sequence as chips: one per token, with the bytes of a split character grouped."""

import math
from codecs import getincrementaldecoder
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from decodekit.results.step import TokenSummary
from decodekit.tokens.vocabulary import Vocabulary, visible

_AS_WRITTEN = " \n\t\u200c\u200d"  # the last two shape Persian words and emoji
PIVOT = "pivot"  # a shade that only a scene with pivots has
BY_PART = {"by_message": "message", "by_sentence": "sentence"}  # shades that need an explorer
SHADES = {  # name -> its label in the menu, and what more orange means
    "raw_prob": ("raw probability", "less likely under the model alone"),
    "prob": ("final probability", "less likely after your settings"),
    "entropy": ("entropy", "the model was less sure"),
    "rank": ("rank", "further down the model's list"),
    PIVOT: ("effect on the outcome", "changed the outcome more"),
    "by_message": ("prompt's messages", "rests more on one message of the prompt"),
    "by_sentence": ("prompt's sentences", "rests more on one sentence of the prompt"),
}


@dataclass(frozen=True)
class Chip:
    text: str
    key: str = ""  # empty if it cannot be selected
    heat: float = 0.0  # 0 to 1, or NaN if unknown
    title: str = ""
    marks: str = ""  # CSS classes
    part: bool = False  # the character goes on in the next chip


def marked(text: str) -> str:
    """With a mark for each space and line break."""
    return visible(text.encode())


def readable(text: str) -> str:
    """As it would be printed, but for characters that would not be seen."""
    return "".join(c if c in _AS_WRITTEN or c.isprintable() else marked(c) for c in text)


def one_line(text: str) -> str:
    return readable(text).replace("\n", "↵")


def spell(
    vocabulary: Vocabulary, ids: Sequence[int], write: Callable[[str], str] = marked
) -> list[tuple[str, bool]]:
    """Each token's text, and whether it leaves a character unfinished."""
    decoder, spelled = getincrementaldecoder("utf-8")("backslashreplace"), []
    for place, token_id in enumerate(ids):
        text = decoder.decode(vocabulary.piece(token_id), final=place == len(ids) - 1)
        part = bool(decoder.getstate()[0])
        spelled.append((write(text) or ("" if part else f"<{token_id}>"), part))
    return spelled


def surprise(prob: float) -> float:
    """0 for a certain token, 1 for one in a thousand."""
    return min(-math.log10(prob) / 3, 1.0) if prob != 0 else 1.0


def effect_heat(nats: float) -> float:
    """1 where a token would be a thousand times less likely."""
    return surprise(math.exp(-max(nats, 0.0)))


def heat(summary: TokenSummary, shade: str) -> float:
    if shade == "entropy":
        return min(summary.entropy / 8, 1.0)
    if shade == "rank":
        return min(math.log10(summary.rank or math.nan) / 2, 1.0)
    return surprise(getattr(summary, shade))
