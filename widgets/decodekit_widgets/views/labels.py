"""What the controls are called, so that a finding can name them in place of Python's keywords."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from decodekit.checks.wording import listing, plural, shortened
from decodekit.config.options import OPTIONS, Slider
from decodekit.tokens.vocabulary import Vocabulary, visible

Menu = tuple[str, dict[str, dict[str, Any]]]  # a label, and the settings behind each choice

_MENUS: dict[str, Menu] = {
    "early_stopping": (
        "stop early",
        {
            "when unlikely": {"early_stopping": False},
            "at once": {"early_stopping": True},
            "never": {"early_stopping": "never"},
        },
    ),
    "stochastic_beams": (
        "search",
        {
            "best first": {"do_sample": False, "stochastic_beams": False},
            "beam sampling": {"do_sample": True, "stochastic_beams": False},
            "stochastic": {"do_sample": True, "stochastic_beams": True},
        },
    ),
    "do_sample": ("search", {"sample": {"do_sample": True}, "greedy": {"do_sample": False}}),
    "penalize_prompt": (
        "penalise",
        {
            "each stage's way": {"penalize_prompt": None},
            "prompt and output": {"penalize_prompt": True},
            "output only": {"penalize_prompt": False},
        },
    ),
    "mirostat": ("Mirostat", {"off": {"mirostat": 0}, "v2": {"mirostat": 2}}),
}
CONTROLS = {n: spec for n, option in OPTIONS.items() if (spec := option.slider or _MENUS.get(n))}

_TOKEN_LISTS = {
    "eos_token_id": "end tokens",
    "suppress_tokens": "banned tokens",
    "begin_suppress_tokens": "banned first tokens",
    "allowed_token_ids": "allowed tokens",
    "bad_words_ids": "banned words",
    "logit_bias": "a bias on",
}
_LABELS = {"json_schema": "the JSON schema"} | {
    name: spec.label if isinstance(spec, Slider) else spec[0] for name, spec in CONTROLS.items()
}
# A quotation is the model's text, and is matched only so that it is left alone.
_KEYWORD = re.compile(rf"“.*?”|\b({'|'.join(_LABELS)})\b(?:=(-?\w+(?:\.\d+)?(?:e-?\d+)?))?")
_LITERALS = {"True": True, "False": False, "None": None}
_LISTED = 4  # tokens


def in_words(message: str) -> str:
    """A message, with "no-repeat n-gram 2" for "no_repeat_ngram_size=2"."""

    def worded(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name is None:
            return match[0]
        return _LABELS[name] if value is None else _setting(name, _LITERALS.get(value, value))

    return _KEYWORD.sub(worded, message)


def changes_in_words(changes: Mapping[str, Any], vocabulary: Vocabulary) -> str:
    """What a suggestion would do, to follow the word "Try"."""
    return listing([_change(name, value, vocabulary) for name, value in changes.items()])


def _change(name: str, value: Any, vocabulary: Vocabulary) -> str:
    if name == "prompt" and value and isinstance(value[0], Mapping):
        return f"the prompt as a chat of {plural(len(value), 'turn')}"
    if name == "prompt":
        text = value if isinstance(value, str) else vocabulary.spell(value).decode(errors="replace")
        tail = visible(text[-32:].encode(errors="replace")).replace("·", " ")
        return f"the prompt “{'…' * (len(text) > 32)}{tail}”"
    if name == "forced_token_ids":
        if not value:
            return "the text with no fork"
        return f"a fork on “{vocabulary.label(value[-1])}” at step {len(value) - 1}"
    if name in _TOKEN_LISTS and value:
        words = list(_quoted(value, vocabulary))
        more = [f"{len(words) - _LISTED} more"] * (len(words) > _LISTED)
        return f"{_TOKEN_LISTS[name]} {listing(words[:_LISTED] + more)}"
    if name == "stop_strings" and value:
        return f"stopping at {' or '.join(f'“{visible(stop.encode())}”' for stop in value)}"
    return _setting(name, value)


def _quoted(tokens: Any, vocabulary: Vocabulary) -> Iterator[str]:
    """Each item is an id, a word's ids, or a pair of an id and its bias."""
    for item in [tokens] if isinstance(tokens, int) else tokens:
        ids = [i for i in ([item] if isinstance(item, int) else item) if isinstance(i, int)]
        yield f"“{''.join(map(vocabulary.label, ids))}”"


def _setting(name: str, value: Any) -> str:
    label, spec = _LABELS.get(name, name.replace("_", " ")), CONTROLS.get(name)
    if spec and not isinstance(spec, Slider):
        fits = (choice for choice, sets in spec[1].items() if str(sets[name]) == str(value))
        return f"{label}: {next(fits, value)}"
    if value is None or value is False or (isinstance(value, list | tuple | dict) and not value):
        return f"{label} off"
    return f"{label} {'on' if value is True else shortened(str(value), 40)}"
