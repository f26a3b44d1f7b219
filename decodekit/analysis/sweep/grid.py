"""What a sweep covers: its prompts and its cells of settings, all checked before anything runs."""

import math
from ast import literal_eval
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import pandas as pd

from decodekit.checks import limits
from decodekit.checks.values import plain, several
from decodekit.checks.wording import warn
from decodekit.config.no_effect import InertSettingWarning, inert_settings, warn_unmodelled
from decodekit.config.options import OPTIONS
from decodekit.config.plan import inherit, switched_on
from decodekit.config.settings import ARGUMENT, IMPORTED, Settings
from decodekit.loop import prepare
from decodekit.models.base import Model
from decodekit.models.prompts import encode_prompt
from decodekit.stages.own.custom import Custom, number_names
from decodekit.tokens.prefix import Prompt

_ROWS = "Prompts × settings × samples"
_SET_BY_SWEEP = {"seed": "seed", "num_return_sequences": "samples"}


@dataclass(frozen=True)
class Cell:
    label: str
    settings: Settings
    prompts: list[Prompt]


def read_prompts(prompts: Any) -> list[Any]:
    items = [prompts] if isinstance(prompts, str) else _listed("prompts", prompts)
    for place, item in enumerate(items):
        if pd.api.types.is_scalar(item) and pd.isna(item):
            raise ValueError(
                f"{_prompt_name(prompts, place)} is missing ({item}). Drop it, as with dropna()."
            )
    return items


def read_grid(grid: Any, rows_per_cell: int) -> list[tuple[str | None, Any]]:
    """Each cell's name, if it has one, and its settings as they were given."""
    if not isinstance(grid, Mapping):
        cells = _listed("grid", grid)
        limits.check(_ROWS, rows_per_cell * len(cells), limits.SWEEP_ROWS)
        return [(None, cell) for cell in cells]
    if grid and all(isinstance(cell, Mapping | Settings) for cell in grid.values()):
        limits.check(_ROWS, rows_per_cell * len(grid), limits.SWEEP_ROWS)
        return [(str(name), cell) for name, cell in grid.items()]
    axes = [_listed(f"{name} in the grid", values) for name, values in grid.items()]
    limits.check(_ROWS, rows_per_cell * math.prod(map(len, axes)), limits.SWEEP_ROWS)
    return [(None, dict(zip(grid, point, strict=True))) for point in product(*axes)]


def make_cells(
    model: Model,
    prompts: list[Any],
    given_prompts: Any,
    grid: list[tuple[str | None, Any]],
    fixed: Settings,
) -> list[Cell]:
    cells, seen = [], Counter[str]()
    encoded: dict[tuple[Any, Any], list[Prompt]] = {}
    inert: dict[str, list[str | None]] = {}  # setting -> why it is inert, in each cell that sets it
    for name, given in grid:
        changes = _changes(given)
        label = name or ", ".join(f"{k}={_short(k, v)}" for k, v in changes.items()) or "default"
        seen[label] += 1
        label += f" ({seen[label]})" if seen[label] > 1 else ""
        with blaming(f"In the cell {label!r}"):
            settings = _merged(model, fixed, given)
        keep = settings.max_input_length, settings.chat_template_kwargs
        if keep not in encoded:
            encoded[keep] = []
            for place, prompt in enumerate(prompts):
                with blaming(_prompt_name(given_prompts, place)):
                    encoded[keep].append(encode_prompt(model, prompt, *keep))
        with blaming(f"In the cell {label!r}"):
            # Of a prompt, only its length bears on whether settings are valid.
            for extreme in (min, max):
                plan, _ = prepare(model, extreme(encoded[keep], key=_length), settings)
        reasons = inert_settings(plan)
        for setting in settings.given:
            if switched_on(settings, setting):
                inert.setdefault(setting, []).append(reasons.get(setting))
        cells.append(Cell(label, settings, encoded[keep]))
    # In a grid, a setting often has no effect in some cells, as top_p has none at temperature 0.
    for setting, why in inert.items():
        if all(why):
            warn(f"{setting} has no effect in any cell: {why[0]}.", InertSettingWarning)
    warn_unmodelled((cell.settings for cell in cells), model.generation_config)
    return cells


def settings_table(cells: list[Cell]) -> pd.DataFrame:
    """A row per cell, with the value in effect of each setting that a cell or a file gives."""
    names = dict.fromkeys(name for cell in cells for name in cell.settings.given)
    inherited = ((c.settings, name) for c in cells for name in c.settings.inherited)
    names |= dict.fromkeys(n for s, n in inherited if n != "seed" and not _is_models_eos(s, n))
    if any(cell.settings.preset for cell in cells):
        names = {"preset": None} | names
    table = {"cell": pd.Series([cell.label for cell in cells])}
    for name in names:
        values = [
            math.nan if _is_models_eos(cell.settings, name) else getattr(cell.settings, name)
            for cell in cells
        ]
        # None is a value ("off"), which a float column would turn into NaN.
        table[name] = pd.Series(values, dtype=object if None in values else None)
    return pd.DataFrame(table).join(pd.DataFrame([cell.settings.own_numbers for cell in cells]))


def setting_columns(rows: pd.DataFrame) -> list[str]:
    """Those of a sweep's rows that hold settings."""
    held = rows.get("stages", ())
    unlike = {id(stages): stages for stages in held if isinstance(stages, tuple)}
    own = (name for stages in unlike.values() for name in number_names(stages))
    return [name for name in dict.fromkeys(("preset", *OPTIONS, *own)) if name in rows]


def _is_models_eos(settings: Settings, name: str) -> bool:
    """Every preset takes it from the model, so it is no part of a cell."""
    return name == "eos_token_id" and settings.origin(name) not in (ARGUMENT, IMPORTED)


def settings_in(row: Any) -> Settings:
    """The reverse of `settings_table`, for one row of a sweep."""
    # NaN marks a column from another sweep, or a None that has been through a file.
    given = {n: parsed(row[n]) for n in ("preset", *OPTIONS) if n in row and not is_nan(row[n])}
    given |= {n: _pattern(row[n]) for n in ("regex", "json_schema") if given.get(n) is not None}
    return Settings(**given)


def parsed(value: Any) -> Any:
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


def is_nan(value: Any) -> bool:
    return value is not None and pd.api.types.is_scalar(value) and bool(pd.isna(value))


def _merged(model: Model, fixed: Settings, cell: Any) -> Settings:
    settings = fixed.replace(**_changes(cell))
    inherited = {**settings.inherited, **getattr(cell, "inherited", {})}
    imported = {name: pair for name, pair in inherited.items() if pair[1] == IMPORTED}
    for name, argument in _SET_BY_SWEEP.items():
        if name in settings.given and switched_on(settings, name):
            raise ValueError(f"A sweep sets {name} itself. Use its {argument}= argument.")
    given = {name: value for name, value in settings.given.items() if name not in _SET_BY_SWEEP}
    if given.get("max_length"):
        given.setdefault("max_new_tokens", None)  # the model's own does not apply
    return inherit(Settings(settings.preset, **given).inherit(imported), model.generation_config)


def _changes(cell: Any) -> dict[str, Any]:
    if isinstance(cell, Settings):
        return ({"preset": cell.preset} if cell.preset else {}) | dict(cell.given)
    if not isinstance(cell, Mapping):
        raise ValueError(f"A cell of the grid is a dict or a Settings, not {cell!r:.80}.")
    return {str(name): value for name, value in cell.items()}


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping | pd.DataFrame) or not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a list, not {type(values).__name__}.")
    items = values if isinstance(values, Sized) else list(islice(values, limits.SWEEP_ROWS + 1))
    limits.check(f"The length of {name}", len(items), limits.SWEEP_ROWS)
    if not len(items):
        raise ValueError(f"{name} is empty, so there is nothing to sweep.")
    return list(items)


def _short(name: str, value: Any) -> str:
    value = plain(value)
    if name == "stages" and all(map(callable, stages := several(name, value or ()))):
        return "+".join(repr(Custom.wrap(stage)) for stage in stages) or "none"
    if isinstance(value, float):
        return f"{value:.6g}"
    text = value if name == "preset" and value else repr(value)
    return text if len(text) <= 60 else f"{text[:30]}…{text[-29:]}"


def _length(prompt: Prompt) -> int:
    return len(prompt.ids)


def _prompt_name(prompts: Any, place: int) -> str:
    label = plain(prompts.index[place]) if isinstance(prompts, pd.Series) else place
    return f"Prompt {label!r}"


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Put `what`, such as a prompt's name, before the message of a `ValueError`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from error
