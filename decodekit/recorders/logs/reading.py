"""`read_log`: go through a log once, and keep a row for each reply."""

from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from decodekit.checks.sources import is_path
from decodekit.checks.wording import warn
from decodekit.models.base import Model, check_model
from decodekit.recorders.logs.log import Log, Place, SpillFile
from decodekit.recorders.logs.rows import LogRow, row_of
from decodekit.recorders.responses.exchanges import Exchange, exchanges
from decodekit.recorders.responses.scanning import Found, Skipped
from decodekit.recorders.responses.sources import values_in

_MAX_SKIPPED = 100_000  # in a row


def read_log(path_or_iterable: Any, model: Model | None = None, *, progress: bool = True) -> Log:
    """Read a file of JSON lines or a JSON array, gzipped or not, a DataFrame, or any iterable.

    A line is a reply, a request with its reply, a Batch result, or a chunk of a stream. `model`
    is used only for `log[i]`. An interrupt returns what has been read, with a warning.
    """
    if model is not None:
        check_model(model)
    source, spill = path_or_iterable, SpillFile()
    size = Path(source).expanduser().stat().st_size if is_path(source) else None
    total = len(source) if isinstance(source, list | tuple | pd.DataFrame | pd.Series) else size
    units: dict[str, Any] = (
        {"unit": " replies"} if size is None else {"unit": "B", "unit_scale": True}
    )
    rows: list[tuple[LogRow, Place]] = []
    skipped: list[Skipped] = []
    with tqdm(total=total, delay=1, leave=False, disable=not progress, **units) as bar:
        values = values_in(_records(source), int if size is None else bar.update)
        try:
            in_a_row = 0
            for item in exchanges(values, _Requests(spill)):
                if isinstance(row := _row(item), Skipped):
                    skipped.append(row)
                    if (in_a_row := in_a_row + 1) > _MAX_SKIPPED:
                        raise ValueError(
                            f"This is no log: {_MAX_SKIPPED:,} lines in a row hold no reply. Of "
                            f"line {row.line:,}, {row.reason}."
                        )
                else:
                    in_a_row = 0
                    rows.append((row, spill.put(item)))
                if size is None:
                    bar.update()
        except KeyboardInterrupt:
            warn(f"Interrupted. Returning the {len(rows):,} replies that were read.")
    if skipped and not rows:
        line, reason = min(skipped)
        warn(f"No reply was found. See log.skipped; of line {line:,}, {reason.rstrip('.')}.")
    return Log(rows, spill, skipped, model)


def _row(item: Exchange | Skipped) -> LogRow | Skipped:
    try:
        return item if isinstance(item, Skipped) else row_of(item)
    except ValueError as error:
        return Skipped(item.line, str(error))


def _records(source: Any) -> Any:
    """A table's empty cell is a field that its record lacks."""
    if not isinstance(source, pd.DataFrame):
        return source
    rows = source.itertuples(index=False, name=None)
    names = list(map(str, source.columns))
    return (
        {k: v for k, v in zip(names, row, strict=True) if pd.isna(v) is not True} for row in rows
    )


class _Requests(MutableMapping[Any, Found]):
    """A Batch's requests wait in the spill file, since all of them come before the first result."""

    def __init__(self, spill: SpillFile) -> None:
        self._spill, self._places = spill, dict[Any, Place]()

    def __getitem__(self, key: Any) -> Found:
        found: Found = self._spill.get(self._places[key])
        return found

    def __setitem__(self, key: Any, found: Found) -> None:
        self._places[key] = self._spill.put(found)

    def __delitem__(self, key: Any) -> None:
        del self._places[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
