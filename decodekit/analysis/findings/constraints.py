"""Findings about a schema or pattern: it forced an unlikely token, or the text ended inside it."""

import math

from decodekit.analysis.findings.base import Changes, Evidence, Finding
from decodekit.checks.wording import percent, plural
from decodekit.stages.constraints import Constraint
from decodekit.tokens.grammar import satisfies

_ALLOWED = 0.01  # the model's mass on all that the constraint allows, under which it is forced
_AMPLE_TOKENS = 256


def constraint_forced(facts: Evidence) -> Finding | None:
    if not (name := _constraint(facts)):
        return None
    unlikely = (t for t in facts.free if facts.logprobs[t] < math.log(_ALLOWED))
    masses = {t: 1 - facts.distribution(t).removed_mass(name) for t in unlikely}
    steps = [t for t, mass in masses.items() if mass < _ALLOWED]
    if not steps:
        return None
    t = min(steps, key=facts.logprobs.__getitem__)
    wanted = "".join(f"; it wanted {facts.token(i)}" for i in facts.favourites(t, 1))
    message = (
        f"At step {t}, {name} forced {facts.token(facts.ids[t])}, to which the model gave "
        f"{percent(math.exp(facts.logprobs[t]))}{wanted}."
    )
    message += f" That happened at {len(steps)} steps." * (len(steps) > 1)
    message += " What follows rests on text that it would not write: show the format in the prompt."
    # An opening brace or an early EOS is what constraints are for.
    inside = [t for t in steps if t and facts.ids[t] not in facts.settings.eos_token_id]
    return Finding("constraint_forced", message, tuple(steps), {}, bool(inside))


def constraint_unfinished(facts: Evidence) -> Finding | None:
    name, count, reason = _constraint(facts), len(facts.ids), facts.sequence.finish_reason
    if not name or not count or not facts.sequence.is_finished:
        return None
    whole = satisfies(name, getattr(facts.settings, name), facts.sequence.text)
    ran_out = reason in ("length", "context") or (
        reason == "eos" and count == facts.trace.plan.max_steps
    )
    if whole or (whole is None and reason == "eos"):
        return None
    message = f"The text {'does not' if whole is False else 'may not'} satisfy {name}"
    changes: Changes = {}
    if ran_out:
        message += f": the length ran out after {plural(count, 'token')}."
        changes = {} if reason == "context" else facts.longer(_AMPLE_TOKENS)
    elif reason == "eos":
        message += "." if not facts.settings.forced_token_ids else ": a forced token broke it."
    else:
        message += ": a stop string ended it first."
        changes = {"stop_strings": ()}
    return Finding("constraint_unfinished", message, (count - 1,), changes)


def _constraint(facts: Evidence) -> str | None:
    return next((s.name for s in facts.trace.stages if isinstance(s, Constraint)), None)
