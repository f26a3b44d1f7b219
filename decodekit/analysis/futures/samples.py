"""Many samples with no trace kept."""

import math
import re
from collections import deque
from collections.abc import Callable, Hashable

from decodekit.config.settings import Settings
from decodekit.draw.noise import key
from decodekit.loop import BATCH_ROWS, Run, drive, prepare
from decodekit.models.base import Model
from decodekit.results.step import Sequence
from decodekit.tokens.prefix import Prompt


def sample(model: Model, prompt: Prompt, settings: Settings, count: int) -> list[Sequence]:
    """`count` outputs, whose noise is fixed by the seed but unrelated to that seed's own text."""
    # Greedy search refuses several rows, although XTC or a user's stage can still vary it.
    rows, outputs = BATCH_ROWS if settings.sampling else 1, []
    for start in range(0, count, rows):
        seed = key("samples", str(settings.seed), start, repr(settings.forced_token_ids)) % 2**63
        own = settings.replace(seed=seed, num_return_sequences=min(rows, count - start))
        run = Run(*prepare(model, prompt, own), observer=lambda step, scores: None)
        deque(drive(model, [run]), maxlen=0)
        outputs += run.search.sequences()
    return outputs


def answer(name: str, function: Callable[[str], Hashable], text: str) -> Hashable:
    """What a user's function makes of a text. Answers are counted, so like ones must be equal."""
    value = function(text)
    if isinstance(value, re.Match) or (isinstance(value, float) and math.isnan(value)):
        raise ValueError(
            f"{name} returned {value!r:.60}, which equals no other answer. Return True or False, "
            "text, a number or None."
        )
    return value
