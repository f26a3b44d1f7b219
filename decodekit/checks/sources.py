"""What users pass in place of a file, and how any file's bytes become text."""

import io
import json
import os
import re
from typing import IO, Any

# A line break, or how JSON, YAML, a Modelfile, a stream of events or a command line starts.
_CONTENT = re.compile(r"[\r\n]|^\ufeff?\s*($|[{\[]|data:|\w+: |(?i:PARAMETER|FROM) )|\s--?[a-z]")
# One word with a slash or a suffix, or anything with a suffix that these files have.
_FILE_NAME = re.compile(
    r"(?i)^\S*[/\\]\S*$|^\S*\.\w+$|(\.(jsonl?|ya?ml|gz|sse|log|txt)|Modelfile)$"
)
_LONGEST_PATH = 4096


def is_path(source: Any) -> bool:
    """A string may be a file's name, or what the file would hold."""
    if not isinstance(source, str) or len(source) > _LONGEST_PATH:
        return isinstance(source, os.PathLike)
    is_named = not _CONTENT.search(source) and _FILE_NAME.search(source)
    return bool(is_named) or os.path.exists(os.path.expanduser(source))  # noqa: PTH110, PTH111


def as_text(stream: Any, errors: str = "strict", newline: str | None = None) -> IO[str]:
    """A binary stream in UTF-8, UTF-16 or UTF-32, with any BOM and any line ends, as text."""
    buffered = io.BufferedReader(stream)
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)[:4]), errors, newline)
