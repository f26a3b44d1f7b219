"""The texts that a run's settings were meant to keep out."""

from decodekit.config.settings import ARGUMENT, Settings
from decodekit.tokens.vocabulary import Vocabulary

_BANNING_BIAS = -20  # APIs that cannot ban a token are given a large negative bias


def banned_words(
    settings: Settings, vocabulary: Vocabulary
) -> dict[bytes, dict[tuple[int, ...], str]]:
    """Each text, without the spaces around it -> its banned spellings -> the setting's name."""
    bans: dict[tuple[int, ...], str] = {}
    bans |= {(i,): "logit_bias" for i, bias in settings.logit_bias if bias <= _BANNING_BIAS}
    if settings.origin("suppress_tokens") == ARGUMENT:  # a model's own list is about tokens
        bans |= {(i,): "suppress_tokens" for i in settings.suppress_tokens}
    bans |= dict.fromkeys(settings.bad_words_ids, "bad_words_ids")
    words: dict[bytes, dict[tuple[int, ...], str]] = {}
    for ids, name in bans.items():
        if vocabulary.special_ids.isdisjoint(ids) and (word := vocabulary.spell(ids).strip(b" ")):
            words.setdefault(word, {})[ids] = name
    return words
