"""Whatever holds a reply or a request, as JSON objects: one, or the chunks of a stream."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from decodekit.checks import limits
from decodekit.checks.sources import is_content

MOST_BYTES = 2**26  # about 40,000 tokens with 20 alternatives each
_MOST_CHUNKS = 4 * limits.OPEN_ENDED_STEPS
# Before each object of a stream: space, and the framing of server-sent events.
_BETWEEN = re.compile(r"(?:\s+|data:|\[DONE\]|(?:event|id|retry|):.*)*+")


def documents(source: Any, what: str) -> list[Mapping[str, Any]]:
    """From a path, JSON or an event stream as text, a dict, a client's object, or several."""
    if isinstance(source, PathLike) or (isinstance(source, str) and not is_content(source)):
        with Path(source).expanduser().open("rb") as file:
            source = file.read(MOST_BYTES + 1)
    if isinstance(source, Iterable) and not _is_one(source):
        items = list(islice(source, _MOST_CHUNKS + 1))
        limits.check(f"The number of chunks in the {what}", len(items), _MOST_CHUNKS)
    else:
        items = [source]
    found = [document for item in items for document in _objects(item, what)]
    if not found:
        raise ValueError(f"The {what} is empty.")
    return found


def _is_one(source: Any) -> bool:
    return isinstance(source, str | bytes | Mapping) or hasattr(source, "model_dump")


def _objects(item: Any, what: str) -> Iterator[Mapping[str, Any]]:
    if hasattr(item, "model_dump"):  # the clients of OpenAI and Ollama
        item = item.model_dump(warnings=False)
    for value in _parse(item, what) if isinstance(item, str | bytes) else [item]:
        for document in value if isinstance(value, list) else [value]:
            if not isinstance(document, Mapping):
                raise ValueError(
                    f"Expected the {what} as a file, JSON, a dict or the client's object, not "
                    f"{type(document).__name__}."
                )
            yield document


def _parse(content: str | bytes, what: str) -> Iterator[Any]:
    if len(content) > MOST_BYTES:
        raise ValueError(f"The {what} is too large; the limit is {MOST_BYTES:,} bytes.")
    try:
        text = (
            content if isinstance(content, str) else content.decode(json.detect_encoding(content))
        )
        text, at, decoder = text.removeprefix("\ufeff"), 0, json.JSONDecoder()
        for _ in range(_MOST_CHUNKS):
            if not (gap := _BETWEEN.match(text, at)) or gap.end() == len(text):
                return
            value, at = decoder.raw_decode(text, gap.end())
            yield value
    except RecursionError:
        raise ValueError(f"The {what} is nested too deeply.") from None
    except ValueError as error:
        raise ValueError(f"The {what} is not JSON, or is cut short: {error}.") from None
    raise ValueError(f"The {what} has too many chunks; the limit is {_MOST_CHUNKS:,}.")
