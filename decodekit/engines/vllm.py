"""vLLM: `SamplingParams`, and requests in OpenAI's style."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from decodekit.checks import limits
from decodekit.checks.values import biases
from decodekit.engines.base import (
    NEEDS_IDS,
    SCHEMA,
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
    read_switch,
    same,
)
from decodekit.engines.call import CodeCall, Expression, inline, lines, literal
from decodekit.engines.weights import Location

_MAX_BIAS = 100.0  # vLLM clamps a bias to this size
_CONSTRAINTS = ("json", "regex")  # of structured_outputs; guided_json and so on in older versions
_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)  # the values that max_lora_rank can have
# What any server with OpenAI's routes accepts, besides settings.
OPENAI_IGNORED = names(
    "model prompt messages stream stream_options logprobs top_logprobs echo suffix user metadata "
    "store service_tier parallel_tool_calls extra_body extra_headers timeout prompt_cache_key "
    "safety_identifier tools"
)
OPENAI_UNMODELLED: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "reasoning_effort": (),
}


def with_extra_body(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's client sends these keys along with its own."""
    extra = data.get("extra_body") or {}
    if not isinstance(extra, Mapping):
        raise ValueError(f"extra_body must be a mapping, not {type(extra).__name__}.")
    flat = {**data, **extra}
    # A schema inside `response_format` is read as `json_schema`.
    with suppress(LookupError, TypeError):
        flat["json_schema"] = flat["response_format"]["json_schema"]["schema"]
        del flat["response_format"]
    if flat.get("response_format") == {"type": "json_object"}:
        flat["json_schema"] = {"type": "object"}
        del flat["response_format"]
    return flat


def with_response_format(fields: dict[str, Any]) -> dict[str, Any]:
    """A schema, as every server with OpenAI's routes takes it."""
    for key in ("json_schema", "guided_json"):
        if schema := fields.pop(key, None):
            named = {"name": "reply", "schema": schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": named}
    return fields


def _flatten(data: Mapping[str, Any]) -> Mapping[str, Any]:
    flat = dict(with_extra_body(data))
    if isinstance(given := flat.get("structured_outputs"), Mapping):
        flat |= {f"guided_{kind}": given[kind] for kind in _CONSTRAINTS if kind in given}
        flat["structured_outputs"] = {k: v for k, v in given.items() if k not in _CONSTRAINTS}
    return flat


def take_tools(draft: SettingsDraft) -> None:
    """A request's tools reach the model through the chat template."""
    if tools := draft.data.get("tools"):
        arguments = draft.values.get("chat_template_kwargs") or {}
        draft.values["chat_template_kwargs"] = {**arguments, "tools": tools}
        draft.taken["tools"] = "chat_template_kwargs"


def _clamped(value: Any, _: Any = None) -> dict[int, float]:
    return {i: max(-_MAX_BIAS, min(bias, _MAX_BIAS)) for i, bias in biases("logit_bias", value)}


def _read_words(words: Any) -> None:
    if words:
        raise Unmodelled(f"they are text. {NEEDS_IDS} bad_words_ids")


def _finish(draft: SettingsDraft) -> None:
    take_tools(draft)
    stop_ids = draft.values.pop("eos_token_id", [])
    if read_switch("ignore_eos", draft.data.get("ignore_eos")):
        draft.values["eos_token_id"], draft.taken["ignore_eos"] = stop_ids, "eos_token_id"
    elif stop_ids:
        draft.implied["eos_token_id"] = stop_ids  # a run adds the model's own
    if "messages" in draft.data:
        # 16 is the default of completions only.
        draft.implied["max_new_tokens"] = limits.OPEN_ENDED_STEPS


def _write_words(words: tuple[tuple[int, ...], ...], call: CodeCall) -> list[str]:
    pieces = map(call.trace.vocabulary.spell, words)
    return list(dict.fromkeys(piece.decode(errors="replace").lstrip() for piece in pieces))


def _adapt(call: CodeCall) -> None:
    values, notes = call.values, call.notes
    call.count_min_length_as_new()
    # It strips a bad word's leading whitespace, which leaves nothing of some.
    blank = [w for w in values["bad_words_ids"] if _write_words((w,), call) == [""]]
    values["bad_words_ids"] = tuple(w for w in values["bad_words_ids"] if w not in blank)
    call.ban_by_bias(values.pop("suppress_tokens") + tuple(w[0] for w in blank if len(w) == 1))
    if any(len(word) > 1 for word in blank):
        notes.append("vllm cannot ban a run of several whitespace tokens.")
    if values["bad_words_ids"]:
        notes.append(
            "vllm takes bad words as text. It bans each with no leading space, and also with one "
            "if that takes as many tokens."
        )
    if any(_MAX_BIAS < abs(bias) < math.inf for _, bias in values["logit_bias"]):
        notes.append(f"vllm limits a bias to ±{_MAX_BIAS:g}.")


def _loading(call: CodeCall) -> tuple[str, str]:
    """The arguments of `LLM`, and those that `generate` needs for an adapter."""
    files, request = call.files, ""
    options = {k: v for k, v in files.base.options.items() if k not in ("subfolder", "gguf_file")}
    if options != files.base.options:
        call.notes.append(f"vllm needs the local path of the model {inline(files.base)}.")
    options["dtype"] = files.dtype
    if files.tokenizer.name != files.base.name:
        options["tokenizer"] = files.tokenizer.name
    if files.adapter and files.adapter_config.peft_type != "LORA":
        call.notes.append(f"vllm loads only LoRA adapters, so not {inline(files.adapter)}.")
    elif files.adapter:
        rank = files.adapter_config.r
        options["enable_lora"] = True
        options["max_lora_rank"] = next((most for most in _LORA_RANKS if most >= rank), rank)
        request = f", lora_request=LoRARequest('adapter', 1, {literal(files.adapter.name)})"
        if files.adapter.options:
            call.notes.append(f"vllm needs the local path of the adapter {inline(files.adapter)}.")
    return inline(Location(files.base.name, options)), request


def _write(call: CodeCall, arguments: dict[str, Any]) -> str:
    if "stop_token_ids" in arguments:
        arguments["ignore_eos"] = True  # or the model's own would end the text as well
    model, request = _loading(call)
    prompt = call.text if call.text and not call.fork else f"{{'prompt_token_ids': {call.ids}}}"
    run = f"generate({prompt}, params{request})"
    if call.unencoded_chat:
        run = f"chat(\n{lines(call.chat_arguments)}    sampling_params=params,\n)"
    imports = "from vllm.lora.request import LoRARequest\n" * bool(request)
    for kind in (kind for kind in _CONSTRAINTS if f"guided_{kind}" in arguments):
        rule = literal(arguments.pop(f"guided_{kind}"))
        arguments["structured_outputs"] = Expression(f"StructuredOutputsParams({kind}={rule})")
        imports += "from vllm.sampling_params import StructuredOutputsParams\n"
    return (
        f"from vllm import LLM, SamplingParams\n{imports}\nllm = LLM({model})\n"
        f"params = SamplingParams(\n{lines(arguments)})\n{call.chat_comment}"
        f"results = llm.{run}\n"
        f"print({call.fork_text}results[0].outputs[0].text)\n"
    )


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
        "bad_words": EngineKey("bad_words_ids", _read_words, _write_words),
        "truncate_prompt_tokens": alias("max_input_length", lambda k: None if k == -1 else k),
        "chat_template_kwargs": EngineKey("chat_template_kwargs"),
        "guided_json": SCHEMA,
        "guided_regex": EngineKey("regex"),
        "json_schema": alias("json_schema"),
        "seed": alias("seed", read_seed),
    },
    unmodelled=OPENAI_UNMODELLED
    | {"best_of": (1,), "length_penalty": (1,)}
    | off_when_empty(
        "use_beam_search structured_outputs guided_choice guided_grammar "
        "logits_processors include_stop_str_in_output chat_template documents"
    ),
    ignored=(
        *OPENAI_IGNORED,
        *names(
            "ignore_eos prompt_logprobs return_token_ids return_tokens_as_token_ids request_id "
            "skip_special_tokens spaces_between_special_tokens add_special_tokens priority "
            "add_generation_prompt continue_final_message cache_salt detokenize"
        ),
    ),
    borrowed=("length_penalty",),
    flatten=_flatten,
    nest=with_response_format,
    finish=_finish,
    write=_write,
    adapt=_adapt,
    greedy={"temperature": 0},
    max_entries={"stop_strings": 4, "allowed_token_ids": 1024, "logit_bias": 1024},
)
