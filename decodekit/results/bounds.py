"""Follow a partial row through stages that it has no record of."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from decodekit.config.options import setting_ids
from decodekit.results.distributions import run_stages
from decodekit.results.logits import PartialRow, Row
from decodekit.stages.base import REMOVED, Custom, History, Stage
from decodekit.stages.filters import Epsilon, Filter, Mirostat, Xtc


def run_partial(
    stages: Sequence[Stage], raw: PartialRow, history: History, effects: Mapping[int, Row]
) -> list[Row]:
    """`run_stages` for a partial row: what is recorded, and then what follows from that."""
    each = replace(history, prefixes=history.prefixes * 4, samples=history.samples * 4)
    rows, start, extremes, raised = [raw], raw, None, False
    for place, stage in enumerate(stages):
        usable = start.tail + start.ceiling < math.inf
        if isinstance(recorded := effects.get(place), PartialRow):
            start, extremes = recorded, None
        elif not (usable and _bounded(stage, rows[-1], history, raised)):
            start, extremes = PartialRow(raw.size), None
        else:
            if extremes is None:
                extremes = start.extremes(_touched(stages[place:], history))
                unlisted = np.isin(np.arange(raw.size), start.ids.numpy(), invert=True)
            before, extremes = run_stages([stage], extremes, each)
            moved = (extremes.numpy() != before.numpy()) & unlisted
            if not stage.keeps_cuts:
                raised |= bool((moved & (extremes.numpy() > before.numpy())).any())
            if isinstance(stage, Filter) and moved.any():
                # A cut among the others may leave less of their mass than it does in any extreme.
                extremes[-1].masked_fill_(torch.from_numpy(unlisted), REMOVED)
        rows.append(start if extremes is None else start.agreed(extremes))
    return list(rows)


def _bounded(stage: Stage, row: PartialRow, history: History, raised: bool) -> bool:
    """Whether what the stage makes of the real row lies between what it makes of the extremes.

    That fails for a filter that weighs entropy or spread, and for any filter once a token of
    unknown height was `raised` among the listed ones.
    """
    if isinstance(stage, Mirostat) and math.isnan(history.prefixes[0].total):
        return False
    if isinstance(stage, Filter):
        by_mass = isinstance(stage, Epsilon | Mirostat | Xtc) and not math.isnan(row.tail)
        return row.alive == 0 or ((stage.keeps_cuts or by_mass) and not raised)
    return not isinstance(stage, Custom)


def _touched(stages: Sequence[Stage], history: History) -> set[int]:
    """The tokens that these stages may treat otherwise than by their scores."""
    values = {name: value for stage in stages for name, value in stage.parameters.items()}
    seen = history.prefixes[0].ids() if "penalize_prompt" in values else ()
    return {*seen, *(token_id for _, ids in setting_ids(values) for token_id in ids)}
