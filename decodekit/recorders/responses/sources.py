"""Whatever holds replies or a request, as JSON values: a file, text, objects, or many of them."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from decodekit.checks import limits
from decodekit.checks.sources import as_text, is_path
from decodekit.recorders.responses.scanning import Found, Skipped, scan

_GZIP = b"\x1f\x8b"
# Against gzip bombs: past the first size in bytes, the compression ratio is limited.
_ANY_RATIO, _MAX_RATIO = 2**28, 200


def values_in(source: Any, on_read: Callable[[int], object] = int) -> Iterator[Found | Skipped]:
    """`on_read` gets the size of each read from a file, before any decompression."""
    if is_path(source):
        path = Path(source).expanduser()
        if path.is_dir():
            raise ValueError(f"{str(source)!r} is a folder. Name one file.")
        with path.open("rb") as file:
            yield from _in_bytes(file, on_read)
    elif hasattr(source, "read"):
        is_text = isinstance(source.read(0), str)
        yield from scan(source) if is_text else _in_bytes(source, on_read)
    elif isinstance(source, Iterable) and not _is_one(source):
        for place, item in enumerate(source, 1):
            yield from (found._replace(line=place) for found in _in_item(item))
    else:
        yield from _in_item(source)


def _is_one(source: Any) -> bool:
    return isinstance(source, str | bytes | Mapping) or hasattr(source, "model_dump")


def _in_item(item: Any) -> Iterator[Found | Skipped]:
    if isinstance(item, bytes):
        yield from _in_bytes(io.BytesIO(item), int)
    elif isinstance(item, str):
        yield from scan(io.StringIO(item, None))
    elif _is_one(item) or isinstance(item, list | tuple):
        try:
            yield Found(1, json.loads(json.dumps(item, default=_plain)))
        except (ValueError, TypeError, RecursionError) as error:
            yield Skipped(1, f"it cannot be written as JSON: {error}")
    else:
        kinds = "a file, JSON, a dict or the client's object"
        yield Skipped(1, f"it must be {kinds}, not {type(item).__name__}")


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # the clients of OpenAI, Ollama and Gemini
        return value.model_dump(warnings=False)
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _in_bytes(file: Any, on_read: Callable[[int], object]) -> Iterator[Found | Skipped]:
    own = _Counted(file, on_read)
    stream: Any = io.BufferedReader(own)
    if not stream.peek(2).startswith(_GZIP):
        return scan(as_text(stream, "surrogateescape"))

    def check(_: int) -> None:
        most = min(max(_ANY_RATIO, _MAX_RATIO * own.count), limits.LOG_BYTES)
        if inflated.count > most:
            raise OverflowError(f"The file is too large: it inflates to over {most:,} bytes.")

    inflated = _Counted(gzip.GzipFile(fileobj=stream), check)
    return _with_damage(scan(as_text(inflated, "surrogateescape")), inflated)


def _with_damage(found: Iterator[Found | Skipped], file: "_Counted") -> Iterator[Found | Skipped]:
    line = 0
    try:
        for item in found:
            line = item.line
            yield item
    except OverflowError as error:
        raise ValueError(str(error)) from None
    if file.damage:
        yield Skipped(line + 1, f"the compressed file breaks off here: {file.damage}")


class _Counted(io.RawIOBase):
    """Counts the bytes read, and leaves its stream open. Damage in a gzip file acts as its end."""

    def __init__(self, stream: Any, on_read: Callable[[int], object]) -> None:
        self.count, self.damage = 0, ""
        self._read, self._on_read = getattr(stream, "read1", stream.read), on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = b"" if self.damage else self._read(len(buffer))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            data, self.damage = b"", str(error)
        buffer[: len(data)] = data
        self.count += len(data)
        self._on_read(len(data))
        return len(data)
