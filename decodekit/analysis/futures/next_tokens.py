"""What can follow a prefix under the final probabilities, for several prefixes at a time."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice, takewhile
from typing import NamedTuple

import numpy as np
import torch

from decodekit.analysis.score import tosses
from decodekit.config.plan import Plan
from decodekit.results.distributions import Distribution, check_scores, run_stages
from decodekit.results.row import Row, whole_rows
from decodekit.results.step import evaluate
from decodekit.search.scores import token_weight
from decodekit.stages.base import REMOVED
from decodekit.stages.filters import TopK, TopP, Typical
from decodekit.stages.own.custom import Custom
from decodekit.tokens.prefix import Prefix

_BATCH_LOGITS = 2**19  # in one stage's scores: 2 MiB of float32
_FEW = 100  # survivors that top-p and typical rank without a sort of the vocabulary


class NextTokens(NamedTuple):
    ids: np.ndarray
    probs: np.ndarray  # given the prefix
    forced: float | None  # what a forced token adds to the sum that Mirostat reads

    def at(self, places: np.ndarray) -> "NextTokens":
        return NextTokens(self.ids[places], self.probs[places], self.forced)


def next_tokens(
    plan: Plan, prefixes: Sequence[Prefix], rows: Sequence[Row]
) -> Iterator[NextTokens]:
    """Averaged over whether XTC acts. Adjacent prefixes of one length share the stages' pass."""
    size, (plans, chances) = _batch_size(plan, rows), zip(*tosses(plan), strict=True)
    for position, group in groupby(zip(prefixes, rows, strict=True), lambda pair: pair[0].position):
        while pairs := list(islice(group, size)):
            batch = tuple(prefix for prefix, _ in pairs), [row for _, row in pairs]
            for sides in zip(*(_distributions(tossed, *batch) for tossed in plans), strict=True):
                yield _mixed(plan, position, sides, chances)


def _batch_size(plan: Plan, rows: Sequence[Row]) -> int:
    """Rows share a pass through the stages only where each comes out as it would alone."""
    # One flat row would make these filters sort every row, which is slower and rounds otherwise.
    wide = takewhile(lambda s: not (isinstance(s, TopK) and s.top_k <= _FEW), plan.stages)
    alone = (
        any(isinstance(stage, TopP | Typical) for stage in wide)
        or any(isinstance(stage, Custom) for stage in plan.stages)
        or not all(row.is_whole for row in rows)
    )
    return 1 if alone else max(_BATCH_LOGITS // plan.vocabulary.size, 1)


def _distributions(
    plan: Plan, prefixes: tuple[Prefix, ...], rows: Sequence[Row]
) -> list[Distribution]:
    if not rows[0].is_whole:
        return [evaluate(plan, prefixes[0], rows[0], {})]
    logits = torch.stack([row.scores() for row in rows])  # [rows, vocabulary]
    history = plan.history(prefixes, logits, (0,) * len(rows))
    scores = run_stages(plan.stages, logits, history)
    check_scores(plan.stages, scores, history.position, prefixes=prefixes)
    if any(isinstance(stage, Custom) for stage in plan.stages):
        again = run_stages(plan.stages, logits, history)
        for stage, first, second in zip(plan.stages, scores[1:], again[1:], strict=True):
            if not first.equal(second):
                raise ValueError(
                    f"The stage {stage.name!r} cannot be enumerated: it is random, or keeps a "
                    "state outside its own attributes, and gave other scores for the same input."
                )
    return [
        Distribution(plan.stages, row, plan.vocabulary)
        for row in zip(*map(whole_rows, scores), strict=True)
    ]


def _mixed(
    plan: Plan, position: int, sides: Sequence[Distribution], chances: Sequence[float]
) -> NextTokens:
    if (forced := plan.forced_at(position)) is not None:
        return NextTokens(np.array([forced]), np.ones(1), token_weight(0, sides[-1], forced).final)
    parts = []
    for d, chance in zip(sides, chances, strict=True):
        scores = d.final.scores.cpu().numpy()
        ids = np.flatnonzero(scores > REMOVED)
        if d.raw.row.is_whole:
            own = torch.from_numpy(scores[ids]).double().softmax(0)
        else:
            own = d.probs[ids].double().nan_to_num(0.0)
        parts.append((ids, chance * own.numpy()))
    ids, probs = map(np.concatenate, zip(*parts, strict=True))
    if len(parts) > 1:
        ids, places = np.unique(ids, return_inverse=True)
        probs = np.bincount(places, probs)
    return NextTokens(ids, probs, None).at(probs > 0)
