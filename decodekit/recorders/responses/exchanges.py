"""From JSON values to replies with their requests: unwrap each record, and join each stream."""

import io
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from decodekit.engines.reading import SOURCES
from decodekit.recorders.responses.formats import error_in, read_document, reader_of
from decodekit.recorders.responses.reply import Choice, Reply
from decodekit.recorders.responses.scanning import Found, Skipped, scan

PROMPT_KEYS = ("messages", "prompt", "input", "contents", "input_ids", "text")
# The keys under which a record may hold its reply and its request, likeliest first.
_REPLY_KEYS = (
    *("response", "reply", "res", "completion", "output", "result", "answer", "chunks"),
    *("response_body", "body", "data", "text"),
)
_REQUEST_KEYS = ("request", "req", "request_body", "input", "kwargs", "payload", "body")
_JSON_STARTS = ("{", "[", "data:", "event:", "HTTP/")
_MAX_OPEN_STREAMS = 256  # past this many at once, the oldest is taken to be cut
_DEPTH = 4
_NO_REPLY = "it is a request with no reply of a server"


class Exchange(NamedTuple):
    line: int
    reply: Reply
    request: Mapping[str, Any]  # empty if it is unknown
    is_whole_request: bool = True  # False if only some of its fields were logged


class _Failure(NamedTuple):
    """An error, which may be the end of the stream before it."""

    line: int
    message: str


def exchanges(
    values: Iterable[Found | Skipped], batch: MutableMapping[Any, Found] | None = None
) -> Iterator[Exchange | Skipped]:
    """A stream is yielded when it has ended, so lines can be out of order.

    `batch` holds the lines of a Batch's input by their custom_id, until their results come.
    """
    batch = {} if batch is None else batch
    yield from _joined(item for value in values for item in _unwrapped(value, batch))
    yield from (Skipped(found.line, _NO_REPLY) for found in batch.values())


def request_in(value: Any) -> Mapping[str, Any] | None:
    """It may be JSON in a string, or be the body of a record that also has the URL."""
    value = next(iter(_parsed(value)), None) if isinstance(value, str) else value
    if isinstance(value, dict) and value.keys().isdisjoint(PROMPT_KEYS):
        inner = (request_in(value.get(key)) for key in ("body", "json", "data"))
        return next(filter(None, inner), value)
    return value if isinstance(value, dict) else None


def _unwrapped(
    found: Found | Skipped, batch: MutableMapping[Any, Found]
) -> list[Exchange | Skipped | _Failure]:
    if isinstance(found, Skipped):
        return [found]
    line, record = found
    if isinstance(record, str) and len(inner := _parsed(record)) == 1:  # it was encoded twice
        record = inner[0]
    try:
        if reader_of(record) and "request" not in record and "messages" not in record:
            reply = read_document(record, line)
            # llama-server's own reply has its prompt, and the Responses API's has settings.
            is_flat = "prompt" in record and reply.form not in ("llama.cpp", "openai-responses")
            return [Exchange(line, reply, _request_fields(record) if is_flat else {}, False)]
        if isinstance(record, dict) and "custom_id" in record and "url" in record:
            batch[str(record["custom_id"])] = Found(line, record.get("body"))
            return []
        return _in_record(line, record, batch)
    except ValueError as error:
        return [Skipped(line, str(error))]


def _in_record(
    line: int, record: Any, batch: MutableMapping[Any, Found]
) -> list[Exchange | Skipped | _Failure]:
    request, is_whole = None, True
    if isinstance(record, list) and len(record) == 2 and _is_request(record[0]):
        request, record = request_in(record[0]), record[1]
    elif isinstance(record, dict):
        asked = batch.pop(str(record.get("custom_id")), Found(line, None)).value
        request = next(
            filter(None, map(request_in, (asked, *map(record.get, _REQUEST_KEYS)))), None
        )
        if not request or reader_of(request):
            request, is_whole = _request_fields(record), False
    documents = _documents(record) or _plain_reply(record)
    if not documents:
        raise ValueError(_why_no_reply(record))
    parts = [
        Exchange(line, read_document(document, line), request or {}, is_whole)
        if reader_of(document)
        else _Failure(line, error_in(document))
        for document in documents
    ]
    if isinstance(record, dict) and error_in(record) and documents == [record]:
        return [parts[0]]
    joined = [*_joined(parts)] or [Skipped(line, "it has no choices")]
    return [item._replace(line=line) for item in joined]


def _documents(value: Any, depth: int = _DEPTH) -> list[Mapping[str, Any]]:
    """The server's own objects inside a record: replies, chunks and errors."""
    if reader_of(value):
        return [value]
    items = _parsed(value) if isinstance(value, str) else value
    if depth and isinstance(items, list):
        return [document for item in items for document in _documents(item, depth - 1)]
    if not isinstance(value, dict):
        return []
    inner = (_documents(value[key], depth - 1) for key in _REPLY_KEYS if depth and key in value)
    return next(filter(None, inner), None) or ([value] if error_in(value) else [])


def _parsed(text: str) -> list[Any]:
    """The JSON values in a string, such as a logged body or a stream's events."""
    if not text.lstrip().startswith(_JSON_STARTS):
        return []
    return [found.value for found in scan(io.StringIO(text, None)) if isinstance(found, Found)]


def _plain_reply(record: Any) -> list[Mapping[str, Any]]:
    """An application's own log may have only the text, beside the prompt."""
    if not isinstance(record, dict):
        return []
    # A "text" alone could be anything, and so could a "body".
    keys = [key for key in _REPLY_KEYS if key not in ("body", "data") and key in record]
    text = next((record[key] for key in keys if isinstance(record[key], str)), None)
    others = {*PROMPT_KEYS, "request", "finish_reason"} - {"text"}
    if text is None or record.keys().isdisjoint(others):
        return []
    choice = {"message": {"content": text}, "finish_reason": record.get("finish_reason")}
    return [{"choices": [choice], "model": record.get("model")}]


def _why_no_reply(record: Any) -> str:
    if _is_request(record):
        return _NO_REPLY
    held = f"Its keys are {list(record)!r:.200}" if isinstance(record, dict) else f"{record!r:.60}"
    return f"it is no reply of OpenAI, vLLM, SGLang, llama-server, Ollama or Gemini. {held}"


def _is_request(value: Any) -> bool:
    request = request_in(value)
    return (
        bool(request) and not reader_of(request) and any(k in (request or ()) for k in PROMPT_KEYS)
    )


def _request_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """A flat record's request fields, without the log's own, such as a timestamp."""
    return {key: value for key, value in record.items() if _is_request_key(key)}


@lru_cache(1024)
def _is_request_key(key: str) -> bool:
    forms = (SOURCES[name] for name in ("vllm", "llama.cpp", "ollama"))
    return key in ("messages", "prompt", "input", "options") or any(key in f.keys for f in forms)


def _joined(items: Iterable[Exchange | Skipped | _Failure]) -> Iterator[Exchange | Skipped]:
    """Join each stream's chunks into one reply. Several streams may be interleaved."""
    streams: dict[Any, Exchange] = {}  # by id, or by form where the chunks have none
    last: Exchange | None = None  # the stream that the item before belonged to
    for item in items:
        before, last = last and last.reply, None
        if isinstance(item, _Failure) and before and before.choices and not before.is_finished:
            for choice in before.choices.values():
                choice.finish_reason, choice.error = choice.finish_reason or "error", item.message
        elif isinstance(item, _Failure):
            yield Skipped(item.line, f"it is an error: {item.message}")
        elif isinstance(item, Skipped) or (
            not streams and item.reply.is_chunk is False and item.reply.choices
        ):
            yield item
        else:
            reply = item.reply
            key = str(reply.stream_id or reply.form.replace("llama.cpp", "openai"))
            if key in streams and streams[key].reply.is_continued_by(reply):
                try:
                    (last := streams[key]).reply.extend(reply)
                except ValueError as error:
                    yield Skipped(item.line, str(error))
                continue
            oldest = list(streams)[:-_MAX_OPEN_STREAMS]
            for ended in [
                k for k, s in streams.items() if k in (key, *oldest) or s.reply.is_finished
            ]:
                yield from _closed(streams.pop(ended))
            if reply.is_chunk:
                last = streams[key] = item
            else:
                yield from _closed(item)
    for stream in streams.values():
        yield from _closed(stream)


def _closed(exchange: Exchange) -> Iterator[Exchange | Skipped]:
    """A stream that gets no more chunks. Without a finish reason, it was cancelled."""
    reply = exchange.reply
    if not reply.choices:
        if not reply.prompt_length:  # a chunk that has only the usage belongs to an earlier reply
            yield Skipped(exchange.line, "it has no choices")
        return
    if start := _retry_start(reply):
        parts = reply.choices[0].parts
        cut = Reply(reply.form, {0: Choice(parts[:start], {}, "cancelled")}, reply.model_name)
        yield exchange._replace(reply=cut)
        reply.choices[0].parts = parts[start:]
        exchange = exchange._replace(line=parts[start].line)
    if reply.is_chunk:
        for choice in reply.choices.values():
            choice.finish_reason = choice.finish_reason or "cancelled"
    yield exchange._replace(reply=replace(reply, is_chunk=False))


def _retry_start(reply: Reply) -> int:
    """Where a retried request's chunks start, or 0.

    Ollama's chunks have no id, so a retry shows only as more chunks than the reply has tokens.
    """
    if reply.form != "ollama" or not reply.output_length:
        return 0
    parts, has_eos = reply.choices[0].parts, reply.choices[0].finish_reason == "stop"
    least = len(parts) - max(reply.output_length - has_eos, 1)
    if len(parts) <= reply.output_length - has_eos or least < 1:
        return 0
    # Some tokens share a chunk, so the retry may start later: after the longest wait.
    with suppress(ValueError, TypeError):
        times = [datetime.fromisoformat(part.time) for part in parts]
        return max(range(least, len(parts)), key=lambda at: times[at] - times[at - 1])
    return least
