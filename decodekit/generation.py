"""The calls that start a run: generate, batch, stream, and one distribution on its own."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from threading import Lock
from typing import Any, Unpack

from decodekit.checks import limits
from decodekit.checks.values import callables, check_ids, logit_row
from decodekit.checks.wording import warn
from decodekit.config.no_effect import InertSettingWarning, warn_inert, warn_unmodelled
from decodekit.config.options import Keywords
from decodekit.config.plan import inherit, make_plan
from decodekit.config.settings import MODEL_CONFIG, Settings
from decodekit.loop import Run, drive
from decodekit.models.base import Model
from decodekit.models.prompts import id_list, prompt_list
from decodekit.results.distributions import Distribution, check_scores, run_stages
from decodekit.results.row import WholeRow
from decodekit.results.step import Step
from decodekit.tokens.prefix import Prefix, Prompt
from decodekit.tokens.vocabulary import Vocabulary
from decodekit.trace import Trace

Hooks = Iterable[Callable[[Step], object]]


class Stream:
    """An iterator of steps. The model runs only while a step is being asked for."""

    def __init__(self, model: Model, run: Run, hooks: Hooks = ()) -> None:
        self._model, self._run, self._hooks = model, run, callables("hooks", hooks)
        self._steps = drive(model, [run])
        self._closed = False
        self._stepping = Lock()

    @property
    def trace(self) -> Trace:
        """The run so far. After `close` or an error, unfinished sequences are "cancelled"."""
        with self._stepping:
            trace = Trace.of(self._run, self._model)
        return trace.cancelled() if self._closed else trace

    def close(self) -> None:
        self._closed = True

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Step:
        if self._closed:
            raise StopIteration
        try:
            with self._stepping:
                _, step = next(self._steps)
            _observe(self._hooks, step)
        except BaseException:
            self.close()
            raise
        return step

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncStream:
    """A `Stream` whose steps run in a thread, so that the event loop stays free."""

    def __init__(self, steps: Stream) -> None:
        self._stream = steps

    @property
    def trace(self) -> Trace:
        return self._stream.trace

    async def aclose(self) -> None:
        self._stream.close()

    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> Step:
        try:
            step = await asyncio.to_thread(next, self._stream, None)
        except asyncio.CancelledError:
            self._stream.close()  # the step in flight reaches the trace, but no reader
            raise
        if step is None:
            raise StopAsyncIteration
        return step

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, *error: object) -> None:
        self._stream.close()


def _observe(hooks: Hooks, step: Step) -> None:
    for hook in hooks:
        try:
            hook(step)
        except StopIteration as error:  # a stream's reader would take it for the end of the run
            raise RuntimeError("A hook raised StopIteration.") from error


def stream(
    model: Model,
    prompt: Any,
    settings: Settings | None = None,
    *,
    hooks: Hooks = (),
    **values: Unpack[Keywords],
) -> Stream:
    """Yield each step as it is taken. The steps' `text` joins to the whole text."""
    return Stream(model, start(model, prompt, Settings.merge(settings, values)), hooks)


def astream(
    model: Model,
    prompt: Any,
    settings: Settings | None = None,
    *,
    hooks: Hooks = (),
    **values: Unpack[Keywords],
) -> AsyncStream:
    """`stream` for `async for`."""
    return AsyncStream(stream(model, prompt, settings, hooks=hooks, **values))


def generate(
    model: Model,
    prompt: Any,
    settings: Settings | None = None,
    *,
    hooks: Hooks = (),
    **values: Unpack[Keywords],
) -> Trace:
    """Decode a prompt (text, chat messages or ids), and record every step."""
    return generate_batch(model, [prompt], settings, hooks=hooks, **values)[0]


def generate_batch(
    model: Model,
    prompts: Iterable[Any],
    settings: Settings | None = None,
    *,
    hooks: Hooks = (),
    **values: Unpack[Keywords],
) -> list[Trace]:
    """Decode several prompts in shared forward passes. Each comes out as it would alone."""
    merged, observers = Settings.merge(settings, values), callables("hooks", hooks)
    runs = [start(model, prompt, merged) for prompt in prompt_list(prompts)]
    for _, step in drive(model, runs):
        _observe(observers, step)
    return [Trace.of(run, model) for run in runs]


def distribution(
    logits: Any,
    history: Any = (),
    settings: Settings | None = None,
    *,
    prompt: Any = (),
    vocabulary: Vocabulary | None = None,
    **values: Unpack[Keywords],
) -> Distribution:
    """Run the stages on one row of logits, with no model.

    `history` holds the ids generated so far, and `prompt` those before them.
    """
    if isinstance(history, Settings) and settings is None:
        history, settings = (), history
    row = logit_row("logits", logits)
    if row.ndim != 1 or len(row) == 0:
        raise ValueError(f"logits must be one non-empty row, not shaped {list(row.shape)}.")
    before, output = id_list("prompt", prompt), id_list("history", history)
    check_ids("the history", before + output, len(row))
    limits.check("The length of the history", len(output), limits.STEPS)
    if vocabulary and vocabulary.size != len(row):
        raise ValueError(f"There are {len(row):,} logits for {vocabulary.size:,} tokens.")
    merged = Settings.merge(settings, values)
    if merged.max_new_tokens is None and merged.max_length is None:
        # Nothing is generated here, so the default length must not clash with other settings.
        wanted = max(merged.min_new_tokens, 1) + len(output) + 1
        merged = merged.replace(max_new_tokens=min(wanted, limits.STEPS))
    # A trace's settings keep what they took from its model, such as the EOS id.
    config = {name: v for name, (v, origin) in merged.inherited.items() if origin == MODEL_CONFIG}
    plan = make_plan(inherit(merged, config), vocabulary or Vocabulary(len(row)), len(before))
    warn_inert(plan)
    # With no logits for the earlier steps, Mirostat is taken to have met its target on each.
    total = -len(output) * merged.mirostat_tau * math.log(2)
    prefix = replace(Prefix.root(Prompt(tuple(before))).extend_by(output), total=total)
    scores = run_stages(plan.stages, row[None], plan.history((prefix,), row))
    check_scores(plan.stages, scores, len(output))
    return Distribution(plan.stages, [WholeRow(after[0]) for after in scores], plan.vocabulary)


def start(model: Model, prompt: Any, settings: Settings) -> Run:
    """`Run.start`, with a warning for each setting that will not act."""
    run = Run.start(model, prompt, settings)
    warn_inert(run.plan)
    if settings.chat_template_kwargs and not run.prompt.is_chat:
        reason = "the prompt is not a list of chat messages"
        warn(f"chat_template_kwargs has no effect: {reason}.", InertSettingWarning)
    warn_unmodelled([settings], model.generation_config)
    return run
