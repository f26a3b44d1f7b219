"""`pivots`: which token of a sampled text decided its outcome (after Bigelow et al., 2024)."""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial

import numpy as np
import pandas as pd

from decodekit.analysis.futures.samples import answer, sample
from decodekit.analysis.intervals import wilson
from decodekit.checks import limits
from decodekit.checks.values import Number, expect, flag
from decodekit.checks.wording import warn
from decodekit.stages.filters import Xtc
from decodekit.trace import Trace

Chance = tuple[float, float, float]  # with the ends of its interval


def pivots(
    trace: Trace,
    outcome: Callable[[str], Hashable],
    samples: int = 16,
    *,
    sequence: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """A row per step: how likely the outcome was before and after its token, from continuations.

    If `outcome(text)` is True or False, that is the chance of True; otherwise, of the value that
    the trace's own text has. An interrupt leaves NaN in the rows that were not reached.
    """
    from tqdm.auto import tqdm

    expect(trace, Trace, "a Trace")
    route, quiet = trace.route(sequence), not flag("progress", progress)
    samples = Number(1, limits.SAMPLES, whole=True)("samples", samples)
    _check(trace, outcome)
    outcome = partial(answer, "outcome", outcome)
    chances: list[Chance] = []
    try:
        for chance in tqdm(
            _chances(trace, outcome, samples, sequence),
            total=len(route) + 1,
            disable=quiet,
            unit="step",
        ):
            chances.append(chance)
    except KeyboardInterrupt:
        warn(f"Interrupted. Returning {max(len(chances) - 1, 0)} of {len(route)} steps.")
    table = np.array(chances + [(math.nan,) * 3] * (len(route) + 1 - len(chances)))
    ids = [token_id for *_, token_id in route]
    frame = pd.DataFrame({"token_id": ids, "token": list(map(trace.vocabulary.label, ids))})
    for name, part in (("prob_before", table[:-1]), ("prob_after", table[1:])):
        frame[[name, f"{name}_low", f"{name}_high"]] = part
    frame["change"] = frame["prob_after"] - frame["prob_before"]
    frame.attrs["interrupted"] = len(chances) <= len(route)
    return frame.rename_axis("step")


def _chances(
    trace: Trace, outcome: Callable[[str], Hashable], samples: int, sequence: int
) -> Iterator[Chance]:
    """The outcome's chance after each number of the text's tokens, from none to all."""
    model, own = trace.require_model("Finding pivots"), trace.sequences[sequence]
    wanted = outcome(own.text)
    wanted = True if isinstance(wanted, bool | np.bool_) else wanted
    ids, summaries, chance = own.token_ids, trace.summaries(sequence), None
    has_xtc = any(isinstance(stage, Xtc) for stage in trace.stages)  # its survivors vary by seed
    for count in range(len(ids) + 1):
        forced = 0 < count <= len(trace.settings.forced_token_ids)
        if chance and (forced or (summaries[count - 1].survivors == 1 and not has_xtc)):
            pass  # a token that had no rival changes nothing
        elif count == len(ids) and own.is_finished:
            chance = (float(outcome(own.text) == wanted),) * 3
        else:
            start = max(ids[:count], trace.settings.forced_token_ids, key=len)
            settings = trace.settings.replace(forced_token_ids=start)
            draws = sample(model, trace.prompt, settings, samples)
            hits = sum(bool(outcome(draw.text) == wanted) for draw in draws)
            chance = hits / samples, *wilson(hits, samples)
        yield chance


def _check(trace: Trace, outcome: object) -> None:
    if not callable(outcome):
        raise ValueError(f"outcome must be a function of the text, not {type(outcome).__name__}.")
    if trace.settings.has_beams or not trace.settings.sampling:
        raise ValueError("pivots needs a sampled text: greedy and beam search have one outcome.")
    if note := trace.model_mismatch():
        warn(note)
