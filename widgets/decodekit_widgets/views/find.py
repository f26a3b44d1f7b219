"""The tokens that a query under "find" stands for."""

from contextlib import suppress
from typing import NamedTuple

from decodekit.models.prompts import encode_continuation
from decodekit.tokens.prefix import Prompt
from decodekit.tokens.vocabulary import Vocabulary

_FOUND = 8
_LONGEST = 32  # characters in a token


class Matches(NamedTuple):
    ids: list[int]
    remarks: list[str]  # wherever the tokens are not simply what was typed


def matching_tokens(vocabulary: Vocabulary, query: str) -> Matches:
    """For each comma-separated item, the tokens that spell it, or else those that start it."""
    found, remarks = [], []
    for item in filter(None, (part.strip() for part in query.split(","))) if query != "," else ",":
        text = item.replace("\\n", "\n").replace("↵", "\n").replace("·", " ")
        if text.startswith("#") and text[1:].isdecimal() and len(text) < 12:
            ids, remark = [i for i in [int(text[1:])] if i < vocabulary.size], ""
        elif hasattr(vocabulary, "tokenizer"):
            ids, remark = _tokenized(vocabulary, text)
        else:
            ids, remark = _longest(vocabulary, text)
        found += ids
        remarks.append(remark if ids else f"No token matches “{item}”.")
    found = list(dict.fromkeys(found))
    remarks.append(f"Only the first {_FOUND} are listed." if found[_FOUND:] else "")
    return Matches(found[:_FOUND], list(filter(None, remarks)))


def _tokenized(vocabulary: Vocabulary, text: str) -> tuple[list[int], str]:
    spellings = []
    for variant in [text] if text[0].isspace() else [f" {text}", text]:
        with suppress(ValueError):  # the tokenizer makes nothing of it
            spellings.append(encode_continuation(vocabulary, Prompt(()), variant))
    if whole := [ids[0] for ids in spellings if not ids[1:]]:
        return whole, ""
    split = dict.fromkeys("|".join(map(vocabulary.label, ids)) for ids in spellings if ids[1:])
    remark = f"“{text}” is spelled {' or '.join(split)}; the first token is listed."
    return [ids[0] for ids in spellings], remark if split else ""


def _longest(vocabulary: Vocabulary, text: str) -> tuple[list[int], str]:
    if ids := vocabulary.find(text):
        return ids, ""
    heads = (vocabulary.find(text[:end]) for end in range(min(len(text), _LONGEST), 0, -1))
    remark = f"No tokenizer is at hand, so the longest token that starts “{text}” is listed."
    return next(filter(None, heads), []), remark
