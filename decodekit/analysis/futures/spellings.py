"""`spellings`: how likely a text is, over all the ways in which tokens can spell it."""

import math
from bisect import bisect_left
from itertools import takewhile
from typing import Any, Unpack

from decodekit.analysis.futures.search import BUDGET, begin, finish
from decodekit.analysis.futures.tree import Futures
from decodekit.checks import limits
from decodekit.checks import values as checks
from decodekit.config.options import Keywords
from decodekit.config.settings import Settings
from decodekit.models.base import Model, check_model
from decodekit.search.base import Branch
from decodekit.tokens.vocabulary import Vocabulary

_NEGLIGIBLE = math.log(1e-9)  # against the likeliest spelling


def spellings(
    model: Model,
    prompt: Any,
    text: str,
    *,
    budget: int = 512,
    settings: Settings | None = None,
    **values: Unpack[Keywords],
) -> Futures:
    """The shortest outputs that start with `text`. `prob` is the share of seeds that give one."""
    check_model(model)
    if not checks.text("the text", text):
        raise ValueError("The text is empty, so every output starts with it.")
    limits.check("The number of characters in the text", len(text), limits.STEPS - 1)
    merged, budget = Settings.merge(settings, values), BUDGET("budget", budget)
    if merged.max_new_tokens is None and merged.max_length is None and not merged.preset:
        # No limit was set, and the default one should not be what rules the text out.
        longest = max(len(text.encode()) + 1, merged.engine.new_tokens, merged.min_new_tokens)
        merged = merged.replace(max_new_tokens=min(longest, limits.STEPS))
    guide = _Speller(model.vocabulary, text, model.decoder_start_id is not None)
    growth = begin(model, prompt, merged, model.vocab_size, budget, guide)

    def done() -> bool:
        return bool(growth.finished) and growth.bound < growth.finished[0].logprob + _NEGLIGIBLE

    finish(growth.grow(budget, done))
    return Futures.of(growth, text)


class _Speller:
    """Says which tokens can still lead to the text."""

    def __init__(self, vocabulary: Vocabulary, text: str, drops_space: bool) -> None:
        """An encoder-decoder's text has lost the space with which its first token starts."""
        self.vocabulary, self.text = vocabulary, text
        self.targets = [text.encode(), *[b" " + text.encode()] * drops_space]
        special = vocabulary.special_ids
        self.pieces = [b"" if i in special else piece for i, piece in enumerate(vocabulary.pieces)]
        self.table = sorted(zip(self.pieces, range(vocabulary.size), strict=True))

    def __call__(self, branch: Branch) -> list[int] | bool | None:
        written = b"".join(self.pieces[token_id] for token_id in branch.prefix.output())
        if any(map(written.startswith, self.targets)):
            shown = branch.text.released
            if branch.text.stopped or branch.text.held:  # a stop string can take text back
                return shown.removeprefix(" " * len(self.targets[1:])).startswith(self.text) or None
            return True
        rests = [target[len(written) :] for target in self.targets if target.startswith(written)]
        return sorted({token_id for rest in rests for token_id in self._fitting(rest)})

    def _fitting(self, rest: bytes) -> list[int]:
        """The tokens that start `rest`, and those that start with it."""
        found = self._from(rest, whole=False)
        for size in range(min(len(rest), 256)):
            found += self._from(rest[:size], whole=True)
        return found

    def _from(self, piece: bytes, whole: bool) -> list[int]:
        places = range(bisect_left(self.table, (piece,)), len(self.table))
        fits = bytes.__eq__ if whole else bytes.startswith
        return [
            self.table[at][1] for at in takewhile(lambda at: fits(self.table[at][0], piece), places)
        ]
