"""Prompts × settings × paired seeds as a table, and the way back from a row to its trace."""

from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from decodekit.analysis.sweep.grid import (
    Cell,
    is_nan,
    make_cells,
    parsed,
    read_grid,
    read_prompts,
    settings_in,
    settings_table,
)
from decodekit.analysis.sweep.measures import DERIVED
from decodekit.analysis.sweep.metrics import Metrics, check_metrics, measured, read_references
from decodekit.analysis.sweep.runs import Sample, Task, batches, run_batch
from decodekit.analysis.workers import check_executor, run_on
from decodekit.checks.values import SEED, Number, expect, flag, plain
from decodekit.checks.wording import warn
from decodekit.config.options import OPTIONS, SweepKeywords
from decodekit.config.settings import Settings
from decodekit.draw.noise import key, new_seed
from decodekit.loop import Run
from decodekit.models.base import Model, check_model
from decodekit.trace import Trace

_RESERVED = {
    *("prompt", "cell", "sample", "preset", *OPTIONS, *Sample._fields),
    *("samples", *DERIVED),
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
    functions of `(text)` or `(text, reference)`, and `references` holds each prompt's wanted
    answer. An interrupt returns the rows that are finished.
    """
    from tqdm.auto import tqdm

    check_model(model)
    check_executor(executor)
    metrics = check_metrics(metrics, references is not None, _RESERVED)
    samples = Number(1, whole=True)("samples", samples)
    seed = new_seed() if seed is None else SEED("seed", seed)
    quiet, given = not flag("progress", progress), read_prompts(prompts)
    wanted = read_references(references, len(given), metrics)
    points = read_grid(grid, len(given) * samples)
    cells = make_cells(model, given, prompts, points, Settings.merge(settings, values))
    seeds, total = _first_seeds(cells[0], seed), len(given) * len(cells) * samples

    work = batches(_tasks(cells, seeds, samples))
    results = run_on(executor, run_batch, [model], work)
    finished: dict[int, Sample] = {}

    def table() -> pd.DataFrame:
        index = prompts.index if isinstance(prompts, pd.Series) else None
        frame = _table(finished, cells, seeds, samples, index)
        places = (row // (len(cells) * samples) for row in sorted(finished))
        return measured(frame, metrics, wanted and [wanted[place] for place in places])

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
    ids, prompt = list(parsed(fields["token_ids"])), fields["prompt"]
    blank = is_nan(prompt)  # an empty prompt, or one such as "None" that pandas misread
    if not blank and isinstance(plain(prompt), int | float):
        raise _misread(prompt)
    trace = Trace.complete(Run.start(model, "" if blank else prompt, settings_in(fields)), model)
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


def _misread(prompt: Any) -> ValueError:
    return ValueError(
        f"The row's prompt is {prompt}, which is not text. Read a CSV file with "
        "dtype={'prompt': str, 'text': str}, keep_default_na=False, na_values=['']."
    )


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
