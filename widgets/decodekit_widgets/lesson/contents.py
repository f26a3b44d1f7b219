"""The HTML of every position of a page, with each distinct line stored once.

Positions that share a prefix share most lines: its tokens, the model's own probabilities, and the
columns and charts of the stages that are set alike. `static/lesson.js` reads this format.
"""

import gzip
import json
from base64 import b64encode
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class View:
    """All that one position shows. Each number is a fragment's."""

    summary: int
    overview: int
    origins: int
    details: dict[str, int]  # by "step:sample"


class Contents:
    def __init__(self) -> None:
        self.views: dict[str, View] = {}
        self._lines: dict[str, int] = {}
        self._fragments: dict[tuple[int, ...], int] = {}

    def add(self, html: str) -> int:
        """Store a fragment of HTML, and return its number."""
        lines = tuple(self._lines.setdefault(line, len(self._lines)) for line in html.split("\n"))
        return self._fragments.setdefault(lines, len(self._fragments))

    def html(self, fragment: int) -> str:
        lines = list(self._lines)
        return "\n".join(lines[number] for number in list(self._fragments)[fragment])

    def packed(self) -> str:
        """As JSON, gzipped, in base64."""
        views = {key: asdict(view) for key, view in self.views.items()}
        data = {"lines": list(self._lines), "fragments": list(self._fragments), "views": views}
        text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
        return b64encode(gzip.compress(text.encode(errors="replace"), mtime=0)).decode()
