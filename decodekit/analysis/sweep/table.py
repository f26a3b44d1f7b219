"""Prompts × settings × paired seeds as a table, and the way back from a row to its trace."""

from ast import literal_eval
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from decodekit.analysis.sweep.grid import Cell, make_cells, read_grid, read_prompts, settings_table
from decodekit.analysis.sweep.references import COLUMNS, against, read_references
from decodekit.analysis.sweep.runs import Sample, Task, batches, run_batch
from decodekit.analysis.sweep.workers import run_on
from decodekit.checks.values import SEED, Number, expect, flag, plain
from decodekit.checks.wording import warn
from decodekit.config.options import OPTIONS, SweepKeywords
from decodekit.config.settings import Settings
from decodekit.draw.noise import key, new_seed
from decodekit.loop import Run
from decodekit.models.base import Model, check_model
from decodekit.trace import Trace

Metrics = Mapping[str, Callable[[str], Any]]

_SETTINGS = ("preset", *OPTIONS)
_RESERVED = {
    *("prompt", "cell", "sample", *_SETTINGS, *Sample._fields),
    *("samples", "logprob_per_token", "self_bleu", "distinct_1", "distinct_2", "distinct_3"),
}


def sweep(
    model: Model,
    prompts: Any,
    grid: Any,
    samples: int = 8,
    seed: int | None = 0,
    executor: Executor | None = None,
    *,
    settings: Settings | None = None,
    metrics: Metrics | None = None,
    references: Any = None,
    progress: bool = True,
    **values: Unpack[SweepKeywords],
) -> pd.DataFrame:
    """Decode each prompt `samples` times in each cell of `grid`, and return a row per sample.

    `grid` maps settings to lists of values, or lists cells (dicts or `Settings`), or maps names
    to cells. Other keywords are settings for every cell. `metrics` maps column names to
    functions of the text, and `references` holds each prompt's wanted text or texts. An interrupt
    returns the rows that are finished.
    """
    from tqdm.auto import tqdm

    _check(model, executor, metrics, () if references is None else COLUMNS)
    samples = Number(1, whole=True)("samples", samples)
    seed = new_seed() if seed is None else SEED("seed", seed)
    quiet, given = not flag("progress", progress), read_prompts(prompts)
    wanted = read_references(references, len(given))
    points = read_grid(grid, len(given) * samples)
    cells = make_cells(model, given, prompts, points, Settings.merge(settings, values))
    seeds, total = _first_seeds(cells[0], seed), len(given) * len(cells) * samples

    work = batches(_tasks(cells, seeds, samples))
    serial = (result for batch in work for result in run_batch(model, batch))
    results = serial if executor is None else run_on(executor, model, work)
    finished: dict[int, Sample] = {}

    def table() -> pd.DataFrame:
        index = prompts.index if isinstance(prompts, pd.Series) else None
        frame = _table(finished, cells, seeds, samples, index)
        if wanted:
            own = (wanted[row // (len(cells) * samples)] for row in sorted(finished))
            frame[list(COLUMNS)] = against(frame["text"], own).set_axis(frame.index)
        return _measured(frame, metrics or {})

    try:
        with closing(results), tqdm(total=total, unit="sample", disable=quiet) as bar:
            for rows, sample in results:
                finished.update(dict.fromkeys(rows, sample))
                bar.update(len(rows))
    except KeyboardInterrupt:
        warn(f"The sweep was interrupted. Returning {len(finished):,} of its {total:,} rows.")
    except Exception as error:
        if finished:
            vars(error)["rows"] = table()
            error.add_note(f"{len(finished):,} finished rows are in this error's `rows` attribute.")
        raise
    frame = table()
    frame.attrs["interrupted"] = len(finished) < total
    return frame


def reopen(model: Model, row: Any) -> Trace:
    """Generate one row of a sweep again, such as `rows.iloc[3]`, with every step recorded."""
    if isinstance(row, pd.DataFrame) and len(row) == 1:
        row = row.iloc[0]
    fields = row._asdict() if hasattr(row, "_asdict") else row
    expect(fields, pd.Series | Mapping, "one row, such as rows.iloc[0]")
    for name in ("prompt", "seed", "token_ids"):
        if name not in fields:
            raise ValueError(f"The row has no {name!r}. Pass a whole row from dk.sweep.")
    # NaN marks a column from another sweep, or a None that has been through a file.
    given = {n: _parsed(fields[n]) for n in _SETTINGS if n in fields and not _is_nan(fields[n])}
    given |= {n: _pattern(fields[n]) for n in ("regex", "json_schema") if given.get(n) is not None}
    ids, prompt = list(_parsed(fields["token_ids"])), fields["prompt"]
    blank = _is_nan(prompt)  # an empty prompt, or one such as "None" that pandas misread
    if not blank and isinstance(plain(prompt), int | float):
        raise _misread(prompt)
    trace = Trace.complete(Run.start(model, "" if blank else prompt, Settings(**given)), model)
    if trace.token_ids == ids:
        return trace
    if blank:
        raise _misread(prompt)
    note = (
        "Run again, this sample came out differently, so its recorded tokens were forced. Either "
        "rounding in the batch decided a near tie, or the model is not the one that was swept."
    )
    warn(note)
    return replace(trace.rerun(forced_token_ids=ids), notes=(note,))


def _parsed(value: Any) -> Any:
    """A CSV file holds tuples, and the values of a mixed column, as their repr."""
    try:
        return literal_eval(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError):
        return value  # a word, such as a preset's name


def _pattern(value: Any) -> Any:
    """A pattern such as "[1,2]" is no repr. pandas reads one such as "12" as a number."""
    if isinstance(plain(value), int | float):
        raise ValueError(
            f"The row's regex is {value}, which is not text. Read with dtype={{'regex': str}}."
        )
    return value


def _misread(prompt: Any) -> ValueError:
    return ValueError(
        f"The row's prompt is {prompt}, which is not text. Read a CSV file with "
        "dtype={'prompt': str, 'text': str}, keep_default_na=False, na_values=['']."
    )


def _is_nan(value: Any) -> bool:
    return value is not None and pd.api.types.is_scalar(value) and bool(pd.isna(value))


def _check(model: Any, executor: Any, metrics: Any, taken: tuple[str, ...]) -> None:
    check_model(model)
    if not isinstance(executor, Executor | None):
        raise ValueError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    if not isinstance(metrics, Mapping | None) or not all(map(callable, (metrics or {}).values())):
        raise ValueError("metrics must map column names to functions of the text.")
    for name in _RESERVED.union(taken).intersection(metrics or ()):
        raise ValueError(f"The metric {name!r} has the name of a built-in column. Rename it.")


def _first_seeds(cell: Cell, seed: int) -> list[int]:
    """Sample i of a prompt has this seed plus i in every cell.

    Prompts get unrelated seeds: shared noise would favour the same tokens in all of them.
    """
    seen, seeds = Counter[str](), []
    for prompt in cell.prompts:
        text = prompt.given if isinstance(prompt.given, str) else repr(prompt.given)
        seeds.append(key("sweep", seed, str(text), seen[text]) % 1_000_000_000)
        seen[text] += 1
    return seeds


def _tasks(cells: list[Cell], seeds: list[int], samples: int) -> Iterator[Task]:
    """In table order. One prompt's runs are neighbours, so they share batches and the cache."""
    row = 0
    for place, first_seed in enumerate(seeds):
        for cell in cells:
            random = cell.settings.sampling or cell.settings.xtc_probability or cell.settings.stages
            span = 1 if random else samples
            for sample in range(0, samples, span):
                rows = range(row, row := row + span)
                yield Task(
                    rows, cell.label, cell.prompts[place], cell.settings, first_seed + sample
                )


def _table(
    finished: dict[int, Sample],
    cells: list[Cell],
    seeds: list[int],
    samples: int,
    index: pd.Index | None,
) -> pd.DataFrame:
    rows = np.array(sorted(finished), int)
    prompt, cell, sample = np.unravel_index(rows, (len(seeds), len(cells), samples))
    frame = settings_table(cells).take(cell).reset_index(drop=True)
    frame.insert(0, "prompt", pd.Series([cells[0].prompts[place].given for place in prompt]))
    frame["sample"], frame["seed"] = sample, np.array(seeds)[prompt] + sample
    frame = frame.join(pd.DataFrame([finished[row] for row in rows], columns=Sample._fields))
    return frame if index is None else frame.set_axis(index.take(prompt))


def _measured(frame: pd.DataFrame, metrics: Metrics) -> pd.DataFrame:
    """Metrics run here and not in workers, so they need not be picklable."""
    for name, metric in metrics.items():
        values, errors = [], []
        for text in frame["text"]:
            try:
                values.append(metric(text))
            except KeyboardInterrupt:
                warn(f"Interrupted while measuring {name!r}. Returning the rows without it.")
                return frame
            except Exception as error:  # the samples cost far more than the metric
                values.append(np.nan)
                errors.append(f"{error!r} on {text!r:.60}")
        if errors:
            warn(f"The metric {name!r} is NaN in {len(errors):,} rows. It raised {errors[0]}.")
        frame[name] = values
    return frame
