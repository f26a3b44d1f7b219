"""What texts and logged replies share: tokens that are given, and settings that may not be."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from decodekit.config.options import OPTIONS
from decodekit.config.plan import Plan
from decodekit.config.settings import RANDOM, UNKNOWN, Settings
from decodekit.loop import Run
from decodekit.results.row import Row
from decodekit.results.step import Sequence as Outcome
from decodekit.search.base import Pick
from decodekit.stages import STAGES
from decodekit.tokens.prefix import Prompt

_DECIDING = ("do_sample", "stop_strings", *(name for name in OPTIONS if name in STAGES))
# From a step's rows, the raw ones and the outputs of stages that are not to be replayed.
Reading = Callable[[list[Row]], tuple[list[Row], Mapping[int, list[Row]]]]


class Route(NamedTuple):
    """One output."""

    token_ids: Sequence[int]
    rows: Iterable[Row]  # from which each token was picked
    finish_reason: str
    text: str | None = None  # if it is not what the tokens spell


def with_unknown(settings: Settings) -> Settings:
    """What was not given has no stage, and the origin "unknown". A new run fills it in."""
    lacking = (name for name in _DECIDING if name not in settings.given)
    unknown = {name: (OPTIONS[name].default, UNKNOWN) for name in lacking}
    return settings.inherit({**settings.inherited, **unknown})


def with_shown(settings: Settings, values: Mapping[str, Any], origin: str) -> Settings:
    """Add what the output itself shows."""
    return settings.inherit({**settings.inherited, **{k: (v, origin) for k, v in values.items()}})


def with_seed(settings: Settings) -> Settings:
    """It only keys the draws of a comparison or a rerun, which should repeat."""
    return with_shown(settings, {"seed": 0}, RANDOM) if settings.seed is None else settings


def follow(
    plan: Plan, prompt: Prompt, routes: Sequence[Route], reading: Reading = lambda rows: (rows, {})
) -> tuple[Run, tuple[Outcome, ...]]:
    """Take the loop along these tokens."""
    run, rows = Run(plan, prompt), [iter(route.rows) for route in routes]
    run.search.live = [branch for branch in run.search.live if routes[branch.sample].token_ids]
    for t in range(max(len(route.token_ids) for route in routes)):
        live = [routes[sample].token_ids for sample in run.search.samples]
        picks = [Pick(row, ids[t], stop=t == len(ids) - 1) for row, ids in enumerate(live)]
        raw, effects = reading([next(rows[sample]) for sample in run.search.samples])
        run.advance(raw, picks, effects)
    return run, tuple(
        replace(s, finish_reason=r.finish_reason, text=s.text if r.text is None else r.text)
        for s, r in zip(run.search.sequences(), routes, strict=True)
    )
