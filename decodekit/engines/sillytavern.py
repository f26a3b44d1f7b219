"""SillyTavern: a text completion preset. It means what the back end makes of it."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from decodekit.checks.values import expect, strings
from decodekit.engines.base import (
    NEEDS_IDS,
    Engine,
    EngineKey,
    Unmodelled,
    names,
    off_when_empty,
    read_length,
    read_only_ids,
)
from decodekit.engines.llama_cpp import LLAMA_CPP, SAMPLERS
from decodekit.engines.webui import WEBUI, read_range


def _ids(text: str) -> list[int] | None:
    """SillyTavern writes token ids as a list in square brackets. Anything else is text."""
    return json.loads(text) if re.fullmatch(r"\s*\[\s*\d+(\s*,\s*\d+)*\s*\]\s*", text) else None


def _banned(text: Any) -> list[int]:
    expect(text, str, "a line for each ban")
    lines = [_ids(line) for line in text.splitlines() if line.strip()]
    ids = [i for line in lines for i in line or ()]
    if None in lines:
        raise Unmodelled(f"some entries are text. {NEEDS_IDS} bad_words_ids", ids)
    return ids


def _biases(entries: Any) -> dict[Any, Any]:
    if not (isinstance(entries, list) and all(isinstance(entry, Mapping) for entry in entries)):
        raise ValueError('Expected a list of entries with a "text" and a "value".')
    pairs: list[tuple[Any, Any]] = []
    for entry in entries:
        if text := str(entry.get("text", "")):
            tokens: Any = _ids(text) or [repr(text)]  # quoted, so that the text 42 is no id
            pairs += [(token, entry.get("value")) for token in tokens]
    return read_only_ids(pairs)


def _samplers(listed: Any) -> list[str]:
    """Its list also has names from other versions of llama.cpp, which the server skips."""
    return LLAMA_CPP.keys["samplers"].read([s for s in strings("it", listed) if s in SAMPLERS])


def _flatten(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """An export of all settings has the preset beside the prompt's templates."""
    return data["preset"] if isinstance(data.get("preset"), Mapping) else data


_KEYS = {
    "temp": EngineKey("temperature"),
    "rep_pen": EngineKey("repetition_penalty"),
    "rep_pen_range": EngineKey("repeat_last_n", read_range),
    "freq_pen": EngineKey("frequency_penalty"),
    "presence_pen": EngineKey("presence_penalty"),
    "nsigma": EngineKey("top_n_sigma"),
    "typical": EngineKey("typical_p"),
    "dry_penalty_last_n": EngineKey("dry_penalty_last_n", read_range),
    "genamt": EngineKey("max_new_tokens", read_length),
    "banned_tokens": EngineKey("suppress_tokens", _banned),
    "logit_bias": EngineKey("logit_bias", _biases),
}
_OWN_NAMES = {key.setting for key in _KEYS.values()} - {"typical_p"}
_KEYS |= {name: key for name, key in WEBUI.keys.items() if key.setting not in _OWN_NAMES}

SILLYTAVERN = Engine(
    "sillytavern",
    None,
    _KEYS,
    unmodelled={**WEBUI.unmodelled, "encoder_rep_pen": (1,), "rep_pen_slope": (0, 1)}
    | dict.fromkeys(names("rep_pen_decay skew"), (0,))
    | off_when_empty("dynatemp json_schema grammar ignore_eos_token global_banned_tokens"),
    ignored=(
        *WEBUI.ignored,
        *names(
            "name max_length truncation_length min_temp max_temp rep_pen_size min_keep samplers "
            "sampler_order samplers_priorities skip_special_tokens spaces_between_special_tokens "
            "speculative_ngram json_schema_allow_empty send_banned_tokens include_reasoning "
            "streaming max_tokens_second extensions n"
        ),
    ),
    borrowed=(
        *WEBUI.keys,
        *WEBUI.unmodelled,
        *WEBUI.ignored,
        *LLAMA_CPP.keys,
        *names("max_length json_schema grammar skip_special_tokens"),
    ),
    defaults={**WEBUI.defaults, "repeat_last_n": -1},
    flatten=_flatten,
    finish=WEBUI.finish,
)

_NOT_SENT_TO_LLAMA = names(
    "do_sample sampler_priority epsilon_cutoff eta_cutoff no_repeat_ngram_size num_beams "
    "length_penalty early_stopping min_length"
)
# Back end -> how the same preset is read for it.
BACK_ENDS = {
    WEBUI.name: SILLYTAVERN,
    LLAMA_CPP.name: replace(
        SILLYTAVERN,
        preset=LLAMA_CPP.preset,
        keys={name: key for name, key in _KEYS.items() if name not in _NOT_SENT_TO_LLAMA}
        | {"samplers": EngineKey("order", _samplers), "min_keep": EngineKey("min_keep")}
        # A range of 0 is passed on as it is, and llama-server takes that for off.
        | {"rep_pen_range": EngineKey("repeat_last_n")}
        | {"dry_penalty_last_n": EngineKey("dry_penalty_last_n")},
        ignored=(*SILLYTAVERN.ignored, *_NOT_SENT_TO_LLAMA),
        defaults={"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repeat_last_n": -1},
        finish=LLAMA_CPP.finish,
    ),
}
