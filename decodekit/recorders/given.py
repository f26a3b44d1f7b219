"""What texts and logged replies share: tokens that are given, and settings that may not be."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from decodekit.config.options import OPTIONS
from decodekit.config.plan import Plan
from decodekit.config.settings import RANDOM, UNKNOWN, Settings
from decodekit.loop import Run
from decodekit.results.row import Row
from decodekit.results.step import Sequence as ResultSequence
from decodekit.search.base import Pick
from decodekit.stages import STAGES
from decodekit.tokens.prefix import Prompt

_DECODING_SETTINGS = ("do_sample", "stop_strings", *(name for name in OPTIONS if name in STAGES))
# A step's given rows -> its raw rows, and by place the outputs of stages that cannot be replayed.
RowMapper = Callable[[list[Row]], tuple[list[Row], Mapping[int, list[Row]]]]


class Output(NamedTuple):
    """One sequence that an engine generated."""

    token_ids: Sequence[int]
    rows: Iterable[Row]  # from which each token was picked
    finish_reason: str
    text: str | None = None  # if it is not what the tokens spell


def with_unknown(settings: Settings) -> Settings:
    """What was not given has no stage, and the origin "unknown". A new run fills it in."""
    lacking = (name for name in _DECODING_SETTINGS if name not in settings.given)
    unknown = {name: (OPTIONS[name].default, UNKNOWN) for name in lacking}
    return settings.inherit({**settings.inherited, **unknown})


def with_values(settings: Settings, values: Mapping[str, Any], origin: str) -> Settings:
    """Add inherited values, such as those inferred from the output."""
    return settings.inherit({**settings.inherited, **{k: (v, origin) for k, v in values.items()}})


def with_seed(settings: Settings) -> Settings:
    """A fixed seed, if there is none, so that comparisons and reruns repeat."""
    return with_values(settings, {"seed": 0}, RANDOM) if settings.seed is None else settings


def follow(
    plan: Plan,
    prompt: Prompt,
    outputs: Sequence[Output],
    map_rows: RowMapper = lambda rows: (rows, {}),
) -> tuple[Run, tuple[ResultSequence, ...]]:
    """Run the loop with these tokens as its picks."""
    run, rows = Run(plan, prompt), [iter(output.rows) for output in outputs]
    run.search.live = [branch for branch in run.search.live if outputs[branch.sample].token_ids]
    for t in range(max(len(output.token_ids) for output in outputs)):
        live = [outputs[sample].token_ids for sample in run.search.samples]
        picks = [Pick(row, ids[t], stop=t == len(ids) - 1) for row, ids in enumerate(live)]
        raw, effects = map_rows([next(rows[sample]) for sample in run.search.samples])
        run.advance(raw, picks, effects)
    return run, tuple(
        replace(s, finish_reason=r.finish_reason, text=s.text if r.text is None else r.text)
        for s, r in zip(run.search.sequences(), outputs, strict=True)
    )
