"""`record`: turn a transformers model's own `generate` calls into traces."""

from __future__ import annotations

from copy import copy
from typing import TYPE_CHECKING, Any

from decodekit.checks.values import expect
from decodekit.checks.wording import warn
from decodekit.config.settings import Settings
from decodekit.trace import Trace

if TYPE_CHECKING:
    from decodekit.recorders.transformers.listener import Listener


class Recording:
    """A context manager that collects the `generate` calls made while it is open."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    @property
    def traces(self) -> list[Trace]:
        """One per prompt, in the order of the calls. A call that still runs is there so far."""
        return [trace for call in self._listener.calls for trace in call.traces]

    @property
    def notes(self) -> list[str]:
        """The notes of every trace, and the reason for each call that has none."""
        of_calls = (note for call in self._listener.calls for note in call.notes)
        of_traces = (note for trace in self.traces for note in trace.notes)
        return list(dict.fromkeys([*self._listener.warned, *of_calls, *of_traces]))

    def __enter__(self) -> Recording:
        from decodekit.recorders.transformers.patch import attach

        attach(self._listener)
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        from decodekit.recorders.transformers.patch import detach

        detach(self._listener)
        deferred, self._listener.deferred = self._listener.deferred, []
        for message in deferred if kind is None else ():
            warn(message)

    def __repr__(self) -> str:
        return f"Recording(traces={len(self.traces)}, notes={len(self.notes)})"


def record(
    hf_model: Any, tokenizer: Any = None, *, max_trace_bytes: int | None = None
) -> Recording:
    """Record every `hf_model.generate(...)` in a `with` block, without changing its result.

    `tokenizer` may also be a processor that holds one.
    """
    from transformers import GenerationMixin, PreTrainedTokenizerBase

    from decodekit.backends.pytorch.wrappers import generator_in
    from decodekit.recorders.transformers.listener import Listener

    if not isinstance(generator_in(hf_model), GenerationMixin):
        raise ValueError(
            f"record needs a transformers model that can generate, not {type(hf_model).__name__}. "
            "For a pipeline, pass its .model; for a model from dk.load, its .hf_model."
        )
    if isinstance(getattr(tokenizer, "tokenizer", None), PreTrainedTokenizerBase):
        tokenizer = _tokenizer_of(tokenizer)
    expect(tokenizer, PreTrainedTokenizerBase | None, "a transformers processor or tokenizer")
    budget: dict[str, Any] = {} if max_trace_bytes is None else {"max_trace_bytes": max_trace_bytes}
    return Recording(Listener(hf_model, tokenizer, Settings("transformers", **budget)))


def _tokenizer_of(processor: Any) -> Any:
    """A processor can hold the chat template that its tokenizer lacks."""
    tokenizer, template = processor.tokenizer, getattr(processor, "chat_template", None)
    if template and not tokenizer.chat_template:
        tokenizer = copy(tokenizer)
        tokenizer.chat_template = template
    return tokenizer
