"""`predict_drafts`: what a draft model would gain, without running speculative decoding."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from decodekit.analysis import replay
from decodekit.analysis.vocabularies import check_tokenizers, resized
from decodekit.checks.values import Number, expect, several
from decodekit.config.plan import Plan
from decodekit.models.base import Model, check_model
from decodekit.results.stage_result import total_variation
from decodekit.results.step import evaluate
from decodekit.tokens.prefix import Prefix
from decodekit.trace import Trace


def predict_drafts(
    traces: Trace | Iterable[Trace],
    draft_model: Model,
    lengths: int | Iterable[int] = range(1, 9),
    temperatures: float | Iterable[float] | None = None,
) -> pd.DataFrame:
    """A row per temperature and draft length, with the tokens to expect of each pass of the target.

    Along the traces' texts, a drafted token is accepted with the overlap of the two models' final
    distributions. The temperature is the traces' own, unless others are given.
    """
    check_model(draft_model)
    given = several("traces", traces)
    counts = [Number(1, 64, whole=True)("A draft length", n) for n in several("lengths", lengths)]
    wanted = [None] if temperatures is None else list(several("temperatures", temperatures))
    if not (given and counts and wanted):
        raise ValueError("Give at least one trace, one draft length and one temperature.")
    for trace in given:
        _check(trace, draft_model)
    own = {trace.settings.temperature * trace.settings.sampling for trace in given}
    if temperatures is None and len(own) > 1:
        raise ValueError("The traces differ in temperature. Pass the temperatures to predict for.")
    # The target and the draft model each get a plan, because a user's stage can have a state.
    plans = [[(_plan(trace, t), _plan(trace, t)) for t in wanted] for trace in given]
    overlaps = [_overlaps(*pair, draft_model) for pair in zip(given, plans, strict=True)]
    rows, tokens = [], sum(chances.shape[1] for chances in overlaps)
    for at, temperature in enumerate(own if temperatures is None else wanted):
        acceptance = sum(chances[at].sum() for chances in overlaps) / tokens
        for count in counts:
            passes, drafted = np.sum([_expected(chances[at], count) for chances in overlaps], 0)
            cost = (tokens - passes) / drafted if drafted else 0.0
            rows.append((temperature, count, acceptance, tokens / passes, cost))
    columns = ["temperature", "length", "acceptance", "tokens_per_pass", "break_even_cost"]
    return pd.DataFrame(rows, columns=columns)


def _check(trace: Trace, draft_model: Model) -> None:
    expect(trace, Trace, "a Trace")
    if trace.settings.has_beams or not trace.steps:
        raise ValueError("Drafts need a greedy or a sampled text, which this trace does not have.")
    if trace.approximate_steps:
        raise ValueError("The overlap needs whole rows, and this trace has only top logits.")
    check_tokenizers(trace.vocabulary, draft_model.vocabulary)
    length = len(trace.prompt.ids) + len(trace.token_ids)
    if length - 1 > (draft_model.context_length or length):
        raise ValueError(f"The text is longer than the context of {draft_model.name}.")


def _overlaps(
    trace: Trace, plans: list[tuple[Plan, Plan]], draft_model: Model
) -> NDArray[np.float64]:
    """[temperatures, steps]: the chance that the target accepts the drafted token."""
    last = Prefix.root(trace.prompt).extend_by(trace.token_ids)
    overlaps = []
    for (step, row, _), logits in zip(
        trace.route(), draft_model.cache.rows_along(last, whole=True), strict=True
    ):
        prefix, logits = step.prefixes[row], resized(logits, trace.vocabulary.size)
        pairs = ((step.distribution(row, a), evaluate(b, prefix, logits, {})) for a, b in plans)
        overlaps.append([1 - total_variation(p.final, q.final) for p, q in pairs])
    return np.array(overlaps).T


def _plan(trace: Trace, temperature: Any) -> Plan:
    changes = {} if temperature is None else {"temperature": temperature, "do_sample": True}
    return replay.replan(trace, changes | {"num_return_sequences": 1})


def _expected(chances: NDArray[np.float64], length: int) -> NDArray[np.float64]:
    """The passes of the target, and the drafted tokens, that a text of these steps takes.

    A round keeps its drafts up to the first that is rejected, and adds one token of the target's.
    """
    steps = len(chances)
    from_here = np.zeros((steps + 1, 2))
    for t in reversed(range(steps)):
        count = min(length, steps - t - 1)
        at_least = np.concatenate([[1], chances[t : t + count].cumprod(), [0]])  # so many accepted
        from_here[t] = (1, count) - np.diff(at_least) @ from_here[t + 1 : t + count + 2]
    return np.array(from_here[0])
