"""`record`: turn a transformers model's own `generate` calls into traces."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from decodekit.inert import warn
from decodekit.loading import load
from decodekit.models.base import Model
from decodekit.settings import Settings
from decodekit.trace import Trace

if TYPE_CHECKING:
    from decodekit.recorders.hf_call import Call


class Recording:
    """A context manager that collects the `generate` calls made while it is open."""

    def __init__(self, hf_model: Any, tokenizer: Any, settings: Settings) -> None:
        self._hf_model, self._tokenizer, self._settings = hf_model, tokenizer, settings
        self._model = load(hf_model, tokenizer)
        self._calls: list[Call] = []
        self._warned: list[str] = []
        self._unraised: list[str] = []

    @property
    def traces(self) -> list[Trace]:
        """One per prompt, in the order of the calls. A call that still runs is there so far."""
        return [trace for call in self._calls for trace in call.traces]

    @property
    def notes(self) -> list[str]:
        """The notes of every trace, and the reason for each call that has none."""
        of_traces = (note for trace in self.traces for note in trace.notes)
        return list(dict.fromkeys([*self._warned, *of_traces]))

    def __enter__(self) -> Recording:
        from decodekit.recorders.hf_patch import attach

        attach(self._hf_model, self)
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        from decodekit.recorders.hf_patch import detach

        detach(self._hf_model, self)
        unraised, self._unraised = self._unraised, []
        for message in unraised if kind is None else ():
            warn(message)

    def __repr__(self) -> str:
        return f"Recording(traces={len(self.traces)}, notes={len(self.notes)})"

    def _current_model(self) -> Model:
        """A model holds a copy of the generation config, which users edit between calls."""
        if self._model.generation_config != self._hf_model.generation_config.to_diff_dict():
            self._model = load(self._hf_model, self._tokenizer)
        return self._model

    def _warn(self, message: str) -> None:
        self._warned.append(message)
        try:
            warn(message)
        except Warning:  # a filter made it an error, which must not cost the user their result
            self._unraised.append(message)


def record(
    hf_model: Any, tokenizer: Any = None, *, max_trace_bytes: int | None = None
) -> Recording:
    """Record every `hf_model.generate(...)` in a `with` block, without changing its result."""
    from transformers import GenerationMixin, PreTrainedTokenizerBase

    # Adapters and torch.compile wrap the model that really generates.
    modules = hf_model.modules() if hasattr(hf_model, "modules") else ()
    generator = next((module for module in modules if isinstance(module, GenerationMixin)), None)
    if generator is None:
        raise ValueError(
            f"record needs a transformers model that can generate, not {type(hf_model).__name__}. "
            "For a pipeline, pass its .model; for a model from dk.load, its .hf_model."
        )
    if not isinstance(tokenizer, PreTrainedTokenizerBase | None):
        raise ValueError(f"Expected a transformers tokenizer, not {type(tokenizer).__name__}.")
    budget = {} if max_trace_bytes is None else {"max_trace_bytes": max_trace_bytes}
    return Recording(generator, tokenizer, Settings("transformers", **budget))
