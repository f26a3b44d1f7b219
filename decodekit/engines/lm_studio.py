"""LM Studio: a preset in its older form or its newer one. It runs llama.cpp's samplers."""

from collections.abc import Mapping
from typing import Any

from decodekit.engines.base import (
    IN_THE_PROMPT,
    Engine,
    EngineKey,
    SettingsDraft,
    alias,
    names,
    read_length,
    read_stops,
)
from decodekit.engines.llama_cpp import LLAMA_CPP

_PREFIX = "llm.prediction."
_SHARED = names(
    "n_predict top_k top_p min_p typical_p repeat_penalty repeat_last_n frequency_penalty "
    "presence_penalty logit_bias mirostat mirostat_tau mirostat_eta seed"
)
# The newer form's name -> the setting, and its value while its box is not ticked.
_FIELDS: dict[str, tuple[str, Any]] = {
    "temperature": ("temperature", None),
    "topKSampling": ("top_k", 0),
    "topPSampling": ("top_p", 1),
    "minPSampling": ("min_p", 0),
    "repeatPenalty": ("repetition_penalty", 1),
    "llama.presencePenalty": ("presence_penalty", 0),
    "llama.frequencyPenalty": ("frequency_penalty", 0),
}
_PROMPT = names(
    "pre_prompt pre_prompt_prefix pre_prompt_suffix input_prefix input_suffix "
    f"{_PREFIX}systemPrompt {_PREFIX}promptTemplate"
)


def _flatten(data: Mapping[str, Any]) -> Mapping[str, Any]:
    older, newer = data.get("inference_params"), data.get("operation")
    if isinstance(older, Mapping):
        return {**older, "inference_params": None}
    fields = newer.get("fields") if isinstance(newer, Mapping) else None
    if not isinstance(fields, list):
        return data
    return {str(f.get("key")): f.get("value") for f in fields if isinstance(f, Mapping)}


def _ticked(value: Any, otherwise: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return value["value"] if value["checked"] else otherwise


def _field(setting: str, off: Any) -> EngineKey:
    return alias(setting, lambda value: _ticked(value, off))


def _finish(draft: SettingsDraft) -> None:
    for key in filter(draft.data.get, _PROMPT):
        draft.left_out[key] = IN_THE_PROMPT


LM_STUDIO = Engine(
    "lm-studio",
    "llama.cpp",
    {name: LLAMA_CPP.keys[name] for name in _SHARED}
    | {"temp": alias("temperature"), "antiprompt": alias("stop_strings", read_stops)}
    | {_PREFIX + name: _field(*meaning) for name, meaning in _FIELDS.items()}
    | {
        f"{_PREFIX}stopStrings": alias("stop_strings", read_stops),
        f"{_PREFIX}maxPredictedTokens": alias(
            "max_new_tokens", lambda count: read_length(_ticked(count, -1))
        ),
    },
    unmodelled={"tfs_z": (1,), "grammar": (), "lora_adapter": ()}
    | {f"{_PREFIX}structured": ({"type": "none"},)},
    ignored=(
        *_PROMPT,
        *names(
            "inference_params n_threads n_keep memory_f16 multiline_input penalize_nl lora_base "
            f"{_PREFIX}llama.cpuThreads {_PREFIX}contextOverflowPolicy"
        ),
    ),
    borrowed=(*_SHARED, "temp", "tfs_z", "grammar", "n_keep", "penalize_nl"),
    defaults={"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
    | {"repetition_penalty": 1.1},
    flatten=_flatten,
    finish=_finish,
)
