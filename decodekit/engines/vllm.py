"""vLLM: `SamplingParams`, and requests in OpenAI's style."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from decodekit.checks import limits
from decodekit.checks.values import biases
from decodekit.engines.base import (
    NEEDS_IDS,
    Engine,
    EngineKey,
    SettingsDraft,
    Unmodelled,
    alias,
    names,
    off_when_empty,
    read_length,
    read_seed,
    read_stops,
    same,
)

_BIAS = 100.0  # it clamps a bias to this size
# What any server with OpenAI's routes accepts, besides settings.
OPENAI_QUIET = names(
    "model prompt messages stream stream_options logprobs top_logprobs echo suffix user metadata "
    "store service_tier parallel_tool_calls extra_body extra_headers timeout prompt_cache_key "
    "safety_identifier tools chat_template_kwargs"
)
OPENAI_LACKS: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "reasoning_effort": (),
}


def with_extra_body(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's client sends these keys along with its own."""
    extra = data.get("extra_body") or {}
    if not isinstance(extra, Mapping):
        raise ValueError(f"extra_body must be a mapping, not {type(extra).__name__}.")
    return {**data, **extra}


def _clamped(value: Any, _: Any = None) -> dict[int, float]:
    return {i: max(-_BIAS, min(bias, _BIAS)) for i, bias in biases("logit_bias", value)}


def _read_words(words: Any) -> None:
    if words:
        raise Unmodelled(f"they are text. {NEEDS_IDS} bad_words_ids")


def _finish(draft: SettingsDraft) -> None:
    stop_ids = draft.values.pop("eos_token_id", [])
    if draft.data.get("ignore_eos"):
        draft.values["eos_token_id"], draft.taken["ignore_eos"] = stop_ids, "eos_token_id"
    elif stop_ids:
        draft.implied["eos_token_id"] = stop_ids  # a run adds the model's own
    if "messages" in draft.data:
        draft.implied["max_new_tokens"] = limits.STEPS  # 16 is the default of completions only


VLLM = Engine(
    "vllm",
    "vllm",
    same(
        "temperature top_k top_p min_p repetition_penalty frequency_penalty presence_penalty "
        "allowed_token_ids"
    )
    | {
        "n": EngineKey("num_return_sequences"),
        "max_completion_tokens": alias("max_new_tokens", read_length),
        "max_tokens": EngineKey("max_new_tokens", read_length),
        "min_tokens": EngineKey("min_new_tokens"),
        "stop": EngineKey("stop_strings", read_stops),
        "stop_token_ids": EngineKey("eos_token_id"),
        "logit_bias": EngineKey("logit_bias", _clamped, _clamped),
        "bad_words": EngineKey("bad_words_ids", _read_words),
        "truncate_prompt_tokens": alias("max_input_length", lambda k: None if k == -1 else k),
        "seed": alias("seed", read_seed),
    },
    lacks=OPENAI_LACKS
    | {"best_of": (1,), "length_penalty": (1,)}
    | off_when_empty(
        "use_beam_search structured_outputs guided_json guided_regex guided_choice guided_grammar "
        "logits_processors include_stop_str_in_output chat_template documents"
    ),
    quiet=(
        *OPENAI_QUIET,
        *names(
            "ignore_eos prompt_logprobs return_token_ids return_tokens_as_token_ids request_id "
            "skip_special_tokens spaces_between_special_tokens add_special_tokens priority "
            "add_generation_prompt continue_final_message cache_salt detokenize"
        ),
    ),
    borrowed=("length_penalty",),
    flatten=with_extra_body,
    finish=_finish,
    greedy={"temperature": 0},
)
# A hosted model has no config that would fill the gaps.
OPENAI = replace(
    VLLM,
    name="openai",
    defaults={"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1},
)
