"""A logged reply's settings, and what they let us know of its rows."""

import math
from dataclasses import replace

from decodekit.checks.wording import shortened
from decodekit.config.options import setting_ids
from decodekit.config.plan import Plan
from decodekit.config.settings import Settings
from decodekit.engines.reading import SOURCES, import_settings
from decodekit.recorders.given import RowMapper
from decodekit.recorders.responses.exchanges import Exchange
from decodekit.results.partial_row import PartialRow
from decodekit.results.row import Row
from decodekit.stages.filters import Filter, Xtc
from decodekit.stages.own.custom import Custom
from decodekit.stages.temperature import Greedy, Temperature

_UNKNOWN = (
    "The settings are unknown without request=, so only the model's own probabilities are shown."
)
_SOME_UNKNOWN = "The settings that the log does not have are unknown."
_OLLAMA = (
    "The request sets no repeat_penalty, so it is taken to be 1. The model's Modelfile can set "
    "another, and before version 0.32.10 Ollama's default was 1.1."
)
_SGLANG = (
    "SGLang reports log-probabilities from after its penalties and temperature, so the model's own "
    "are unknown."
)


def read_stated(exchange: Exchange) -> tuple[Settings, bool, list[str], list[str]]:
    """The settings, whether they are all known, notes, and what was left out of them."""
    _, reply, request, is_whole = exchange
    # What a server reports has its defaults filled in, so it outranks the request.
    source = reply.settings or request
    if reply.form == "openai-responses":  # it repeats only some
        source = {**request, **source}
    if not source:
        return Settings(SOURCES[reply.form].preset), False, [_UNKNOWN], []
    found = import_settings(source, reply.form)
    lost = [f"{shortened(key)} is left out: {why}." for key, why in found.left_out.items()]
    if not (is_whole or reply.settings):
        return found.settings, False, [_SOME_UNKNOWN], lost
    assumes_penalty = reply.engine == "ollama" and "repetition_penalty" not in found.settings.given
    return found.settings, True, [_OLLAMA] * assumes_penalty, lost


def row_mapper(
    plan: Plan, engine: str, has_settings: bool, has_ids: bool
) -> tuple[Plan, RowMapper, list[str]]:
    """How a reply's entries become a step's rows. The plan may gain a stage to hold them."""
    blank: Row = PartialRow(plan.vocabulary.size)
    notes, unknown = [], []
    for place, stage in enumerate(plan.stages):
        named = (list(ids) for name, ids in setting_ids(stage.parameters) if name != "eos_token_id")
        if isinstance(stage, Xtc) and stage.xtc_probability < 1:
            notes.append("The reply does not say at which steps XTC acted.")
        elif not has_ids and any(named):
            notes.append(
                f"{stage.name} names tokens by id, so its effect is unknown without model=."
            )
        else:
            continue
        unknown.append(place)
    if engine == "sglang" and not has_settings:
        cuts = [stage for stage in plan.stages if isinstance(stage, Filter | Greedy)]
        plan = replace(plan, stages=(Custom("reported"), *cuts))
    early = [stage for stage in plan.stages if not isinstance(stage, Filter | Greedy)]
    if engine != "sglang" or not early:
        return plan, lambda rows: (rows, {at: [blank] * len(rows) for at in unknown}), notes

    def processed(rows: list[Row]) -> tuple[list[Row], dict[int, list[Row]]]:
        """SGLang's rows are the output of the last stage before the filters."""
        last = len(early) - 1
        effects = {at: [blank] * len(rows) for at in range(last)} | {last: rows}
        if last == 0 and isinstance(early[0], Temperature):
            return [_unscaled(row, plan.settings.temperature) for row in rows], effects
        return [blank] * len(rows), effects

    return plan, processed, [*notes, _SGLANG]


def _unscaled(row: Row, temperature: float) -> Row:
    """Undo the temperature. That restores the listed tokens' gaps, but not the others' mass."""
    values, ceiling = row.values * temperature, row.ceiling * temperature
    listed = PartialRow.listing(row.size, row.ids, values, math.nan, ceiling, row.alive)
    return replace(listed, is_logprobs=True)
