"""Read one JSON object of a server: a whole reply, or one chunk of a stream."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from decodekit.checks.values import Number, token_ids
from decodekit.checks.wording import shortened
from decodekit.engines.hosted import snake_case
from decodekit.recorders.responses.reply import Choice, Part, Reply, without_surrogates

Document = Mapping[str, Any]

_REASONS = {
    **dict.fromkeys(
        ("length", "limit", "max_tokens", "max_output_tokens", "model_length"), "length"
    ),
    **dict.fromkeys(("content_filter", "safety", "recitation", "blocklist"), "content_filter"),
    **dict.fromkeys(("prohibited_content", "spii", "language"), "content_filter"),
    **dict.fromkeys(("error", "malformed_function_call", "insufficient_system_resource"), "error"),
    **{"eos": "eos", "abort": "cancelled", "cancelled": "cancelled", "other": "unknown"},
    **{"none": None, "finish_reason_unspecified": None},
}
_COUNT = Number(0, 2**31, whole=True)
_ECHOED_SETTINGS = (
    "temperature",
    "top_p",
    "max_output_tokens",
    "frequency_penalty",
    "presence_penalty",
)


def reader_of(value: Any) -> Callable[[Document, int], Reply] | None:
    """None if it is no reply."""
    if not isinstance(value, dict):
        return None
    if "choices" in value:
        return _openai if value["choices"] or not value.get("error") else None
    if "done" in value:
        return _ollama
    if "completion_probabilities" in value or ("content" in value and "stop" in value):
        return _llama
    if value.get("object") == "response" or str(value.get("type")).startswith("response."):
        return _responses
    if "meta_info" in value:
        return _sglang
    if not value.keys().isdisjoint(("candidates", "promptFeedback", "prompt_feedback")):
        return _gemini
    return None


def read_document(document: Document, line: int) -> Reply:
    reader = reader_of(document)
    assert reader
    with field_errors():
        reply = reader(document, line)
    if isinstance(name := reply.model_name or document.get("model"), str) and name:
        reply.model_name = without_surrogates(shortened(name, 200))
    return reply


def error_in(document: Document) -> str:
    """A server's message, if there is one."""
    error = document.get("error") or (document.get("object") == "error" and document)
    message = (error.get("message") or error) if isinstance(error, Mapping) else error
    return without_surrogates(shortened(str(message), 200)) if message else ""


@contextmanager
def field_errors() -> Iterator[None]:
    """Turn a missing or mistyped field into a ValueError that says so."""
    try:
        yield
    except LookupError as error:
        raise ValueError(f"a field {error} is missing") from None
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"a field has another type ({error})") from None


def _choice(part: Part, reason: Any, error: str = "") -> Choice:
    if not (isinstance(part.text, str) and isinstance(part.reasoning, str)):
        raise ValueError("its text is not a string")
    word = str(getattr(reason, "value", reason)).lower()
    ending = "error" if error else _REASONS.get(word, "stop") if reason else None
    said = error or (word if ending in ("content_filter", "error") and word != ending else "")
    has_content = part.text or part.reasoning or part.logprobs or part.ids
    return Choice([part] if has_content else [], {}, ending, said)


def _index(item: Document) -> int:
    return _count("A choice's index", item.get("index")) or 0


def _count(name: str, value: Any) -> int | None:
    value = int(value) if isinstance(value, str) and value.isdecimal() else value
    is_plain = type(value) is int and 0 <= value <= _COUNT.high  # the check itself is slow
    return (value if is_plain else _COUNT(name, value)) if value else None


def _text(content: Any) -> Any:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content or ""


def _openai(document: Document, line: int) -> Reply:
    reply = Reply(_openai_form(document), stream_id=document.get("id") or None, is_chunk=True)
    for item in document["choices"]:
        whole, delta = item.get("message"), item.get("delta")
        message, reason = whole or delta or {}, item.get("finish_reason")
        text = _text(item.get("text") or message.get("content") or message.get("refusal"))
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        part = Part(text, reasoning, item.get("logprobs"), item.get("token_ids"), line)
        choice = _choice(part, reason, error_in(item) or error_in(document))
        for place, call in enumerate(message.get("tool_calls") or ()):
            key = place if whole else call.get("index", place)  # a stream sends a call in pieces
            choice.calls[key] = _call(call.get("function") or {})
        reply.choices[_index(item)] = choice
        if whole is not None:
            reply.is_chunk = False
        elif delta is not None:
            reply.is_first_chunk = bool(delta.get("role")) and not (choice.has_content or reason)
        else:
            reply.logprobs_fields = '"logprobs": 5 (or more)'
            reply.is_chunk = None if reason or "finish_reason" not in item else True
        if ids := item.get("prompt_token_ids"):
            if reply.prompt_ids not in ((), ids := token_ids("prompt_token_ids", ids)):
                raise ValueError("it answers several prompts. Keep the choices of one")
            reply.prompt_ids = ids
    if ids := document.get("prompt_token_ids"):
        reply.prompt_ids = token_ids("prompt_token_ids", ids)
    usage, timings = document.get("usage") or {}, document.get("timings")
    count = usage.get("prompt_tokens")
    if timings and not count:  # a stream has no usage unless it is asked for
        count = timings["prompt_n"] + timings.get("cache_n", 0)
    reply.prompt_length = _count("prompt_tokens", count)
    reply.output_length = _count("completion_tokens", usage.get("completion_tokens"))
    return reply


def _openai_form(document: Document) -> str:
    """Tell the servers that have OpenAI's routes apart, by the fields that each adds."""
    first: Document = next(iter(document["choices"]), {})
    mark = str(document.get("system_fingerprint"))
    if mark == "fp_ollama":
        return "ollama-v1"
    if "matched_stop" in first:
        return "sglang"
    if "stop_reason" in first or "prompt_token_ids" in document or mark.startswith("vllm"):
        return "vllm"
    entries = (first.get("logprobs") or {}).get("content") or [{}]
    return "llama.cpp" if document.get("timings") or "id" in entries[0] else "openai"


def _call(function: Document) -> tuple[str, str]:
    arguments = function.get("arguments") or function.get("args") or ""
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return str(function.get("name") or ""), written


def _whole_calls(functions: Iterable[Document]) -> dict[Any, tuple[str, str]]:
    """Each gets a unique key, so that no later chunk's call is appended to it."""
    return {object(): _call(function) for function in functions}


def _llama(document: Document, line: int) -> Reply:
    reason = "length" if document.get("truncated") else document.get("stop_type")
    text, entries = document.get("content") or "", document.get("completion_probabilities")
    part = Part(text, "", entries, document.get("tokens"), line)
    choice = _choice(part, reason or document.get("stop"))
    reply = Reply(
        "llama.cpp", {_index(document): choice}, logprobs_fields='"n_probs": 20 (or more)'
    )
    reply.is_chunk = document.get("stop") is False or not choice.has_content
    reply.is_first_chunk = document.get("stop") is False and document.get("tokens_predicted") == 1
    if settings := document.get("generation_settings"):
        reply.settings = dict(settings.items())
    if isinstance(prompt := document.get("prompt"), str):
        reply.prompt_text = prompt
    reply.prompt_length = _count("tokens_evaluated", document.get("tokens_evaluated"))
    reply.output_length = _count("tokens_predicted", document.get("tokens_predicted"))
    return reply


def _ollama(document: Document, line: int) -> Reply:
    message = document.get("message") or {}
    text = document.get("response") or message.get("content") or ""
    thinking = document.get("thinking") or message.get("thinking") or ""
    part = Part(
        text, thinking, document.get("logprobs"), None, line, document.get("created_at", "")
    )
    choice = _choice(part, document.get("done_reason") or document["done"])
    choice.calls = _whole_calls(call["function"] for call in message.get("tool_calls") or ())
    reply = Reply("ollama", {0: choice}, is_chunk=not (document["done"] and choice.has_content))
    reply.prompt_length = _count("prompt_eval_count", document.get("prompt_eval_count"))
    reply.output_length = _count("eval_count", document.get("eval_count"))
    return reply


def _responses(document: Document, line: int) -> Reply:
    """A stream's last event holds the whole response, so its deltas count only if it is cut."""
    event = document.get("type")
    asks = '"include": ["message.output_text.logprobs"] and "top_logprobs": 20'
    reply = Reply("openai-responses", logprobs_fields=asks, is_chunk=bool(event))
    reply.is_first_chunk = event == "response.created"
    if event == "response.output_text.delta":
        part = Part(document["delta"], "", document.get("logprobs"), None, line)
        reply.choices[0] = _choice(part, None)
    whole = document.get("response") if event else document
    if not whole or whole.get("status") in ("in_progress", "queued"):
        return reply
    status, details = str(whole.get("status") or "completed"), whole.get("incomplete_details") or {}
    reason = details.get("reason") or {"incomplete": "other", "failed": "error"}.get(status, status)
    choice = reply.choices[0] = _choice(Part(""), reason, error_in(whole))
    for place, item in enumerate(whole["output"]):
        if item["type"] == "function_call":
            choice.calls[place] = _call(item)
        for piece in item.get("content") or ():
            text = _text(piece.get("text") or piece.get("refusal"))
            text, thought = ("", text) if item["type"] == "reasoning" else (text, "")
            choice.parts += _choice(
                Part(text, thought, piece.get("logprobs"), None, line), None
            ).parts
    usage = whole.get("usage") or {}
    reply.is_cumulative, reply.model_name = True, str(whole.get("model") or "") or None
    reply.settings = {key: whole[key] for key in _ECHOED_SETTINGS if whole.get(key) is not None}
    reply.prompt_length = _count("input_tokens", usage.get("input_tokens"))
    reply.output_length = _count("output_tokens", usage.get("output_tokens"))
    return reply


def _gemini(document: Document, line: int) -> Reply:
    fields = snake_case(document)
    asks = '"responseLogprobs": true and "logprobs": 20'
    name = str(fields.get("model_version") or "") or None
    reply = Reply("gemini", {}, name, asks, stream_id=fields.get("response_id"), is_chunk=None)
    if blocked := snake_case(fields.get("prompt_feedback") or {}).get("block_reason"):
        reply.choices[0] = Choice([], {}, "content_filter", str(blocked).lower())
    for item in map(snake_case, fields.get("candidates") or ()):
        parts = list(map(snake_case, (item.get("content") or {}).get("parts") or ()))
        text, thoughts = (_text([p for p in parts if bool(p.get("thought")) == x]) for x in (0, 1))
        entries = _gemini_entries(snake_case(item.get("logprobs_result") or {}))
        choice = _choice(Part(text, thoughts, entries, None, line), item.get("finish_reason"))
        choice.calls = _whole_calls(filter(None, (part.get("function_call") for part in parts)))
        reply.choices[_index(item)] = choice
    usage = snake_case(fields.get("usage_metadata") or {})
    reply.is_chunk = None if reply.is_finished else True
    reply.prompt_length = _count("promptTokenCount", usage.get("prompt_token_count"))
    reply.output_length = _count("candidatesTokenCount", usage.get("candidates_token_count"))
    return reply


def _gemini_entries(result: Document) -> list[dict[str, Any]]:
    def entry(item: Document) -> dict[str, Any]:
        # Gemini's JSON leaves out a field that is zero or empty.
        logprob = item.get("logProbability") or item.get("log_probability") or 0.0
        token_id = item.get("tokenId", item.get("token_id"))
        return {"token": item.get("token") or "", "id": token_id, "logprob": logprob}

    chosen = result.get("chosen_candidates") or ()
    tops = result.get("top_candidates") or [{}] * len(chosen)
    return [
        entry(own) | {"top_logprobs": list(map(entry, top.get("candidates") or ()))}
        for own, top in zip(chosen, tops, strict=True)
    ]


def _sglang(document: Document, line: int) -> Reply:
    """SGLang's /generate. Each chunk of a stream repeats all before it."""

    def entry(triple: Any) -> dict[str, Any]:
        logprob, token_id, text = triple
        if text is None:
            return {"token": f"token_id:{token_id}", "logprob": logprob}
        return {"token": text, "id": token_id, "logprob": logprob}

    meta = document["meta_info"]
    chosen = meta.get("output_token_logprobs") or ()
    tops = meta.get("output_top_logprobs") or [()] * len(chosen)
    entries = [
        entry(own) | {"top_logprobs": list(map(entry, top or ()))}
        for own, top in zip(chosen, tops, strict=True)
    ]
    reason = (meta.get("finish_reason") or {}).get("type")
    choice = _choice(Part(document.get("text") or "", "", entries, None, line), reason)
    asks = '"return_logprob": true and "top_logprobs_num": 20'
    reply = Reply("sglang-generate", {0: choice}, None, asks, stream_id=meta.get("id"))
    reply.is_chunk, reply.is_cumulative = None if reason else True, True
    reply.prompt_length = _count("prompt_tokens", meta.get("prompt_tokens"))
    reply.output_length = _count("completion_tokens", meta.get("completion_tokens"))
    return reply
