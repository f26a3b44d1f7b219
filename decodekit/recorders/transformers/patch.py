"""Replace four methods of one model while it is recorded, and put them back.

No public hook shows the processors that transformers builds itself, or the scores that it draws
from. So the private methods that build its lists and its drafts are wrapped, with `generate`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from itertools import zip_longest
from threading import RLock
from types import MethodType
from typing import Any

from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import logits_process as lp

from decodekit.recorders.transformers.arguments import (
    NO_CONTINUOUS_BATCHING,
    in_continuous_batching,
)
from decodekit.recorders.transformers.call import CallRecorder, RunningCall
from decodekit.recorders.transformers.listener import Listener

_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:]
# These neither write to their input nor keep their output, so what passes between needs no copy.
_PURE = {
    lp.MinNewTokensLengthLogitsProcessor,
    lp.MinLengthLogitsProcessor,
    lp.TemperatureLogitsWarper,
    lp.TopKLogitsWarper,
    lp.TopPLogitsWarper,
    lp.MinPLogitsWarper,
}
# Why processors were built outside the patched `generate`.
_BATCHED = f"A call was not recorded: {NO_CONTINUOUS_BATCHING}."
_LOOKED_UP_EARLY = (
    "A call was not recorded, because its `generate` was looked up before the recording began. "
    "Call model.generate inside the `with` block."
)
_lock = RLock()
_patches: dict[Any, Patch] = {}


def attach(listener: Listener) -> None:
    with _lock:
        if listener.hf_model not in _patches:
            _patches[listener.hf_model] = Patch(listener.hf_model)
        _patches[listener.hf_model].listeners.append(listener)


def detach(listener: Listener) -> None:
    with _lock:
        _patches[listener.hf_model].listeners.remove(listener)
        _patches[listener.hf_model].remove_if_idle()


class Patch:
    """Shared by all recordings of a model, so that they can overlap and end in any order."""

    def __init__(self, hf_model: Any) -> None:
        self.hf_model = hf_model
        self.listeners: list[Listener] = []
        self._running = 0
        # The calls of this thread's innermost `generate`: one for each recording.
        self._calls: ContextVar[list[CallRecorder] | None] = ContextVar("calls", default=None)
        stand_ins: dict[str, Callable[..., Any]] = {
            "generate": self._generate,
            "_get_logits_processor": self._processors,
            "_get_stopping_criteria": self._criteria,
            "_get_candidate_generator": self._drafter,
        }
        self._methods = {name: self._method(name, f) for name, f in stand_ins.items()}
        self._own = {name: vars(hf_model)[name] for name in stand_ins if name in vars(hf_model)}
        vars(hf_model).update(self._methods)

    def remove_if_idle(self) -> None:
        if self.listeners or self._running:
            return
        attributes = vars(_patches.pop(self.hf_model).hf_model)
        for name, method in self._methods.items():
            if attributes.get(name) is method:  # otherwise the user has replaced it since
                del attributes[name]
                attributes.update({name: self._own[name]} if name in self._own else {})

    def _method(self, name: str, stand_in: Callable[..., Any]) -> MethodType:
        original = getattr(self.hf_model, name)

        @wraps(getattr(type(self.hf_model), name))
        def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            if owner is not self.hf_model:  # a deep copy, made during the recording
                return getattr(type(owner), name)(owner, *args, **kwargs)
            return stand_in(original, args, kwargs)

        return MethodType(method, self.hf_model)

    def _generate(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_drafting():  # a model can be its own draft, as with an early exit
            return original(*args, **kwargs)
        with _lock:
            listeners = list(dict.fromkeys(self.listeners))
            self._running += bool(listeners)
        if not listeners:
            return original(*args, **kwargs)
        arguments = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        calls = [listener.begin(arguments) for listener in listeners]
        token, result, failure = self._calls.set(calls), None, None
        try:
            result = original(*args, **kwargs)
            return result
        except BaseException as error:
            failure = error
            raise
        finally:
            self._calls.reset(token)
            with _lock:
                self._running -= 1
                self.remove_if_idle()
            for listener, call in zip(listeners, calls, strict=True):
                for message in call.end(result, failure):
                    listener.warn(message)
            del failure  # its traceback holds this frame, and so the call's tensors

    def _processors(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        processors, calls = original(*args, **kwargs), self._calls.get()
        if self._is_drafting():
            return processors
        if calls is None:
            for listener in list(self.listeners):
                listener.warn(_BATCHED if in_continuous_batching() else _LOOKED_UP_EARLY)
        watching = [c for c in calls or () if c.begin(list(processors), kwargs)]
        return _Processors(processors, watching) if watching else processors

    def _criteria(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        criteria = original(*args, **kwargs)
        if self._is_drafting():
            return criteria
        watching = [c for c in self._calls.get() or () if c.dispatch(RunningCall.watch, criteria)]
        return _Criteria(criteria, watching) if watching else criteria

    def _drafter(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The generator is made for this call alone."""
        generator, calls = original(*args, **kwargs), self._calls.get()
        return _Drafter(generator, calls) if calls else generator

    def _is_drafting(self) -> bool:
        return any(call.is_drafting for call in self._calls.get() or ())


class _Drafter:
    """A proxy for a candidate generator, which passes `isinstance` checks for it."""

    def __init__(self, generator: Any, calls: list[CallRecorder]) -> None:
        self._generator, self._calls = generator, calls

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._generator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)

    def get_candidates(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        for call in self._calls:
            call.is_drafting = True
        try:
            drafted = self._generator.get_candidates(input_ids, *args, **kwargs)
        finally:
            for call in self._calls:
                call.is_drafting = False
        for call in self._calls:
            call.dispatch(RunningCall.open_round, input_ids, *drafted)
        return drafted

    def update_candidate_strategy(self, input_ids: Tensor, scores: Tensor, matches: Any) -> Any:
        for call in self._calls:
            call.dispatch(RunningCall.close_round, input_ids, scores)
        return self._generator.update_candidate_strategy(input_ids, scores, matches)


class _Watched(list[Any]):
    def __init__(self, items: Any, calls: list[CallRecorder]) -> None:
        super().__init__(items)
        self.calls = calls


class _Processors(_Watched, LogitsProcessorList):
    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        if any(call.is_drafting for call in self.calls):  # prompt lookup asks what is banned
            return super().__call__(input_ids, scores, **kwargs)
        for call in self.calls:
            call.dispatch(RunningCall.open_step, input_ids, scores)
        for processor, following in zip_longest(self, self[1:]):
            scores = LogitsProcessorList([processor])(input_ids, scores, **kwargs)
            pure = {type(processor), type(following)} <= _PURE
            for call in self.calls:
                call.dispatch(RunningCall.processed, scores, not pure)
        return scores


class _Criteria(_Watched, StoppingCriteriaList):
    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        stops = super().__call__(input_ids, scores, **kwargs)
        for call in self.calls:
            call.dispatch(RunningCall.close_step, input_ids, stops)
        return stops
