"""`futures`: the likeliest whole outputs under given settings."""

import heapq
from collections.abc import Callable, Iterator
from typing import Any, Unpack

from decodekit.analysis.futures.growth import Growth, Guide
from decodekit.analysis.futures.tree import Futures
from decodekit.checks.values import Number
from decodekit.checks.wording import warn
from decodekit.config.options import Keywords
from decodekit.config.settings import Settings
from decodekit.generation import start
from decodekit.models.base import Model
from decodekit.tokens.prefix import Prefix

BUDGET = Number(1, 20_000, whole=True)
_TOP = Number(1, 1_000_000, whole=True)
_CHILDREN = 2**24  # kept over all prefixes, at 16 bytes each


def futures(
    model: Model,
    prompt: Any,
    top: int = 10,
    budget: int = 512,
    *,
    settings: Settings | None = None,
    **values: Unpack[Keywords],
) -> Futures:
    """Expand prefixes, best first, until the `top` likeliest outputs are proven.

    At most `budget` prefixes are expanded. An interrupt returns the tree so far.
    """
    top, budget = _TOP("top", top), BUDGET("budget", budget)
    growth = begin(model, prompt, Settings.merge(settings, values), top, budget)
    finish(until_proven(growth, top, budget))
    return Futures.of(growth)


def begin(
    model: Model, prompt: Any, settings: Settings, top: int, budget: int, guide: Guide | None = None
) -> Growth:
    run = start(model, prompt, settings.replace(num_return_sequences=1))
    # No prefix can have more children expanded or listed than this.
    width = min(top + budget, _CHILDREN // budget)
    return Growth(model, run.plan, run.prompt, width, guide)


def until_proven(
    growth: Growth, top: int, budget: int, only: Callable[[Prefix], bool] | None = None
) -> Iterator[None]:
    def done() -> bool:
        if len(growth.finished) < top:
            return False
        return heapq.nlargest(top, (row.logprob for row in growth.finished))[-1] >= growth.bound

    return growth.grow(budget, done, only)


def finish(work: Iterator[None]) -> None:
    try:
        for _ in work:
            pass
    except KeyboardInterrupt:
        warn("Interrupted. Returning what was explored so far.")
