"""Ollama: a Modelfile, a request's options, and the prompt that its templates write."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from decodekit.engines.base import (
    Engine,
    EngineKey,
    SettingsDraft,
    names,
    off_when_empty,
    read_length,
    read_mirostat,
    read_seed,
    read_stops,
    same,
)
from decodekit.engines.go_template import GoTemplate

_NAMED = "PARAMETER|MESSAGE"  # a name comes before their value
_OTHERS = "FROM|TEMPLATE|SYSTEM|ADAPTER|LICENSE|REQUIRES|RENDERER|PARSER|DRAFT"
_COMMANDS = f"{_NAMED}|{_OTHERS}"
_GAP = re.compile(r"(?:\s+|#.*)*+")
_COMMAND = re.compile(
    rf'''(?:(?P<command>{_NAMED})[ \t]+(?P<name>\w+)|(?P<other>{_OTHERS}))[ \t]+
    (?: """(?P<block>(?s:.*?))""" | "(?!"")(?P<quoted>(?s:.*?))" | (?P<bare>[^"\s].*) )[ \t]*$''',
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_REQUEST = names("model prompt messages stream system template raw suffix images logprobs tools")


def is_modelfile(text: str) -> bool:
    return bool(re.match(rf"(?i){_GAP.pattern}({_COMMANDS})[ \t]+[^:\s]", text))


def read_modelfile(text: str) -> dict[str, Any]:
    """As the request that means the same."""
    options: dict[str, Any] = {}
    request: dict[str, Any] = {"options": options}
    for found in _commands(text):
        value = found["block"] or found["quoted"] or (found["bare"] or "").strip()
        command = (found["command"] or found["other"]).upper()
        if command == "MESSAGE":
            message = {"role": found["name"].lower(), "content": value}
            request.setdefault(command, []).append(message)
        elif command != "PARAMETER":
            request[command] = value
        elif found["name"] == "stop":
            options.setdefault("stop", []).append(value)
        else:
            options[found["name"]] = {"true": True, "false": False}.get(value.lower(), value)
    return request


def _commands(text: str) -> Iterator[re.Match[str]]:
    at = 0
    while (gap := _GAP.match(text, at)) and (at := gap.end()) < len(text):
        if not (found := _COMMAND.match(text, at)):
            line, start = text.count("\n", 0, at) + 1, text[at : at + 60].partition("\n")[0]
            raise ValueError(
                f"Line {line} of the Modelfile cannot be read: {start!r}. Write a command such as "
                "PARAMETER top_k 40, and close any quotes."
            )
        yield found
        at = found.end()


def write_prompt(source: str, messages: Sequence[tuple[str, str]]) -> str:
    """The text that Ollama makes of (role, content) pairs with a Modelfile's TEMPLATE."""
    template = GoTemplate(source)
    turns: list[tuple[str, str]] = []
    for role, group in groupby(messages, lambda message: message[0]):
        texts = [content for _, content in group]
        turns += [(role, text) for text in (texts if role == "tool" else ["\n\n".join(texts)])]
    if "messages" in template.fields:
        system = "\n\n".join(content for role, content in messages if role == "system")
        listed = [{"Role": role, "Content": content} for role, content in turns]
        return template.render({"System": system, "Messages": listed, "Response": ""})
    # The older kind of template writes one exchange. The last ends where its reply would start.
    if "response" not in template.fields:
        template = GoTemplate(source + "{{ .Response }}")
    parts = {"system": "System", "user": "Prompt", "assistant": "Response"}
    text, exchange = "", dict.fromkeys(parts.values(), "")
    for role, content in (turn for turn in turns if turn[0] in parts):
        answered, asked = exchange["Response"], exchange["Prompt"]
        if (role == "system" and (asked or answered)) or (role == "user" and answered):
            text, exchange = text + template.render(exchange), dict.fromkeys(exchange, "")
        exchange[parts[role]] = content
    return text + template.render(exchange, until=template.fields["response"])


def _finish(draft: SettingsDraft) -> None:
    for command in ("SYSTEM", "MESSAGE", "TEMPLATE"):
        if draft.data.get(command):
            draft.left_out[command] = "it changes the text, but as a part of the prompt"
    if draft.data.get("ADAPTER"):
        draft.left_out["ADAPTER"] = "it changes the text, but as a part of the model"


def _flatten(data: Mapping[str, Any]) -> Mapping[str, Any]:
    options = data.get("options") or {}
    if not (data.keys() & {"options", *_REQUEST}) or not isinstance(options, Mapping):
        return data
    # Ollama passes over a setting that is beside its options.
    beside = {f"{k} (outside options)" if k in OLLAMA.keys else k: v for k, v in data.items()}
    return {**beside, **options}


OLLAMA = Engine(
    "ollama",
    "llama.cpp",
    same(
        "temperature top_k top_p min_p typical_p repeat_last_n frequency_penalty presence_penalty "
        "mirostat_tau mirostat_eta"
    )
    | {
        "repeat_penalty": EngineKey("repetition_penalty"),
        "num_predict": EngineKey("max_new_tokens", lambda count: read_length(count or -1)),
        "mirostat": EngineKey("mirostat", read_mirostat),
        "stop": EngineKey("stop_strings", read_stops),
        "seed": EngineKey("seed", read_seed),
    },
    lacks={"tfs_z": (1,), "think": ()} | off_when_empty("format"),
    quiet=(
        *_REQUEST,
        *_COMMANDS.split("|"),
        *names(
            "options keep_alive context top_logprobs num_ctx num_keep num_batch num_gpu num_gqa "
            "num_thread main_gpu numa low_vram f16_kv vocab_only use_mmap use_mlock "
            "penalize_newline"
        ),
    ),
    borrowed=_REQUEST,
    # It sends every one of these, so a GGUF's own defaults have no say.
    defaults={
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.9,
        "min_p": 0,
        "repetition_penalty": 1.1,
        "repeat_last_n": 64,
    },
    flatten=_flatten,
    finish=_finish,
)
