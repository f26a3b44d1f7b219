"""Follow a partial row through stages that it has no record of."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np
import torch
from torch.nn.functional import pad

from decodekit.config.options import setting_ids
from decodekit.results.distributions import run_stages
from decodekit.results.logits import PartialRow, Row
from decodekit.stages.base import REMOVED, Custom, History, Stage
from decodekit.stages.filters import Epsilon, Filter, MinP, Mirostat, TopK, Xtc
from decodekit.stages.internlm import LengthScaling
from decodekit.stages.penalties import RepetitionPenalty
from decodekit.stages.ranking import entropy
from decodekit.stages.temperature import Greedy, LogSoftmax, Temperature


def offset_reader(stages: Sequence[Stage]) -> Stage | None:
    """The first stage that would act otherwise if all logits were raised by the same amount."""
    early = takewhile(lambda stage: not isinstance(stage, LogSoftmax), stages)
    readers = (
        s for s in early if s.keeps_effect or isinstance(s, RepetitionPenalty | LengthScaling)
    )
    return next(readers, None)


def run_partial(
    stages: Sequence[Stage], raw: PartialRow, history: History, effects: Mapping[int, Row]
) -> list[Row]:
    """`run_stages` for a partial row: what is recorded, and then what follows from that."""
    each = replace(history, prefixes=history.prefixes * 4, samples=history.samples * 4)
    rows, start, extremes, raised = [raw], raw, None, False
    blind = offset_reader(stages) if raw.lacks_offset else None
    for place, stage in enumerate(stages):
        usable = start.tail + start.ceiling < math.inf and stage is not blind
        if isinstance(recorded := effects.get(place), PartialRow):
            start, extremes = recorded, None
        elif not (usable and _bounded(stage, rows[-1], history, raised)):
            start, extremes = PartialRow(raw.size), None
        elif exact := _on_listed(stage, rows[-1], history):
            start, extremes, raised = exact, None, False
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


def _on_listed(stage: Stage, row: PartialRow, history: History) -> PartialRow | None:
    """A stage that needs no ids, run on the listed scores alone, if it leaves no other token."""
    kinds = Filter | Temperature | LogSoftmax if row.alive == 0 else TopK | MinP
    if not (isinstance(stage, kinds | Greedy) and row.ceiling < math.inf):
        return None
    if max(getattr(stage, "top_k", 0), getattr(stage, "min_keep", 0)) >= row.entries:
        return None
    ids, places = row.ids.sort()  # ties are settled by id
    # One token at the ceiling stands for the others. It comes first, so it wins a tie.
    scores = pad(row.values[places], (1, 0), value=row.ceiling)
    after = run_stages([stage], scores[None], history)[-1][0]
    if after[0] != REMOVED:
        return None
    exact = PartialRow.listing(row.size, ids, after[1:], REMOVED, REMOVED)
    return replace(exact, entropy=float(entropy(after)))


def _bounded(stage: Stage, row: PartialRow, history: History, raised: bool) -> bool:
    """Whether what the stage makes of the real row lies between what it makes of the extremes.

    That fails for a filter that weighs entropy or spread, and for any filter once a token of
    unknown height was `raised` among the listed ones.
    """
    if isinstance(stage, Mirostat) and math.isnan(history.prefixes[0].total):
        return False
    if getattr(stage, "penalize_prompt", False) and not history.prompt_length:
        return False  # a logged reply need not say what its prompt was
    if not (row.others or isinstance(stage, Custom)):
        return True
    if isinstance(stage, Filter):
        by_mass = isinstance(stage, Epsilon | Mirostat | Xtc) and not math.isnan(row.tail)
        return row.alive == 0 or ((stage.keeps_cuts or by_mass) and not raised)
    return not stage.keeps_effect


def _touched(stages: Sequence[Stage], history: History) -> set[int]:
    """The tokens that these stages may treat otherwise than by their scores."""
    values = {name: value for stage in stages for name, value in stage.parameters.items()}
    seen = history.prefixes[0].ids() if "penalize_prompt" in values else ()
    return {*seen, *(token_id for _, ids in setting_ids(values) for token_id in ids)}
