"""Findings about penalties and bans: one hit a token that was needed, or missed its text."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import accumulate, islice
from typing import Any
from unicodedata import east_asian_width

from decodekit.analysis.findings.base import (
    Changes,
    Evidence,
    Finding,
    displacing_stage,
    probability,
)
from decodekit.checks.wording import percent
from decodekit.config.banned import banned_words
from decodekit.config.plan import Plan
from decodekit.results.distributions import Distribution
from decodekit.results.stage_result import StageResult
from decodekit.stages.base import Stage
from decodekit.tokens.vocabulary import Vocabulary, visible

_SURE, _LEAD = 0.5, 3  # a favourite's probability, and its ratio to the runner-up's
_CERTAIN, _FALL = 0.8, 5  # below that probability, it must also lose this factor
_PENALTIES = ("frequency_penalty", "presence_penalty", "dry_multiplier")
_BANS = ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "logit_bias")
_HARSH: dict[str, Callable[[Any], bool]] = {
    "repetition_penalty": lambda value: value > 1.3,
    "no_repeat_ngram_size": lambda size: size < 3,
}
# Code, JSON, markup or a table, in which the right text repeats its symbols and names.
_STRUCTURE = re.compile(r'[{}=]|":|</\w+>|\| .* \||(,\w+){2}\n|\n(    |\t)\S|\nimport ')
_NEARBY = 24  # tokens
_INTERCHANGEABLE = re.compile(r"\s*[.,!?]?\s*| [^\W\dA-Z]+|'[a-z]{1,2}")  # filler, easily replaced
_CURLY = "“".encode()[:2]  # the start of curly quotes and dashes, which is often a token
_SPELLINGS = 200  # the most that are suggested for one word


def overruled(facts: Evidence) -> Finding | None:
    # Dropping a ban is no cure for someone whose trouble is that it was evaded.
    bans = () if _evasions(facts) else _BANS

    def suspect(stage: Stage | None) -> bool:
        return stage is not None and (_is_penalty(stage.name) or stage.name in bans)

    def displacer_at(t: int, plan: Plan | None = None) -> StageResult | None:
        sure = _sure_token(facts.raw(t), facts.settings.eos_token_id)
        result = None if sure is None else _displacer(facts.distribution(t, plan), sure)
        return result if result and suspect(result.stage) else None

    if not any(map(suspect, facts.trace.stages)):
        return None
    unlikely = (t for t in facts.free if facts.logprobs[t] < math.log(1 - _SURE))
    displaced = {t: result for t in unlikely if (result := displacer_at(t))}
    if not displaced:
        return None
    favourites = {t: next(iter(facts.favourites(t, 1).items())) for t in displaced}
    # A ban is meant to remove its tokens, and a penalty to stop the text from repeating itself.
    harmful = [
        t
        for t, result in displaced.items()
        if _is_penalty(result.name) and _does_harm(facts, t, favourites[t][0], result)
    ]
    t = (harmful or list(displaced))[0]
    (favourite, before), result = favourites[t], displaced[t]
    assert result.stage
    after = probability(result, favourite)
    effect = f"left it {percent(after)}" if result.keep[favourite] else "ruled it out"
    message = (
        f"At step {t} the model gave {facts.token(favourite)} {percent(before)}, but "
        f"{facts.cause(result.stage)} {effect}, and {facts.token(facts.ids[t])} came instead."
    )
    if result.name == "repetition_penalty" and not facts.settings.ranks_beams:
        old, new = (float(r.scores[favourite]) for r in (facts.raw(t), result))
        message += f" It scales the logit, which went from {old:.1f} to {new:.1f}."
    if len(displaced) > 1:
        message += f" Sure tokens were displaced at {len(displaced)} steps."

    def culprit(plan: Plan) -> Stage | None:
        return next(
            (found.stage for t in harmful or displaced if (found := displacer_at(t, plan))), None
        )

    changes = facts.repair(culprit, lambda stage: [])
    return Finding("overruled", message, tuple(displaced), changes, bool(harmful))


def _is_penalty(name: str) -> bool:
    """A user's processor against repeats counts too. Others, like grammars, mean to overrule."""
    return name in _PENALTIES or bool(re.search("repe(at|tition)", name, re.IGNORECASE))


def _sure_token(raw: StageResult, eos: tuple[int, ...]) -> int | None:
    best = raw.best(2)
    if len(best) < 2 or best[0] in eos:
        return None
    first, second = raw.probs[best].tolist()
    return best[0] if first >= max(_SURE, _LEAD * second) else None


def _displacer(d: Distribution, favourite: int) -> StageResult | None:
    """The stage that displaced the model's favourite, if the favourite lost enough by it."""
    blamed = displacing_stage(d, [favourite])
    before = float(d.raw.probs[favourite])
    most = before if before >= _CERTAIN else before / _FALL
    return blamed if blamed and float(blamed.probs[favourite]) < most else None


def _does_harm(facts: Evidence, t: int, token_id: int, penalty: StageResult) -> bool:
    """In prose, a mild penalty only picks another wording, which is how it breaks a loop."""
    prompt, output = facts.trace.prompt_ids, facts.ids[:t]
    phrase = [*prompt[-2:], *output[-2:], token_id][-3:]
    word, in_prompt = facts.spelled([token_id]), _contains(prompt, phrase)
    is_worded = all(facts.spelled([i]).strip().isalnum() for i in phrase[:-1])
    is_repeat = _contains(output, phrase) or (
        _contains(output, phrase[1:]) and len(set(phrase[1:])) == 1
    )
    if _STRUCTURE.search(facts.spelled([*prompt[-_NEARBY:], *output[-_NEARBY:], token_id])):
        return not (is_repeat and is_worded and not in_prompt)
    is_asked = facts.written.messages or facts.trace.prompt.source or t < len(phrase)
    if is_repeat and not (in_prompt and is_asked):
        return False
    if _HARSH.get(penalty.name, lambda value: False)(getattr(facts.settings, penalty.name, None)):
        return True
    is_quote = any(facts.trace.vocabulary.piece(i).endswith(_CURLY) for i in phrase[-2:])
    if is_quote or _INTERCHANGEABLE.fullmatch(word):
        return bool(in_prompt and is_asked and not word.isspace())
    return _contains(prompt, phrase[1:]) or not word.strip().isalnum()


def _contains(ids: list[int], phrase: list[int]) -> bool:
    return any(ids[i : i + len(phrase)] == phrase for i in range(len(ids)))


def ban_evaded(facts: Evidence) -> Finding | None:
    evasions, settings, vocabulary = _evasions(facts), facts.settings, facts.trace.vocabulary
    if not evasions:
        return None
    steps, word = evasions[0]
    banned, name = next(iter(banned_words(settings, vocabulary)[word].items()))
    used = [tuple(facts.ids[t] for t in span) for span, _ in evasions]

    def listed(ids: tuple[int, ...]) -> str:
        return f"{' '.join(map(facts.token, ids))} {list(ids)}"

    words = dict.fromkeys(word for _, word in evasions)
    spellings = [*used, *(s for word in words for s in _spellings(vocabulary, word))]
    changes: Changes
    if settings.engine.has("bad_words_ids"):
        every = dict.fromkeys([*settings.bad_words_ids, *spellings])
        changes, count = {"bad_words_ids": [list(ids) for ids in every]}, len(set(spellings))
    else:  # single tokens are all that this engine can ban
        longest = (max(ids, key=lambda i: len(vocabulary.piece(i))) for ids in used)
        single = dict.fromkeys([*longest, *(ids[0] for ids in spellings if len(ids) == 1)], -100.0)
        changes, count = {"logit_bias": dict(settings.logit_bias) | single}, len(single)
    message = (
        f"{name} bans {listed(banned)}, but “{visible(word)}” came out at step {steps[0]} as "
        f"{listed(used[0])}. A ban covers one spelling; the suggestion covers {count}."
    )
    where = sorted({t for span, _ in evasions for t in span})
    return Finding(
        "ban_evaded", message, tuple(where), changes if settings.engine.has(*changes) else {}
    )


def _evasions(facts: Evidence) -> list[tuple[range, bytes]]:
    """The steps at which each banned text came out in tokens that were not banned."""
    vocabulary, found = facts.trace.vocabulary, []
    if not (words := banned_words(facts.settings, vocabulary)):
        return []
    pieces = [b"\0" if i in vocabulary.special_ids else vocabulary.piece(i) for i in facts.ids]
    text, ends = b"".join(pieces), list(accumulate(map(len, pieces)))
    for word, banned in words.items():
        whole = set(_occurrences(text, word))
        for start, stop in (match.span() for match in re.finditer(re.escape(word), text)):
            first, last = (sum(end <= at for end in ends) for at in (start, stop - 1))
            # Inside a longer word, it counts only where the model wanted the banned token.
            if (start, stop) not in whole and tuple(facts.favourites(first, 1)) not in banned:
                continue
            ids = tuple(facts.ids[first : last + 1])
            spaced = tuple(facts.ids[max(first - 1, 0) : last + 1])
            if last in facts.free and ids not in banned and spaced not in banned:
                found.append((range(first, last + 1), word))
    return sorted(found, key=lambda item: item[0].start)


def _occurrences(text: bytes, word: bytes) -> Iterator[tuple[int, int]]:
    """Where the word stands whole. Wide scripts put no space between words."""

    def joined(left: bytes, right: bytes) -> bool:
        pair = left[-4:].decode(errors="ignore")[-1:] + right[:4].decode(errors="ignore")[:1]
        return len(pair) == 2 and pair.isalnum() and "W" not in map(east_asian_width, pair)

    for start, stop in (match.span() for match in re.finditer(re.escape(word), text)):
        if not joined(text[:start], word) and not joined(word, text[stop:]):
            yield start, stop


def _spellings(vocabulary: Vocabulary, word: bytes) -> list[tuple[int, ...]]:
    """Tokens that hold the word, and then its splits, those with the fewest tokens first."""
    pieces = {
        i: vocabulary.piece(i)
        for i in vocabulary.overlapping(word)
        if i not in vocabulary.special_ids
    }
    whole = [(i,) for i, piece in pieces.items() if any(_occurrences(piece, word))]
    parts = {i: piece for i, piece in pieces.items() if piece != b" " and word not in piece}

    def splits(rest: bytes, count: int) -> Iterator[tuple[int, ...]]:
        for i, piece in parts.items():
            if count == 1 and piece == rest:
                yield (i,)
            elif count > 1 and rest.startswith(piece):
                yield from ((i, *tail) for tail in splits(rest[len(piece) :], count - 1))

    every = (
        s for count in range(2, 6) for text in (b" " + word, word) for s in splits(text, count)
    )
    return [*whole, *islice(every, _SPELLINGS)]
