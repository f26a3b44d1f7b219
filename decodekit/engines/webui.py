"""text-generation-webui: a preset, with the meaning that its transformers loader gives it."""

import re
from typing import Any

from decodekit.checks.values import strings
from decodekit.config.presets import ENDLESS
from decodekit.engines.base import (
    Engine,
    EngineKey,
    SettingsDraft,
    is_number,
    names,
    off_when_empty,
    read_length,
    read_mirostat,
    read_seed,
    read_switch,
    same,
)
from decodekit.engines.transformers import TRANSFORMERS

_PRIORITY = names(
    "repetition_penalty presence_penalty frequency_penalty dry_multiplier temperature top_n_sigma "
    "top_k top_p typical_p epsilon_cutoff eta_cutoff min_p mirostat xtc_probability "
    "no_repeat_ngram_size"
)
_STAGES = {
    "dry": "dry_multiplier",
    "xtc": "xtc_probability",
    "no_repeat_ngram": "no_repeat_ngram_size",
}


def read_range(size: Any) -> Any:
    """A range of 0 is the whole text."""
    return -1 if size == 0 else size


def _ten_thousandths(value: Any) -> Any:
    return value / 10_000 if is_number(value) and abs(value) < 2**64 else value


def _priority(value: Any) -> list[str]:
    listed = re.findall(r"[^,\s]+", value) if isinstance(value, str) else value
    stages = dict.fromkeys(_STAGES.get(name, name) for name in strings("it", listed))
    # It runs a stage that is not listed before those that are.
    return [name for name in _PRIORITY if name not in stages] + [
        name for name in stages if name in _PRIORITY
    ]


def _finish(draft: SettingsDraft) -> None:
    draft.implied["dry_penalty_last_n"] = draft.get("repeat_last_n")
    if read_switch("temperature_last", draft.data.get("temperature_last")):
        draft.taken["temperature_last"] = "order"
        draft.values["order"] = sorted(draft.get("order"), key="temperature".__eq__)


WEBUI = Engine(
    "text-generation-webui",
    None,
    same(
        "do_sample temperature top_p min_p typical_p top_n_sigma xtc_probability "
        "xtc_threshold mirostat_tau mirostat_eta repetition_penalty frequency_penalty "
        "presence_penalty dry_multiplier dry_base dry_allowed_length "
        "no_repeat_ngram_size num_beams length_penalty early_stopping"
    )
    | {
        "top_k": EngineKey("top_k", lambda k: 0 if k == -1 else k),
        "dry_sequence_breakers": EngineKey("dry_sequence_breakers", lambda listed: listed or []),
        "ban_eos_token": EngineKey(
            "min_length", lambda on: ENDLESS if read_switch("it", on) else None
        ),
        "min_length": EngineKey("min_length"),
        "max_new_tokens": EngineKey("max_new_tokens", read_length),
        "epsilon_cutoff": EngineKey("epsilon_cutoff", _ten_thousandths),
        "eta_cutoff": EngineKey("eta_cutoff", _ten_thousandths),
        "repetition_penalty_range": EngineKey("repeat_last_n", read_range),
        "mirostat_mode": EngineKey("mirostat", read_mirostat),
        "sampler_priority": EngineKey("order", _priority),
        "seed": EngineKey("seed", read_seed),
    },
    unmodelled=dict.fromkeys(names("tfs encoder_repetition_penalty guidance_scale"), (1,))
    | dict.fromkeys(names("top_a smoothing_factor penalty_alpha"), (0,))
    | {"adaptive_target": (0, -0.01, -1)}
    | off_when_empty("dynamic_temperature grammar_string custom_token_bans"),
    # All but the first two are read only while a key above is on.
    ignored=names(
        "temperature_last add_bos_token dynatemp_low dynatemp_high dynatemp_exponent "
        "smoothing_curve adaptive_decay negative_prompt"
    ),
    borrowed=(
        *TRANSFORMERS.keys,
        *TRANSFORMERS.unmodelled,
        *names("seed frequency_penalty presence_penalty top_n_sigma xtc_probability xtc_threshold"),
    ),
    defaults={
        "do_sample": True,
        "repeat_last_n": 1024,
        "penalize_prompt": True,
        "order": _PRIORITY,
    },
    finish=_finish,
)
