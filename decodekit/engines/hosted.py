"""Requests that are read by vLLM's rules under other names: OpenAI's, Gemini's and SGLang's."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from decodekit.checks import limits
from decodekit.engines.base import (
    SCHEMA,
    Engine,
    EngineKey,
    alias,
    names,
    off_when_empty,
    read_length,
    read_seed,
    read_stops,
    same,
)
from decodekit.engines.vllm import OPENAI_IGNORED, OPENAI_UNMODELLED, VLLM

# A hosted model has no config that would fill the gaps.
_NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
_ANY_OBJECT = {"type": "object"}
_NO_LIMIT = {"max_new_tokens": limits.OPEN_ENDED_STEPS}


def snake_case(data: Mapping[str, Any]) -> dict[str, Any]:
    """Gemini's JSON has topK where its client has top_k."""
    return {re.sub("(?<=[a-z])([A-Z])", r"_\1", key).lower(): v for key, v in data.items()}


def _flatten_responses(data: Mapping[str, Any]) -> Mapping[str, Any]:
    flat = dict(data)
    with suppress(LookupError, TypeError):
        form = data["text"]["format"]
        flat["json_schema"] = _ANY_OBJECT if form["type"] == "json_object" else form["schema"]
    return flat


def _nest_responses(fields: dict[str, Any]) -> dict[str, Any]:
    if schema := fields.pop("json_schema", None):
        form = {"type": "json_schema", "name": "reply", "schema": schema, "strict": False}
        fields["text"] = {"format": form}
    return fields


def _flatten_gemini(data: Mapping[str, Any]) -> Mapping[str, Any]:
    flat = snake_case(data)
    config = flat.pop("generation_config", None) or flat.pop("config", None)
    flat |= snake_case(config) if isinstance(config, Mapping) else {}
    if flat.get("response_mime_type") == "application/json":
        flat = {"response_json_schema": {"type": ["object", "array"]}} | flat
    return flat


def _nest_gemini(fields: dict[str, Any]) -> dict[str, Any]:
    if "response_json_schema" in fields:
        fields["response_mime_type"] = "application/json"
    camel_case = {re.sub("_(.)", lambda m: m[1].upper(), key): v for key, v in fields.items()}
    return {"generationConfig": camel_case}


def _flatten_sglang(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """/generate nests the settings in `sampling_params`. Its OpenAI routes are like vLLM's."""
    own = data.get("sampling_params")
    return VLLM.flatten({**data, **own} if isinstance(own, Mapping) else data)


# Other servers with OpenAI's routes take vLLM's keys too, so those are read, but never written.
_OPENAI_OWN = names(
    "temperature top_p frequency_penalty presence_penalty n max_tokens stop logit_bias guided_json"
)
OPENAI = replace(
    VLLM,
    name="openai",
    keys={n: k if n in _OPENAI_OWN else replace(k, write=None) for n, k in VLLM.keys.items()},
    defaults=_NEUTRAL,
)
RESPONSES = Engine(
    "openai-responses",
    "vllm",
    same("temperature top_p")
    | {name: alias(name) for name in names("top_k frequency_penalty presence_penalty")}
    | {"max_output_tokens": EngineKey("max_new_tokens", read_length), "json_schema": SCHEMA},
    unmodelled=OPENAI_UNMODELLED | off_when_empty("previous_response_id conversation"),
    ignored=(*OPENAI_IGNORED, *names("input instructions include text reasoning truncation")),
    defaults=_NEUTRAL | _NO_LIMIT,
    flatten=_flatten_responses,
    nest=_nest_responses,
)
GEMINI = Engine(
    "gemini",
    "vllm",
    same("temperature top_k top_p frequency_penalty presence_penalty")
    | {
        "max_output_tokens": EngineKey("max_new_tokens", read_length),
        "stop_sequences": EngineKey("stop_strings", read_stops),
        "response_json_schema": SCHEMA,
        "candidate_count": alias("num_return_sequences"),
        "seed": alias("seed", read_seed),
    },
    unmodelled={"response_mime_type": ("text/plain", "application/json")}
    | off_when_empty("response_schema"),
    ignored=names(
        "model contents system_instruction safety_settings tools tool_config thinking_config "
        "response_logprobs logprobs labels cached_content"
    ),
    defaults=_NEUTRAL | _NO_LIMIT,
    flatten=_flatten_gemini,
    nest=_nest_gemini,
)
SGLANG = replace(
    VLLM,
    name="sglang",
    keys={
        **VLLM.keys,
        "max_new_tokens": alias("max_new_tokens", read_length),
        "min_new_tokens": alias("min_new_tokens"),
        "regex": alias("regex"),
    },
    ignored=(
        *VLLM.ignored,
        *names("text input_ids sampling_params rid return_logprob top_logprobs_num"),
        *names("return_text_in_logprobs logprob_start_len"),
    ),
    flatten=_flatten_sglang,
)
SGLANG_NATIVE = replace(
    SGLANG,
    name="sglang-generate",
    keys={
        name: key for name, key in SGLANG.keys.items() if name not in ("max_tokens", "min_tokens")
    }
    | same("max_new_tokens min_new_tokens")
    | {"json_schema": EngineKey("json_schema")},
    nest=lambda fields: {"sampling_params": fields},
)
