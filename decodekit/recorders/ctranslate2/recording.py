"""Record a run of `ctranslate2.Generator`. The engine picks the tokens; the stages are replayed."""

import weakref
from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor

from decodekit.backends.ctranslate2 import CTranslate2Model
from decodekit.checks import extras
from decodekit.checks.values import expect
from decodekit.config.options import Keywords
from decodekit.config.plan import switched_on
from decodekit.config.settings import Settings
from decodekit.generation import Hooks, Stream, start
from decodekit.loop import Run
from decodekit.recorders.ctranslate2.feed import EngineFeed, Token, check_free
from decodekit.results.row import WholeRow
from decodekit.results.step import Step
from decodekit.search.base import Pick, Weight
from decodekit.stages.penalties import RepetitionPenalty
from decodekit.trace import Trace

_PRESET = "ctranslate2"
_UNSUPPORTED = ("forced_token_ids", "stages", "order", "num_return_sequences")
_BANNED = -1e9  # the engine writes the lowest float over a banned logit
_BANS = ("min_new_tokens", "no_repeat_ngram_size", "suppress_tokens", "bad_words_ids")


class _Named(Keywords, total=False):
    generator: Any
    tokenizer: Any
    prompt: Any
    settings: Settings | None
    hooks: Hooks


@overload
def record_ctranslate2(*a: Any, stream: Literal[True], **named: Unpack[_Named]) -> Stream: ...
@overload
def record_ctranslate2(*a: Any, stream: Literal[False] = ..., **named: Unpack[_Named]) -> Trace: ...
def record_ctranslate2(  # type: ignore[misc]
    generator: Any,
    tokenizer: Any,
    prompt: Any,
    settings: Settings | None = None,
    *,
    stream: bool = False,
    hooks: Hooks = (),
    **values: Unpack[Keywords],
) -> Trace | Stream:
    """Run a `ctranslate2.Generator` under the "ctranslate2" preset, and record every step.

    With `stream=True` the result is an iterator of steps, like that of `dk.stream`: the engine
    waits for the reader, and stops when the stream is closed or dropped.
    """
    extras.require("ctranslate2")
    import ctranslate2

    expect(generator, ctranslate2.Generator, "a ctranslate2.Generator")
    if not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise ValueError(f"Expected a transformers tokenizer, not {type(tokenizer).__name__}.")
    merged = _recordable(Settings.merge(settings, values))
    model = CTranslate2Model(generator, tokenizer, check_free)
    steps = _EngineStream(model, start(model, prompt, merged), hooks)
    if stream:
        return steps
    for _ in steps:
        pass
    return steps.trace


class _EngineStream(Stream):
    def __init__(self, model: CTranslate2Model, run: Run, hooks: Hooks) -> None:
        super().__init__(model, run, hooks)
        feed = EngineFeed(model.generator, model.tokens(run.prompt.ids), _options(model, run))
        self._steps = _drive(model, feed, run)
        self._stop = weakref.finalize(self, feed.close)
        self._engine = f"{_PRESET} ({model.generator.compute_type})"

    @property
    def trace(self) -> Trace:
        trace = super().trace
        return replace(trace, engine=self._engine, notes=tuple(_notes(trace)))

    def close(self) -> None:
        super().close()
        self._stop()


def _recordable(settings: Settings) -> Settings:
    if settings.preset not in (None, _PRESET):
        raise ValueError(f"CTranslate2 follows its own rules, not the {settings.preset} preset.")
    if settings.has_beams:
        raise ValueError("num_beams cannot be recorded: CTranslate2 reports no steps of a beam.")
    for name in _UNSUPPORTED:
        if switched_on(settings, name):
            raise ValueError(
                f"{name} cannot be recorded: CTranslate2 reports one sequence, and cannot be "
                "steered while it runs."
            )
    return settings.replace(preset=_PRESET)


def _options(model: CTranslate2Model, run: Run) -> dict[str, Any]:
    settings, steps = run.plan.settings, run.plan.max_steps
    # The engine's penalties see the prompt only if it steps through it, and lengths count that.
    prompt_steps = len(run.prompt.ids) - 1 if settings.penalize_prompt else 0
    banned = [*zip(settings.suppress_tokens), *settings.bad_words_ids]
    options = {
        "include_prompt_in_result": bool(settings.penalize_prompt),
        "max_length": prompt_steps + steps,
        "min_length": settings.min_new_tokens
        and prompt_steps + min(settings.min_new_tokens, steps),
        "end_token": list(settings.eos_token_id),
        "repetition_penalty": settings.repetition_penalty,
        "no_repeat_ngram_size": settings.no_repeat_ngram_size,
        "suppress_sequences": [model.tokens(word) for word in banned],
    }
    if settings.sampling:
        options["sampling_topk"], options["sampling_topp"] = settings.top_k, settings.top_p
        options["sampling_temperature"] = settings.temperature
    return options


def _drive(model: CTranslate2Model, feed: EngineFeed, run: Run) -> Iterator[tuple[Run, Step]]:
    import ctranslate2

    if _draws(run.plan.settings):
        ctranslate2.set_random_seed(run.plan.seed % (2**32 - 1))  # 2³² − 1 means unseeded
    has_bans = any(switched_on(run.plan.settings, name) for name in _BANS)
    streamed = zip(iter(feed.take, None), repeat(None))
    for token, own in _with_own_logits(model, feed, run) if has_bans else streamed:
        _check(token.logits, len(run.steps))
        logits = _before_penalty(run, token.logits)
        if own is not None:
            logits = logits.where(token.logits > _BANNED, own)
        step = run.advance([WholeRow(logits)], [Pick(0, token.token_id, token.is_last or None)])
        if not run.prefixes:
            feed.close()
        yield run, step
        if not run.prefixes:
            return


def _with_own_logits(
    model: CTranslate2Model, feed: EngineFeed, run: Run
) -> Iterator[tuple[Token, Tensor]]:
    """The engine reports logits after its bans. A pass over the text gives those that they hid.

    It can take no other call while it generates, so it has to finish the text first.
    """
    tokens, branch = [], run.search.live[0]
    while not branch.finish_reason and (token := feed.take()):
        tokens.append(token)
        pick = Pick(0, token.token_id, token.is_last or None)
        branch = branch.extend(run.plan, pick, Weight(0, 0, 0))
    feed.close()
    if tokens and branch.prefix.parent:
        yield from zip(tokens, model.forward([branch.prefix.parent], len(tokens))[0], strict=True)


def _check(logits: Tensor, step: int) -> None:
    """The engine would carry on with an arbitrary token."""
    best = logits.max()  # max passes NaN on
    if not best < torch.inf:
        raise ValueError(f"The model's logits contain NaN or +inf at step {step}.")
    if best <= _BANNED:
        raise ValueError(f"No token is left at step {step}: the bans removed them all.")


def _before_penalty(run: Run, logits: Tensor) -> Tensor:
    """Undo the engine's repetition penalty, which the replay then applies once."""
    for stage in run.plan.stages:
        if isinstance(stage, RepetitionPenalty):
            inverse = replace(stage, repetition_penalty=1 / stage.repetition_penalty)
            return inverse(logits[None], run.plan.history(run.prefixes, logits))[0]
    return logits


def _draws(settings: Settings) -> bool:
    return settings.sampling and settings.top_k != 1


def _notes(trace: Trace) -> Iterator[str]:
    settings = trace.settings
    if switched_on(settings, "repetition_penalty"):
        yield (
            "CTranslate2 reports logits after its repetition penalty. The raw logits here have "
            "the penalty taken out again, which is exact to float rounding."
        )
    if _draws(settings):
        yield (
            "CTranslate2 drew the tokens with its own random numbers. A fork or rerun uses "
            "decodekit's, so the same seed gives another text."
        )
