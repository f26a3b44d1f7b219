"""The JSON values in a stream of text, one at a time, with whatever framing people save them in."""

import ast
import json
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from decodekit.checks import limits
from decodekit.checks.wording import shortened

_CHUNK = 2**20  # characters read at a time
_AHEAD = 2**14  # characters of lookahead, so that no framing is cut in two
_LONGEST_SKIPPED = 4 * limits.REPLY_CHARACTERS  # a longer line means that this is no log
# Between values: space, commas, server-sent events, a code fence, and the head of `curl -i`.
_BETWEEN = re.compile(
    r"(?:[\s,\ufeff]++|data:|\[DONE\]|(?:event|id|retry|):.*+|```\w*+"
    r"|HTTP/[\d.]+ \d{3}.*+(?:\n[\w-]+:.*+)*+)*+"
)
_START = re.compile(r"""\{|\[\s*[\[\]{"']|\"""")
_PREFIX = re.compile(r"""[^\n{"]{1,400}(?=\{\s*["'])""")  # such as a logger's time and level
_PRINTED = re.compile(r"[\[\s]*\{\s*'")
_NOT_TEXT = re.compile("[\udc80-\udcff]")  # what undecodable bytes are read as
_decode = json.JSONDecoder().raw_decode


class Found(NamedTuple):
    line: int  # from 1. In a file that is one array, the element's place.
    value: Any


class Skipped(NamedTuple):
    line: int
    reason: str


def scan(stream: IO[str]) -> Iterator[Found | Skipped]:
    """A value that cannot be read is reported, and the next is looked for on the lines after it."""
    buffer = _Buffer(stream)
    buffer.skip_framing()
    in_array, place = buffer.enter_array(), 0
    while buffer.skip_framing():
        if in_array and buffer.text[buffer.at] == "]":
            buffer.move(buffer.at + 1)
            in_array = False
            continue
        place += 1
        line = place if in_array else buffer.line
        try:
            yield Found(line, buffer.read_value())
        except ValueError as error:
            yield Skipped(line, str(error))
            buffer.skip_record()


class _Buffer:
    """A buffer over the stream, with a position and its line number."""

    def __init__(self, stream: IO[str]) -> None:
        self.text, self.at, self.line = "", 0, 1
        self._stream, self._is_last = stream, False

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def skip_framing(self) -> bool:
        """False at the end of the stream."""
        while True:
            self.move(_end(_BETWEEN, self.text, self.at))
            if len(self.text) - self.at >= _AHEAD or not self._read_more():
                return self.at < len(self.text)

    def enter_array(self) -> bool:
        """Step into an array that is the whole file, as opposed to the first of its lines."""
        if not self.text.startswith("[", self.at) or not _START.match(self.text, self.at):
            return False
        first, _, rest = self.text[self.at :].partition("\n")
        if first.rstrip().endswith("]") and rest.strip():
            return False
        self.move(self.at + 1)
        return True

    def read_value(self) -> Any:
        if not _START.match(self.text, self.at):
            start = self.text[self.at : self.at + 80].partition("\n")[0]
            if (after := _end(_PREFIX, self.text, self.at)) == self.at:
                hint = ". Pass the object, not how it prints" * bool(re.match(r"\w+\(\w+=", start))
                raise ValueError(f"it is not JSON: {shortened(start, 60)!r}{hint}")
            self.move(after)
        value, end = self._printed() if _PRINTED.match(self.text, self.at) else self._json()
        if not self.text.isascii() and _NOT_TEXT.search(self.text, self.at, end):
            raise ValueError("it has bytes that are not UTF-8")
        self.move(end)
        return value

    def skip_record(self) -> None:
        """Go to the next line that is not indented under this one, and closes nothing."""
        start, passed, line = self._next_record(), 0, self.line
        while not (found := start.search(self.text, self.at)):
            kept = max(len(self.text) - _AHEAD, self.at)
            passed += kept - self.at
            limits.check(f"The length of line {line:,}", passed, _LONGEST_SKIPPED)
            self.move(kept)
            if not self._read_more():
                return self.move(len(self.text))
        return self.move(found.start() + 1)

    def _json(self) -> tuple[Any, int]:
        while True:
            try:
                return _decode(self.text, self.at)
            except RecursionError:
                raise ValueError("it is nested too deeply") from None
            except json.JSONDecodeError as error:
                problem = error.msg.removesuffix(" at").removesuffix(" starting")
                ran_out = error.pos > len(self.text) - 16 or problem.startswith("Unterminated")
                place = error.pos - self.at
            if ran_out and len(self.text) - self.at > limits.REPLY_CHARACTERS:
                raise ValueError(
                    f"it is too large; the limit is {limits.REPLY_CHARACTERS:,} characters"
                )
            if not (ran_out and self._read_more()):
                raise ValueError(f"it is not JSON, or is cut short: {problem} at character {place}")

    def _printed(self) -> tuple[Any, int]:
        """A dict as Python prints it."""
        start = self._next_record()
        while not (found := start.search(self.text, self.at)):
            if len(self.text) - self.at > limits.SETTINGS_BYTES or not self._read_more():
                break
        end = found.start() if found else len(self.text)
        source = self.text[self.at : min(end, self.at + limits.SETTINGS_BYTES)]
        try:
            return json.loads(json.dumps(ast.literal_eval(source))), end
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise ValueError(
                "it is a printed Python dict that is cut short, or holds objects. Save it with "
                "json.dumps"
            ) from None

    def _next_record(self) -> re.Pattern[str]:
        before = self.text[max(self.at - 64, 0) : self.at].rpartition("\n")[2]
        indent = len(before) if before.isspace() else 0
        return re.compile(rf"\n[ \t]{{0,{indent}}}[^\s}}\]]")

    def _read_more(self) -> bool:
        """Doubles the buffer, so that a long value takes linear time. False at the end."""
        if not self._is_last:
            size = min(max(len(self.text) - self.at, _CHUNK), limits.REPLY_CHARACTERS // 4)
            more, kept = self._stream.read(size), max(self.at - 64, 0)
            self.text, self.at, self._is_last = self.text[kept:] + more, self.at - kept, not more
        return not self._is_last


def _end(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at
