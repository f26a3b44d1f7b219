"""A log that has been read: a row for each reply, with the rest of it in a temporary file."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import replace
from threading import Lock
from typing import Any

import pandas as pd

from decodekit.checks.values import Number
from decodekit.checks.wording import plural
from decodekit.models.base import Model
from decodekit.recorders.logs.rows import SETTINGS, LogRow
from decodekit.recorders.logs.summary import summarise
from decodekit.recorders.responses.exchanges import Exchange
from decodekit.recorders.responses.reading import trace_of
from decodekit.recorders.responses.scanning import Skipped
from decodekit.trace import Trace

Place = tuple[int, int]  # in the file: an offset and a size


class SpillFile:
    """Keeps values out of memory. The source may be gone, or changed, when a reply is opened."""

    def __init__(self) -> None:
        self._file, self._size, self._lock = tempfile.TemporaryFile(), 0, Lock()  # noqa: SIM115
        self._is_at_end = True
        weakref.finalize(self, self._file.close)

    def put(self, value: Any) -> Place:
        if not self._is_at_end:
            self._is_at_end = self._file.seek(self._size) == self._size
        size = self._file.write(pickle.dumps(value))
        self._size += size
        return self._size - size, size

    def get(self, place: Place) -> Any:
        with self._lock:
            self._is_at_end = False
            self._file.seek(place[0])
            return pickle.loads(self._file.read(place[1]))


class Log:
    """From `read_log`. `log[i]` is the trace of row `i` of `to_frame()`."""

    def __init__(
        self,
        rows: list[tuple[LogRow, Place]],
        spill: SpillFile,
        skipped: list[Skipped],
        model: Model | None,
    ) -> None:
        rows.sort(key=lambda pair: pair[0].line)
        self.rows, self._places = [row for row, _ in rows], [place for _, place in rows]
        self.skipped, self.model, self._spill = sorted(skipped), model, spill

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Trace:
        return self.open(index, self.model)

    def __iter__(self) -> Iterator[Trace]:
        return (self[index] for index in range(len(self)))

    def open(self, index: int, model: Model | None, uses_entries: bool = True) -> Trace:
        """On an error, it tries again without the model, the request or the log-probabilities."""
        if not -len(self) <= (index := Number(whole=True)("The index", index)) < len(self):
            raise IndexError(f"The log has {len(self):,} replies, so none has the index {index}.")
        exchange: Exchange = self._spill.get(self._places[index])
        bare = exchange._replace(request={}, reply=replace(exchange.reply, settings=None))
        notes: tuple[str, ...] = ()
        for source, own, has_entries, without in (
            (exchange, model, uses_entries, ""),
            (exchange, None, uses_entries, "the model"),
            (bare, None, uses_entries, "its request"),
            (exchange, None, False, "its log-probabilities"),
        ):
            try:
                trace = trace_of(source, own, has_entries)[0]
            except ValueError as error:
                notes = notes or (str(error),)
            else:
                said = (f"It is opened without {without}. {note}" for note in notes)
                return replace(trace, notes=(*said, *trace.notes))
        trace = trace_of(bare, None, False)[0]
        return replace(trace, notes=(f"Only its text is opened. {notes[0]}", *trace.notes))

    def to_frame(self) -> pd.DataFrame:
        """A row per reply. `finding` is the kind of the first alarm that its text shows."""
        frame = pd.DataFrame(self.rows, columns=LogRow._fields, dtype=object)
        stated = pd.DataFrame([dict(row.settings) for row in self.rows], dtype=float)
        counts = dict.fromkeys(("prompt_tokens", "prompt_characters"), "Int64")
        frame = frame.drop(columns=["form", "settings"]).astype(
            counts | {"line": int, "choice": int}
        )
        # llama-server writes its float32 numbers with the digits of a float64.
        return frame.join(stated[[name for name in SETTINGS if name in stated]].round(6))

    def summary(self) -> pd.DataFrame:
        """A row per kind of fault, commonest first, with where it concentrates and what to try."""
        return summarise(self.to_frame(), self.rows, lambda i: self.open(i, None, False))

    def __repr__(self) -> str:
        found = sum(row.finding is not None for row in self.rows)
        replies = "1 reply" if len(self) == 1 else f"{len(self):,} replies"
        skipped = plural(len(self.skipped), "line")
        return f"<Log of {replies}, {found:,} with a finding; {skipped} skipped>"
