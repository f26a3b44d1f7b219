"""Findings about single choices: a very unlikely draw, a near tie, beams that stopped differing."""

from os.path import commonprefix

from decodekit.analysis.findings.base import Changes, Evidence, Finding
from decodekit.checks.wording import figure, percent

_TAIL_MASS = 0.01  # of the token and all that are less likely
_TAIL_RATIO = 0.01  # of its probability to the best token's
_TIE = 0.005  # between two logits
_SHARED, _SHARED_TOKENS = 0.75, 4  # the least share and count that collapsed beams have in common


def tail_draw(facts: Evidence) -> Finding | None:
    settings = facts.settings
    if settings.has_beams or not settings.sampling:
        return None
    steps = [t for t in facts.free if _in_tail(facts, t)]
    if not steps:
        return None
    t = min(steps, key=lambda t: facts.summaries[t].raw_prob)
    worst = facts.summaries[t]
    message = (
        f"{facts.token(facts.ids[t])} at step {t} was the model's choice number "
        f"{figure(worst.rank)}, with {percent(worst.raw_prob)}."
    )
    if len(steps) > 1:
        message += (
            f" {len(steps)} of {len(facts.free)} tokens came from the last 1% of probability."
        )
    changes: Changes = {"temperature": 1.0} if settings.temperature > 1 else {}
    if settings.engine.has("min_p"):
        changes["min_p"] = max(settings.min_p, 0.05)
    elif settings.top_p > 0.9:
        changes["top_p"] = 0.9
    elif not changes:  # this engine's filters keep a few tokens, however unlikely
        changes["temperature"] = settings.temperature / 2
    changes |= {name: 0 for name in ("min_keep", "mirostat") if getattr(settings, name)}
    # Plain sampling lands there once in a hundred draws, so only many more are a fault.
    alarm = len(steps) >= 3 and len(steps) > 5 * _TAIL_MASS * len(facts.free)
    return Finding("tail_draw", message, tuple(steps), changes, alarm)


def _in_tail(facts: Evidence, t: int) -> bool:
    if facts.summaries[t].raw_prob > _TAIL_MASS or facts.summaries[t].survivors == 1:
        return False
    # Judged after the penalties: a token that they promote was not drawn by luck.
    result, token_id = facts.distribution(t).unfiltered, facts.ids[t]
    below_best = result.scores[token_id] - result.scores[result.best(1) or [token_id]][0]
    return bool(below_best.exp() < _TAIL_RATIO and result.row.mass_up_to(token_id) <= _TAIL_MASS)


def near_tie(facts: Evidence) -> Finding | None:
    if facts.settings.has_beams or facts.trace.vocabulary.size < 2:
        return None
    ties = {}
    for t in facts.free:
        if facts.summaries[t].survivors == 1:
            result = facts.distribution(t).unfiltered
            values = result.scores[ids := result.best(2)].tolist()
            if len(ids) == 2 and values[0] - values[1] < _TIE and facts.ids[t] in ids:
                ties[t] = values[0] - values[1], ids[ids[0] == facts.ids[t]]
    if not ties:
        return None
    t, (gap, other) = next(iter(ties.items()))
    lead = f"beat {facts.token(other)} by {gap:.1g}" if gap else f"tied with {facts.token(other)}"
    message = (
        f"At step {t}, the logit of {facts.token(facts.ids[t])} {lead}. Another precision, "
        "device or batch may tip it, unless the tokens up to there are pinned."
    )
    changes = {"forced_token_ids": facts.ids[: max(ties) + 1]}
    return Finding("near_tie", message, tuple(ties), changes, False)


def beam_collapse(facts: Evidence) -> Finding | None:
    settings, steps = facts.settings, facts.trace.steps
    if not settings.ranks_beams or not steps:
        return None
    beams = [sequence.token_ids for sequence in steps[-1].pool]
    shared = facts.free[: max(len(commonprefix(beams)) - facts.free.start, 0)]  # noqa: RUF071
    if len(beams) < 2 or len(shared) < max(_SHARED_TOKENS, _SHARED * len(facts.free)):
        return None
    every = "Both" if len(beams) == 2 else f"All {len(beams)}"
    message = (
        f"{every} finished beams share their first {shared.stop} tokens, of the winner's "
        f"{len(facts.ids)}, so they are one text with different endings."
    )
    distinct = settings.engine.has("stochastic_beams")
    changes = ({"stochastic_beams": True} if distinct else {"num_beams": 1}) | facts.sampling_on()
    return Finding(
        "beam_collapse", message, tuple(shared), changes, settings.num_return_sequences > 1
    )
