"""How likely given settings are to produce a given text."""

import math
from dataclasses import replace
from typing import Any, Unpack

import pandas as pd
from torch import Tensor

from decodekit.analysis.replay import checked, ending, extended
from decodekit.checks import limits
from decodekit.config.options import Keywords
from decodekit.config.plan import Plan
from decodekit.config.settings import Settings
from decodekit.loop import prepare
from decodekit.models.base import Model
from decodekit.models.prompts import encode_continuation
from decodekit.results.distributions import Distribution
from decodekit.results.row import Row
from decodekit.results.step import evaluate
from decodekit.stages.base import REMOVED
from decodekit.stages.filters import Xtc
from decodekit.tokens.prefix import Prefix, Prompt

# XTC acts at random, and Mirostat's state depends on whether it did. Past this many states, they
# are averaged.
_STATES = 64

Weighted = list[tuple[Prefix, float]]  # states of the same tokens, with their log-probabilities


def score(
    model: Model,
    prompt: Any,
    continuation: Any,
    settings: Settings | None = None,
    **values: Unpack[Keywords],
) -> pd.DataFrame:
    """A row per token of `continuation` (text or ids).

    `prob` is the chance of the token given those before it, and `text_prob` the share of seeds
    whose output starts with the tokens so far.
    """
    plan, encoded, ids = _prepare(model, prompt, continuation, Settings.merge(settings, values))
    root, rows = Prefix.root(encoded), []
    states: Weighted = [(root, 0.0)]
    total, (length, why) = 0.0, ending(plan, ids) or (len(ids), None)
    along = model.cache.rows_along(root.extend_by(ids), whole=True)
    for position, (token_id, logits) in enumerate(zip(ids, along, strict=True)):
        d, logprob, states = _advance(plan, states, logits, token_id)
        removed_by = None if logprob > REMOVED else d.removed_by(token_id)
        if position >= length:
            logprob, removed_by = REMOVED, why
        elif (forced := plan.forced_at(position)) is not None:
            fits = forced == token_id
            logprob, removed_by = (0.0, None) if fits else (REMOVED, "forced_token_ids")
        total += logprob
        # Beam search weighs whole sequences, so the product is not how often it returns one.
        running = math.nan if plan.settings.has_beams and total > REMOVED else total
        rows.append(
            {
                "token_id": token_id,
                "token": plan.vocabulary.label(token_id),
                "raw_prob": math.exp(_logprob(d.raw.scores, token_id)),
                "prob": math.exp(logprob),
                "rank": d.rank(token_id),
                "removed_by": removed_by,
                "text_prob": math.exp(running),
                "text_logprob": running,
            }
        )
    frame = pd.DataFrame(rows).rename_axis("step")
    frame["removed_by"] = pd.Series([row["removed_by"] for row in rows], dtype=object)
    if isinstance(continuation, str):
        frame.attrs["note"] = "The figures are for these tokens. Others can spell the same text."
        if frame.removed_by.notna().any():
            frame.attrs["note"] += " These are ruled out; dk.spellings looks for ones that are not."
    return frame


def _prepare(
    model: Model, prompt: Any, continuation: Any, settings: Settings
) -> tuple[Plan, Prompt, list[int]]:
    plan, encoded = prepare(model, prompt, settings)
    ids = encode_continuation(model.vocabulary, encoded, continuation)
    limits.check("The number of tokens in the continuation", len(ids), limits.STEPS - 1)
    room = (model.context_length or math.inf) - len(encoded.ids) + 1
    if len(ids) > room:
        raise ValueError(
            f"The continuation has {len(ids):,} tokens, but the model's context has room for "
            f"{room:,} after the prompt."
        )
    limited = plan.settings.max_new_tokens or plan.settings.max_length
    if not limited and len(ids) > plan.max_steps:
        # No limit was set, and the default one should not be what rules the text out.
        plan, _ = prepare(model, encoded, settings.replace(max_new_tokens=len(ids) + 1))
    return plan, encoded, ids


def _advance(
    plan: Plan, states: Weighted, logits: Row, token_id: int
) -> tuple[Distribution, float, Weighted]:
    """The token's log-probability over all states and tosses, and the states that it leads to."""
    grown: dict[float, tuple[Prefix, float]] = {}
    for prefix, weight in states:
        for tossed, chance in tosses(plan):
            d = checked(evaluate(tossed, prefix, logits, {}), prefix.position)
            share = weight + math.log(chance) + _logprob(d.final.scores, token_id)
            after = extended(prefix, token_id, d)
            if after.total in grown:
                share = _log_sum([share, grown[after.total][1]])
            grown[after.total] = after, share
    logprob = _log_sum([share for _, share in grown.values()])
    alive = [(prefix, share - logprob) for prefix, share in grown.values() if share > REMOVED]
    if len(alive) > (_STATES if plan.settings.mirostat else 1):
        mean = sum(prefix.total * math.exp(share) for prefix, share in alive)
        alive = [(replace(after, total=mean), 0.0)]
    return d, min(logprob, 0.0), alive or [(after, 0.0)]


def tosses(plan: Plan) -> list[tuple[Plan, float]]:
    """The plan with XTC always and never acting, and the chance of each."""
    xtc = next((stage for stage in plan.stages if isinstance(stage, Xtc)), None)
    if xtc is None or xtc.xtc_probability == 1:
        return [(plan, 1.0)]
    tosses = []
    for acts, chance in ((1.0, xtc.xtc_probability), (0.0, 1 - xtc.xtc_probability)):
        fixed = replace(xtc, xtc_probability=acts)
        stages = tuple(fixed if stage is xtc else stage for stage in plan.stages)
        tosses.append((replace(plan, stages=stages), chance))
    return tosses


def _logprob(scores: Tensor, token_id: int) -> float:
    if scores[token_id] == REMOVED:
        return REMOVED
    return float(scores.cpu().double().log_softmax(-1)[token_id])


def _log_sum(logs: list[float]) -> float:
    top = max(logs)
    return top if top == REMOVED else top + math.log(sum(math.exp(x - top) for x in logs))
