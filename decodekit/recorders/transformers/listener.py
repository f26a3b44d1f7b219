"""The state of one recording: its model, its calls and its warnings."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from decodekit.backends.loading import load
from decodekit.backends.pytorch.model import vocabulary_of
from decodekit.backends.pytorch.wrappers import essential, generator_in
from decodekit.checks.wording import warn
from decodekit.config.settings import Settings
from decodekit.models.base import Model
from decodekit.recorders.transformers.call import CallRecorder, RunningCall
from decodekit.tokens.prefix import Prefix


class WatchedModel(Model):
    """A model whose input is not text, such as speech. Its traces take their facts from this."""

    def __init__(self, hf_model: Any, tokenizer: Any) -> None:
        config = hf_model.generation_config.to_diff_dict()
        name = hf_model.config.name_or_path or type(hf_model).__name__
        super().__init__(name, vocabulary_of(hf_model, tokenizer), config)
        self.dtype = str(hf_model.dtype).removeprefix("torch.")

    def forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        raise ValueError(f"{self.name} does not generate text from token ids.")


class Listener:
    def __init__(self, hf_model: Any, tokenizer: Any, settings: Settings) -> None:
        self._wrapped, self._tokenizer, self._settings = essential(hf_model), tokenizer, settings
        self.hf_model = generator_in(hf_model)  # whose methods a call goes through
        self._model: Model | None = None
        self.calls: list[CallRecorder] = []
        self.warned: list[str] = []
        self.deferred: list[str] = []  # warnings to raise when the `with` block ends

    def begin(self, arguments: dict[str, Any]) -> CallRecorder:
        running = RunningCall(self.hf_model, arguments, self._current_model, self._settings)
        call = CallRecorder(running, self.warn)
        self.calls.append(call)
        return call

    def warn(self, message: str) -> None:
        self.warned.append(message)
        try:
            warn(message)
        except Warning:  # a filter made it an error, which must not cost the user their result
            self.deferred.append(message)

    def _load(self) -> Model:
        if self.hf_model.main_input_name == "input_ids":
            return load(self._wrapped, self._tokenizer)
        return WatchedModel(self.hf_model, self._tokenizer)

    def _current_model(self) -> Model:
        """A model holds a copy of the generation config, which users edit between calls."""
        config = self._wrapped.generation_config.to_diff_dict()
        if self._model is None or self._model.generation_config != config:
            self._model = self._load()
        else:
            self._model.cache.refresh()
        return self._model
