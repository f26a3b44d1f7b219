"""Ollama: the options of a request or a Modelfile, and the prompt that its templates write."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from decodekit.engines.base import (
    IN_THE_PROMPT,
    SCHEMA,
    Engine,
    EngineKey,
    SettingsDraft,
    alias,
    names,
    read_length,
    read_seed,
    read_stops,
    same,
)
from decodekit.engines.call import CodeCall, Expression, inline, lines
from decodekit.engines.go_template import GoTemplate
from decodekit.engines.llama_cpp import LLAMA_CPP
from decodekit.engines.modelfile import COMMANDS
from decodekit.engines.vllm import (
    OPENAI_IGNORED,
    OPENAI_UNMODELLED,
    take_tools,
    with_extra_body,
    with_response_format,
)
from decodekit.trace import Trace

_REQUEST = names("model prompt messages stream system template raw suffix images logprobs tools")
_IGNORED_BY_V1 = names("top_k min_p n logit_bias repeat_penalty repetition_penalty options")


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
    take_tools(draft)
    if draft.data.get("mirostat") not in (None, 0, "0"):
        draft.left_out["mirostat"] = "Ollama has ignored it since version 0.6.9"
    for command in ("SYSTEM", "MESSAGE", "TEMPLATE"):
        if draft.data.get(command):
            draft.left_out[command] = IN_THE_PROMPT
    if draft.data.get("ADAPTER"):
        draft.left_out["ADAPTER"] = "it changes the text, but as a part of the model"


def _flatten(data: Mapping[str, Any]) -> Mapping[str, Any]:
    options = data.get("options") or {}
    if not (data.keys() & {"options", *_REQUEST}) or not isinstance(options, Mapping):
        return data
    # Ollama ignores a setting that is outside `options`.
    inside = OLLAMA.keys.keys() - {"format"}
    beside = {f"{k} (outside options)" if k in inside else k: v for k, v in data.items()}
    return {**beside, **options}


def _nest(fields: dict[str, Any]) -> dict[str, Any]:
    outside = {"format": fields.pop("format")} if "format" in fields else {}
    return outside | ({"options": fields} if fields else {})


def _read_format(value: Any) -> Any:
    return {"type": "object"} if value == "json" else value or None


def _finish_v1(draft: SettingsDraft) -> None:
    take_tools(draft)
    for key in (key for key in _IGNORED_BY_V1 if draft.data.get(key) not in (None, {})):
        if (key, draft.data[key]) != ("n", 1):
            draft.left_out[key] = "Ollama's /v1 routes ignore it"


def _write(call: CodeCall, arguments: dict[str, Any]) -> str:
    """No route takes ids, so the prompt goes as the text that they spell."""
    trace, route, text = call.trace, "generate", "['response']"
    ids = [*trace.prompt_ids, *call.fork]
    spelled = trace.vocabulary.spell(ids[_server_adds_bos(trace) :]).decode(errors="replace")
    prompt: dict[str, Any] = {"prompt": spelled if ids else trace.prompt.given, "raw": True}
    if call.unencoded_chat:
        prompt, route, text = {"messages": trace.prompt.given}, "chat", "['message']['content']"
    elif call.fork or not (call.text or call.chat):
        call.notes.append("ollama splits the prompt's text itself, perhaps into other tokens.")
    if call.files.adapter:
        call.notes.append(f"name the adapter {inline(call.files.adapter)} in the Modelfile.")
    name = Expression("os.environ['OLLAMA_MODEL']")
    model = {"model": trace.served_name if trace.engine == "ollama" else name}
    body = _nest(arguments)
    options = lines(body.pop("options"), "    {!r}: {}")
    return (
        "import json\nimport os\nfrom urllib.request import urlopen\n\n"
        "# Every value is spelt out, or the Modelfile's would fill the gaps.\n"
        f"{call.chat_comment.replace('ids are', 'text is', 1)}body = {{\n"
        f"{lines(model | prompt | body | {'stream': False}, '{!r}: {}')}"
        f"    'options': {{\n{options}    }},\n}}\n"
        "host = os.environ.get('OLLAMA_HOST', '127.0.0.1:11434')\n"
        f"url = (host if '://' in host else f'http://{{host}}') + '/api/{route}'\n"
        f"print({call.fork_text}json.load(urlopen(url, json.dumps(body).encode())){text})\n"
    )


def _server_adds_bos(trace: Trace) -> bool:
    """Whether the prompt starts with a BOS that the server's tokenizer would add again."""
    first = trace.prompt_ids[:1]
    return bool(first) and trace.vocabulary.encode("")[:1] == first == [trace.conventions.bos_id]


_KEYS = same("temperature top_k top_p min_p typical_p frequency_penalty presence_penalty") | {
    "repeat_penalty": EngineKey("repetition_penalty"),
    "repeat_last_n": LLAMA_CPP.keys["repeat_last_n"],
    "num_predict": EngineKey("max_new_tokens", lambda count: read_length(count or -1)),
    "stop": EngineKey("stop_strings", read_stops),
    "format": replace(SCHEMA, read=_read_format),
    "seed": alias("seed", read_seed),
}
OLLAMA = Engine(
    "ollama",
    "ollama",
    _KEYS,
    unmodelled={"tfs_z": (1,), "think": ()},
    ignored=(
        *_REQUEST,
        *COMMANDS.split("|"),
        *names(
            "options keep_alive context top_logprobs num_ctx num_keep num_batch num_gpu num_gqa "
            "num_thread main_gpu numa low_vram f16_kv vocab_only use_mmap use_mlock "
            "penalize_newline mirostat mirostat_tau mirostat_eta"
        ),
    ),
    borrowed=_REQUEST,
    flatten=_flatten,
    nest=_nest,
    finish=_finish,
    write=_write,
    greedy={"temperature": 0},
    # Newer versions refuse a request that has typical_p, even at 1.
    always_written=tuple(
        k.setting for n, k in _KEYS.items() if n not in ("format", "typical_p", "seed")
    ),
    no_limit={"num_predict": -1},
)
# Its routes in OpenAI's style. Its own top-k still applies.
OLLAMA_V1 = Engine(
    "ollama-v1",
    "ollama",
    same("temperature top_p frequency_penalty presence_penalty")
    | {name: _KEYS[name] for name in ("stop", "seed")}
    | {"max_tokens": EngineKey("max_new_tokens", read_length), "json_schema": SCHEMA},
    unmodelled=OPENAI_UNMODELLED,
    ignored=(*OPENAI_IGNORED, *_IGNORED_BY_V1),
    defaults={"temperature": 1, "top_p": 1},
    flatten=with_extra_body,
    nest=with_response_format,
    finish=_finish_v1,
)
