"""llama.cpp: a request to llama-server, or the settings that it reports."""

import math
from collections.abc import Mapping
from typing import Any

from decodekit.checks import limits
from decodekit.checks.values import strings
from decodekit.config.options import OPTIONS
from decodekit.config.presets import ENDLESS, PRESETS
from decodekit.engines.base import (
    SCHEMA,
    Engine,
    EngineKey,
    SettingsDraft,
    Unmodelled,
    alias,
    names,
    off_when_empty,
    read_length,
    read_mirostat,
    read_only_ids,
    read_seed,
    read_stops,
    read_switch,
    same,
)
from decodekit.engines.call import CodeCall, Expression, inline, lines
from decodekit.engines.vllm import OPENAI_IGNORED, OPENAI_UNMODELLED, take_tools, with_extra_body

SAMPLERS = {  # in the server's usual order: its name for each, and the stages here
    "penalties": OPTIONS["repeat_last_n"].needs,
    "dry": ("dry_multiplier",),
    "top_n_sigma": ("top_n_sigma",),
    "top_k": ("top_k",),
    "typ_p": ("typical_p",),
    "top_p": ("top_p",),
    "min_p": ("min_p",),
    "xtc": ("xtc_probability",),
    "temperature": ("temperature",),
}
_LETTERS = dict(zip("edskypmxt", SAMPLERS, strict=True))
_OPTIONAL = [stage for stages in SAMPLERS.values() for stage in stages]
_NO_BREAKER = "<no breaker>"  # it refuses an empty list, so this stands in for one


def _read_samplers(value: Any) -> list[str]:
    listed = [_LETTERS.get(c, c) for c in value] if isinstance(value, str) else strings("it", value)
    stages = [stage for name in dict.fromkeys(listed) for stage in SAMPLERS.get(name, ())]
    if others := sorted(set(listed) - set(SAMPLERS)):
        raise Unmodelled(f"there is no sampler here called {repr(others)[1:-1]:.80}", stages)
    if len(set(listed)) < len(listed):
        raise Unmodelled("a sampler that is listed twice runs once here", stages)
    return stages


def _write_samplers(order: list[str], _: CodeCall) -> list[str]:
    sampler = {stage: name for name, stages in SAMPLERS.items() for stage in stages}
    return list(dict.fromkeys(sampler[stage] for stage in order))


def all_samplers(running: list[str]) -> list[str]:
    """Every stage that has a sampler, with the running ones in this order."""
    moved = (stage for stage in running if stage in _OPTIONAL)
    return [next(moved) if stage in running else stage for stage in _OPTIONAL]


def _read_bias(value: Any) -> dict[Any, Any]:
    """A request has pairs or a mapping, with false for a ban. A report has records, with null."""
    entries = value.items() if isinstance(value, Mapping) else value
    pairs = [(e["token"], e["bias"]) if isinstance(e, Mapping) else e for e in entries]
    totals: dict[Any, Any] = {}
    for token, bias in pairs:
        # In a pair, a string is text even if it is all digits. In a mapping, it can be an id.
        key = repr(token) if isinstance(token, str) and entries is value else token
        totals[key] = totals.get(key, 0) + (-math.inf if bias is False or bias is None else bias)
    return read_only_ids(totals.items())


def _write_bias(pairs: tuple[tuple[int, float], ...], _: CodeCall) -> list[list[Any]]:
    return [[i, bias > -math.inf and bias] for i, bias in pairs]


def _window(size: int, call: CodeCall | None) -> int:
    """What -1 means depends on the build, so "all" is written as a size that covers it."""
    whole = len(call.trace.prompt.ids) + call.trace.plan.max_steps if call else limits.PROMPT_TOKENS
    return size if size >= 0 else whole


def _finish(draft: SettingsDraft) -> None:
    values = draft.values
    take_tools(draft)
    if banned := values.pop("suppress_tokens", None):
        values["logit_bias"] = dict(values.get("logit_bias", {})) | dict.fromkeys(banned, -math.inf)
    order = values.pop("order", None)
    if order is None or values.get("mirostat"):  # Mirostat has a chain of its own
        return
    if "temperature" in order and values.get("temperature", 1) <= 0:
        order = order[: order.index("temperature") + 1]  # later samplers see only one token
    for stage in _OPTIONAL:
        if stage not in order:
            values[stage] = OPTIONS[stage].default
    usual = [stage for stage in PRESETS["llama.cpp"].order if stage in order]
    values["order"] = () if order == usual else order


def _adapt(call: CodeCall) -> None:
    values = call.values
    single = tuple(word[0] for word in values["bad_words_ids"] if len(word) == 1)
    values["bad_words_ids"] = tuple(word for word in values["bad_words_ids"] if len(word) > 1)
    call.ban_by_bias(values.pop("suppress_tokens") + single)
    call.count_min_length_as_new()
    if values["min_new_tokens"] == values["max_new_tokens"]:
        values |= {"min_new_tokens": 0, "min_length": ENDLESS}
    running = [stage.name for stage in call.trace.stages if stage.name in _OPTIONAL]
    values["order"] = _read_samplers(_write_samplers([*running, "temperature"], call))
    if call.files.adapter:
        adapter = inline(call.files.adapter)
        call.notes.append(f"convert the adapter {adapter}, and give it to the server with --lora.")


def _write(call: CodeCall, arguments: dict[str, Any]) -> str:
    prompt = {"prompt": Expression(call.text if call.text and not call.fork else call.ids)}
    route, text = "/completion", "['content']"
    if call.unencoded_chat:
        prompt = call.chat_arguments
        route, text = "/v1/chat/completions", "['choices'][0]['message']['content']"
    body = lines(prompt | arguments | {"dynatemp_range": 0}, "{!r}: {}")
    url = f"os.environ['LLAMA_SERVER_URL'] + {route!r},  # the address that llama-server prints"
    if root := getattr(call.trace.model, "llama_url", None):
        url = f"{root + route!r},"
    return (
        "import json\nimport os\nfrom urllib.request import Request, urlopen\n\n"
        "# Every value is spelt out, or the GGUF's own defaults would fill the gaps.\n"
        f"{call.chat_comment}body = {{\n{body}}}\nrequest = Request(\n    {url}\n"
        "    json.dumps(body).encode(),\n    {'Content-Type': 'application/json'},\n)\n"
        "if key := os.environ.get('LLAMA_API_KEY'):\n"
        "    request.add_unredirected_header('Authorization', f'Bearer {key}')\n"
        f"print({call.fork_text}json.load(urlopen(request)){text})\n"
    )


_KEYS = {
    "n_predict": EngineKey("max_new_tokens", read_length),
    "max_completion_tokens": alias("max_new_tokens", read_length),
    "max_tokens": alias("max_new_tokens", read_length),
    "stop": EngineKey("stop_strings", read_stops),
    "ignore_eos": EngineKey(
        "min_length", lambda on: ENDLESS * read_switch("it", on), lambda n, _: n > 0
    ),
    "samplers": EngineKey("order", _read_samplers, _write_samplers),
    **same("temperature top_k top_p min_p typical_p"),
    "top_n_sigma": EngineKey("top_n_sigma", lambda n: max(n, 0)),
    **same("min_keep xtc_probability xtc_threshold"),
    "repeat_penalty": EngineKey("repetition_penalty"),
    **same("frequency_penalty presence_penalty"),
    "repeat_last_n": EngineKey("repeat_last_n", write=_window),
    **same("dry_multiplier dry_base dry_allowed_length"),
    "dry_penalty_last_n": EngineKey("dry_penalty_last_n", write=_window),
    "dry_sequence_breakers": EngineKey(
        "dry_sequence_breakers",
        lambda breakers: [] if breakers == [_NO_BREAKER] else breakers,
        lambda breakers, _: breakers or [_NO_BREAKER],
    ),
    "mirostat": EngineKey("mirostat", read_mirostat),
    **same("mirostat_tau mirostat_eta"),
    "logit_bias": EngineKey("logit_bias", _read_bias, _write_bias),
    "json_schema": SCHEMA,
    "n_cmpl": alias("num_return_sequences"),
    "n": alias("num_return_sequences"),
    "chat_template_kwargs": EngineKey("chat_template_kwargs"),
    "seed": alias("seed", read_seed),
}
_OPENAI_KEYS = names("max_tokens max_completion_tokens n chat_template_kwargs")

LLAMA_CPP = Engine(
    "llama.cpp",
    "llama.cpp",
    _KEYS,
    unmodelled=OPENAI_UNMODELLED
    | {"tfs_z": (1,), "adaptive_target": (-1,), "t_max_predict_ms": (0, -1)}
    | dict.fromkeys(names("dynatemp_range n_indent"), (0,))
    | off_when_empty("grammar lora chat_template"),
    ignored=(
        *OPENAI_IGNORED,
        *names(
            "cache_prompt n_probs post_sampling_probs return_tokens return_progress id_slot n_keep "
            "n_discard n_cache_reuse n_ctx response_fields timings_per_token backend_sampling "
            "speculative* dynatemp_exponent adaptive_decay grammar_lazy grammar_triggers "
            "preserved_tokens chat_format reasoning_format reasoning_in_content generation_prompt "
            "thinking_forced_open penalize_nl image_data"
        ),
    ),
    borrowed=(*_OPENAI_KEYS, *OPENAI_UNMODELLED, *set(OPENAI_IGNORED) - {"prompt", "stream"}),
    flatten=with_extra_body,
    finish=_finish,
    write=_write,
    adapt=_adapt,
    greedy={"temperature": 0},
    always_written=tuple(
        key.setting
        for name, key in _KEYS.items()
        if key.write and name not in ("json_schema", "chat_template_kwargs")
    ),
    no_limit={"n_predict": -1},
)
