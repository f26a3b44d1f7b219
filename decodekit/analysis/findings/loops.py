"""A text that repeats itself."""

import math

import numpy as np
import pandas as pd

from decodekit.analysis.findings import symptoms
from decodekit.analysis.findings.base import Changes, Evidence, Finding
from decodekit.analysis.findings.repeats import LONG_RULE, is_rule
from decodekit.analysis.replay import replan
from decodekit.checks.wording import percent, shortened
from decodekit.config.settings import Settings
from decodekit.tokens.vocabulary import visible

_LONGEST_PERIOD = 256
_SHORT_LOOP, _LONG_LOOP = 8, 16  # tokens
_REPEATED = 6  # no loop has fewer repeated tokens, so banning a shorter n-gram rules all out
_BROKEN = 0.001  # the chance of that many more repeats, below which a penalty is enough


def loop(facts: Evidence) -> Finding | None:
    """Look for a loop in the tokens, if they are known, and then in the characters."""
    is_open, spell = facts.sequence.finish_reason != "eos", facts.trace.vocabulary.spell
    found = None if facts.trace.tokens_from == "split" else longest_loop(facts.ids, is_open)
    if found and _is_mere_layout(facts, *found):
        found = None
    if found:
        length, period, start = found
        steps = tuple(range(start, start + length))
        phrase = spell(facts.ids[start : start + period])
        message = _described(visible(phrase), found, np.exp(facts.logprobs))
    elif symptom := symptoms.loop(facts.written):
        steps, message = facts.steps_of(symptom.span), symptom.message
        phrase, period = symptom.detail.phrase.encode(), len(steps) // symptom.detail.rounds
    else:
        return None
    changes = _remedy(facts, steps[period:], phrase)
    if facts.free.start > steps[0] + period:  # no setting acts on forced tokens
        changes["forced_token_ids"] = facts.ids[: steps[0] + period]
    return Finding("loop", message, steps, changes)


def cures(facts: Evidence, finding: Finding) -> list[Changes]:
    """What this engine has against a loop, mildest first."""
    settings, forced = facts.settings, finding.suggestion.get("forced_token_ids")
    phrase = facts.trace.vocabulary.spell(facts.ids[t] for t in finding.steps)
    options: list[Changes]
    if settings.engine.has("no_repeat_ngram_size"):
        options = [{"no_repeat_ngram_size": size} for size in (4, 3, 2)]
    elif settings.engine.has("dry_multiplier"):
        options = _penalties(settings, phrase)
    else:
        has_frequency = settings.engine.has("frequency_penalty")
        name, rise = ("frequency_penalty", 0.5) if has_frequency else ("repetition_penalty", 0.1)
        options = [{name: round(getattr(settings, name) + rise, 2)}, *_penalties(settings, phrase)]
        options = [option for option in options if option.get("frequency_penalty", 0) <= 2]
    return [option | ({"forced_token_ids": forced} if forced else {}) for option in options]


def _is_mere_layout(facts: Evidence, length: int, period: int, start: int) -> bool:
    """Whether the repeat is a table's border or a row of zeros, after which the text goes on."""
    repeated = facts.spelled(facts.ids[start : start + length])
    goes_on = start + length < len(facts.ids)
    has_marks = any(not (c.isalnum() or c.isspace()) for c in repeated)
    return goes_on and has_marks and is_rule(repeated) and len(repeated) < LONG_RULE


def scored_loop(frame: pd.DataFrame) -> list[Finding]:
    """The loop in a table from `score`, if it has one."""
    if not {"token_id", "token", "raw_prob", "text_prob"} <= set(frame.columns):
        raise ValueError("Expected a Trace or a table from score, not another DataFrame.")
    found = longest_loop(frame.token_id.tolist(), True)
    if not found:
        return []
    length, period, start = found
    phrase = "".join(frame.token.iloc[start : start + period])
    message = _described(phrase, found, frame.raw_prob.to_numpy())
    return [Finding("loop", message, tuple(range(start, start + length)), {})]


def _described(phrase: str, found: tuple[int, int, int], probs: np.ndarray) -> str:
    length, period, start = found
    message = (
        f"“{shortened(phrase, 60)}” comes {length // period} times in a row from step {start}."
    )
    mean_prob = float(probs[start + length - period : start + length].mean())
    if math.isnan(mean_prob):
        return message
    return (
        f"{message} In the last round, the model gives its tokens {percent(mean_prob)} on average."
    )


def longest_loop(ids: list[int], open_ended: bool) -> tuple[int, int, int] | None:
    """(length, period, start). A loop that the text gets out of needs more evidence."""
    tokens, found = np.array(ids), []
    for period in range(1, min(len(ids) // 2, _LONGEST_PERIOD) + 1):
        same = np.concatenate([[False], tokens[period:] == tokens[:-period], [False]])
        runs = np.flatnonzero(np.diff(same)).reshape(-1, 2)
        for start, stop in runs[runs[:, 1] - runs[:, 0] >= _REPEATED].tolist():
            length = stop - start + period
            thrice, long = length >= 3 * period, length >= _LONG_LOOP
            if (thrice and long) or (
                open_ended
                and start + length == len(ids)
                and ((thrice and length >= _SHORT_LOOP) or (long and length >= 2 * period))
            ):
                found.append((length, period, start))
    return max(found, key=lambda item: (item[0], -item[1]), default=None)


def _remedy(facts: Evidence, repeats: tuple[int, ...], phrase: bytes) -> Changes:
    """This engine's mildest change that makes both the first and the last repeats unlikely."""
    if facts.settings.engine.has("no_repeat_ngram_size"):
        return {"no_repeat_ngram_size": 4}
    for changes in _penalties(facts.settings, phrase):
        if any(math.isnan(facts.logprobs[t]) for t in repeats):  # it cannot be checked
            break
        plan = replan(facts.trace, changes)
        chances = (
            math.prod(facts.distribution(t, plan).final.at_most(facts.ids[t]) for t in steps)
            for steps in (repeats[:_REPEATED], repeats[-_REPEATED:])
        )
        try:
            if all(chance < _BROKEN for chance in chances):
                break
        except ValueError:  # a recorded stage cannot run on other input
            break
    return changes


def _penalties(settings: Settings, phrase: bytes) -> list[Changes]:
    if settings.engine.has("dry_multiplier"):
        # DRY does not see across a sequence breaker, and Mirostat replaces the penalties.
        breakers = tuple(b for b in settings.dry_sequence_breakers if b.encode() not in phrase)
        rest: Changes = {"mirostat": 0} if settings.mirostat else {}
        if breakers != settings.dry_sequence_breakers:
            rest["dry_sequence_breakers"] = breakers
        least = max(settings.dry_multiplier, 1.0)
        return [{"dry_multiplier": least * factor} | rest for factor in (2, 8, 32)]
    least = max(settings.repetition_penalty, 1.0)
    flat = [{"repetition_penalty": round(least * factor, 2)} for factor in (1.3, 2, 4, 16)]
    if not settings.engine.has("frequency_penalty"):
        return flat
    # This one grows with each repeat, so it also breaks a loop that starts later.
    growing = [{"frequency_penalty": x} for x in (1.0, 2.0) if x > settings.frequency_penalty]
    return growing + [{"frequency_penalty": 2.0} | changes for changes in flat]
