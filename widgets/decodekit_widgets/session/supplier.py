"""Hands a job its models, and knows where one is not the model that a trace came from."""

from collections.abc import Callable, Generator
from functools import partial
from weakref import WeakKeyDictionary

from decodekit.models.base import Model
from decodekit.models.identity import UNKNOWN_IDENTITY, Identity
from decodekit_widgets.session.models import LoadedModels
from decodekit_widgets.session.results import Result
from decodekit_widgets.state.source import ModelSource
from decodekit_widgets.state.state import State


class Supplier:
    def __init__(
        self,
        models: LoadedModels,
        recorded: Result | None,
        progress: Callable[[ModelSource, str, float | None], None],
    ) -> None:
        self.models, self._recorded, self._progress = models, recorded, progress
        # For each model, its identity at the last check of the recorded trace, and what that found.
        self._checks: WeakKeyDictionary[Model, tuple[Identity, str | None]] = WeakKeyDictionary()
        self._warnings: list[str] = []

    def side_a(self, state: State) -> Generator[None, None, Model]:
        recorded = self._recorded
        if recorded and recorded.scene.trace.unrepeatable and recorded.state.same_start(state):
            recorded.scene.trace.require_model("Generating again")
        return self.models.fetch(state.source, partial(self._progress, state.source))

    def side_b(self, source: ModelSource) -> Generator[None, None, Model]:
        return self.models.fetch(source, partial(self._progress, source), "B")

    def notes(self, source: ModelSource, model: Model) -> tuple[str, ...]:
        """What a new trace from this model has to say about it."""
        if note := self._mismatch(source, model):
            return (note,)
        if self.models.stands_in(source):
            return (
                f"The {source.backend} backend loaded {source.name} from its files, so any change "
                "that you made to your model in memory is missing.",
            )
        return ()

    def take_warnings(self) -> list[str]:
        """They are kept for a caller, because the worker's would land in some other cell."""
        taken, self._warnings = self._warnings, []
        return taken

    def _mismatch(self, source: ModelSource, model: Model) -> str | None:
        if self._recorded is None or source.name != self._recorded.state.source.name:
            return None
        recorded = self._recorded.scene.trace
        now, (then, old) = model.cache.refresh(), self._checks.get(model, (UNKNOWN_IDENTITY, None))
        if now.matches(then):
            return old
        note = (
            recorded if recorded.model is model else recorded.with_model(model)
        ).model_mismatch()
        self._checks[model] = now, note
        self._warnings += [note] if note and note != old else []
        return note
