"""Checks that turn what a user passed into a plain, frozen value."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from decodekit.checks import limits


def plain(value: Any) -> Any:
    """Tensors, arrays and their scalars as Python values."""
    return value.tolist() if hasattr(value, "tolist") else value


def unknown(kind: str, name: object, known: Iterable[str]) -> ValueError:
    names = sorted(known)
    close = get_close_matches(str(name), names, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."
    return ValueError(f"Unknown {kind} {name!r}. {hint}")


def expect(value: Any, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"Expected {wanted}, not {type(value).__name__}.")


def _refuse(name: str, wanted: str, value: Any) -> ValueError:
    return ValueError(f"{name} must be {wanted}, not {value!r:.80}.")


@dataclass(frozen=True)
class Number:
    low: float = -math.inf
    high: float = math.inf
    whole: bool = False
    above: bool = False  # `low` itself is out of range

    def __call__(self, name: str, value: Any) -> Any:
        value = plain(value)
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not abs(value) < 2**64  # also false for NaN
            or not self.low <= value <= self.high
            or (self.above and value == self.low)
            or (self.whole and value != int(value))
        ):
            raise _refuse(name, str(self), value)
        return int(value) if self.whole else float(value)

    def __str__(self) -> str:
        bounds = []
        if self.low > -math.inf:
            bounds.append(f"{'above' if self.above else 'at least'} {self.low:,}")
        if self.high < math.inf:
            bounds.append(f"at most {self.high:,}")
        kind = "a whole number" if self.whole else "a number"
        return f"{kind}, {' and '.join(bounds)}" if bounds else kind


COUNT = Number(0, whole=True)
FRACTION = Number(0, 1)
SEED = Number(0, 2**64 - 1, whole=True)


def flag(name: str, value: Any) -> bool:
    if not isinstance(plain(value), bool):
        raise _refuse(name, "True or False", value)
    return bool(value)


def one_of(*choices: Any) -> Any:
    def check(name: str, value: Any) -> Any:
        if not isinstance(plain(value), int | float | str) or plain(value) not in choices:
            raise _refuse(name, " or ".join(map(repr, choices)), value)
        return choices[choices.index(plain(value))]

    return check


def several(name: str, value: Any) -> tuple[Any, ...]:
    """One item or any collection of them, even an endless one, which is refused."""
    value = plain(value)
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return (value,)
    items = tuple(islice(value, limits.LIST_ITEMS + 1))
    if len(items) > limits.LIST_ITEMS:
        raise ValueError(f"{name} has too many entries; the limit is {limits.LIST_ITEMS:,}.")
    return items


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(COUNT(f"A token id in {name}", item) for item in several(name, value))


def token_sequences(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    sequences = tuple(token_ids(name, item) for item in several(name, value))
    if not all(sequences):
        raise _refuse(name, "lists of at least one token id", value)
    return sequences


def strings(name: str, value: Any) -> tuple[str, ...]:
    items = several(name, value)
    if not all(isinstance(item, str) and item for item in items):
        raise _refuse(name, "non-empty strings", value)
    return tuple(text(name, item) for item in items)


def listed(name: str, value: Any) -> Any:
    """Presets keep a list of strings inside one string, as JSON with or without its brackets."""
    if not (isinstance(value, str) and re.fullmatch(r'(?s)\s*(\[\s*["\'\]].*|".+")\s*', value)):
        return value
    try:
        return json.loads(value if value.lstrip()[0] == "[" else f"[{value}]", strict=False)
    except (ValueError, RecursionError):
        raise _refuse(name, "a list of strings, or such a list as JSON", value) from None


def text(name: str, value: Any) -> str:
    expect(value, str, f"text as {name}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        bad = ascii(value[error.start])
        raise ValueError(f"{name} holds the lone surrogate {bad}, which is not text.") from None
    return str(value)


def bounded(name: str, value: Any) -> Any:
    """Refuse a huge range before it is turned into numbers."""
    if isinstance(value, range):
        limits.check(f"The length of {name}", len(value[: 2**62]), limits.STEP_LOGITS)
    return value


def schema(name: str, value: Any) -> str:
    """A JSON schema as text, from that, a mapping or a pydantic model."""
    value = value.model_json_schema() if hasattr(value, "model_json_schema") else value
    try:
        source = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        parsed = json.loads(source) if len(source) <= limits.GRAMMAR_CHARACTERS else {}
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}.") from None
    limits.check(f"The length of {name}", len(source), limits.GRAMMAR_CHARACTERS)
    if not isinstance(parsed, dict):
        raise _refuse(name, "a JSON object", value)
    # OpenAI's response_format wraps the schema in keys that, as a schema, would allow anything.
    for wrapper in ("response_format", "json_schema", "schema"):
        if isinstance(parsed.get(wrapper), dict) and "properties" not in parsed:
            parsed = parsed[wrapper]
    return text(name, json.dumps(parsed, ensure_ascii=False))


def pattern(name: str, value: Any) -> str:
    if isinstance(value, re.Pattern) and value.flags != re.UNICODE:
        raise ValueError(
            f"The flags of {name} would be lost. Write them in the pattern, as in (?i)."
        )
    source = text(name, getattr(value, "pattern", value))
    limits.check(f"The length of {name}", len(source), limits.GRAMMAR_CHARACTERS)
    if not source:
        raise _refuse(name, "a pattern that is not empty", value)
    return source


def biases(name: str, value: Any) -> tuple[tuple[int, float], ...]:
    entries = value if hasattr(value, "keys") or isinstance(value, bytes) else several(name, value)
    try:
        pairs = dict(entries).items()
    except (TypeError, ValueError):
        raise _refuse(name, "a mapping from token id to bias", value) from None
    result = {}
    for key, bias in pairs:
        # JSON request bodies spell the ids as strings.
        token_id = int(key) if isinstance(key, str) and key.isdecimal() else key
        bans = isinstance(plain(bias), float) and plain(bias) == -math.inf
        amount = -math.inf if bans else Number()(f"A bias in {name}", bias)
        result[COUNT(f"A token id in {name}", token_id)] = amount
    return tuple(sorted(result.items()))


def callables(name: str, value: Any) -> tuple[Any, ...]:
    items = () if value is None else several(name, value)
    if not all(map(callable, items)):
        raise _refuse(name, "a list of callables", value)
    return items


def logit_row(name: str, value: Any) -> Tensor:
    """A float32 copy of a tensor, an array, a Series or a list."""
    if isinstance(value, Tensor):
        return value.detach().to(torch.float32, copy=True)
    bounded(name, value)
    try:
        return torch.tensor(plain(value), dtype=torch.float32)
    except (TypeError, ValueError):
        raise _refuse(name, "a row of numbers", value) from None


def check_ids(name: str, ids: Iterable[int], vocab_size: int) -> None:
    for token_id in ids:
        if not 0 <= token_id < vocab_size:
            raise ValueError(
                f"Token id {token_id} in {name} is outside the vocabulary (0 to {vocab_size - 1})."
            )
