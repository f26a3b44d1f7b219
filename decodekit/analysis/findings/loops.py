"""A text that repeats itself."""

import math

import numpy as np

from decodekit.analysis.findings.base import Changes, Evidence, Finding
from decodekit.analysis.replay import replan
from decodekit.checks.wording import percent, shortened
from decodekit.config.settings import Settings
from decodekit.tokens.vocabulary import visible

_LONGEST_PERIOD = 256
_SHORT_LOOP, _LONG_LOOP = 8, 16  # tokens
_REPEATED = 6  # no loop has fewer repeated tokens, so banning a shorter n-gram rules all out
_BROKEN = 0.001  # the chance of that many more repeats, below which a penalty is enough


def loop(facts: Evidence) -> Finding | None:
    found = _longest_loop(facts.ids[facts.free.start :], facts.trace.finish_reason != "eos")
    if not found:
        return None
    length, period, start = found
    start += facts.free.start
    phrase = visible(b"".join(map(facts.trace.vocabulary.piece, facts.ids[start : start + period])))
    phrase = shortened(phrase, 60)
    steps = range(start, start + length)
    belief = np.mean([facts.summaries[t].raw_prob for t in steps[-period:]])
    message = (
        f"“{phrase}” comes {length // period} times in a row from step {start}. In the last "
        f"round, the model gives its tokens {percent(float(belief))} on average."
    )
    return Finding("loop", message, tuple(steps), _remedy(facts, steps[period:]))


def _longest_loop(ids: list[int], open_ended: bool) -> tuple[int, int, int] | None:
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


def _remedy(facts: Evidence, repeats: range) -> Changes:
    """The mildest that this engine has, of those that break the loop at its start and its end."""
    if facts.settings.engine.has("no_repeat_ngram_size"):
        return {"no_repeat_ngram_size": 4}
    for changes in _penalties(facts.settings):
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


def _penalties(settings: Settings) -> list[Changes]:
    if settings.engine.has("dry_multiplier"):
        # A newline is a sequence breaker, and Mirostat replaces the penalties.
        rest: Changes = {"dry_sequence_breakers": ()} | (
            {"mirostat": 0} if settings.mirostat else {}
        )
        least = max(settings.dry_multiplier, 1.0)
        return [{"dry_multiplier": least * factor} | rest for factor in (2, 8, 32)]
    least = max(settings.repetition_penalty, 1.0)
    flat = [{"repetition_penalty": round(least * factor, 2)} for factor in (1.3, 2, 4, 16)]
    if not settings.engine.has("frequency_penalty"):
        return flat
    # This one grows with each repeat, so it also breaks a loop that starts later.
    growing = [{"frequency_penalty": x} for x in (1.0, 2.0) if x > settings.frequency_penalty]
    return growing + [{"frequency_penalty": 2.0} | changes for changes in flat]
