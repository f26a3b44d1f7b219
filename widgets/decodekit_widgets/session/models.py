"""The models that one explorer is using."""

from dataclasses import dataclass
from weakref import WeakValueDictionary

from decodekit.models.base import Model
from decodekit.models.checkpoint import Progress
from decodekit.models.loading import load


@dataclass(frozen=True)
class ModelSource:
    name: str
    backend: str = "torch"
    dtype: str | None = None

    @classmethod
    def of(cls, model: Model) -> "ModelSource":
        return cls(model.name, model.backend)


# Explorers share what is loaded by name, for as long as any of them uses it.
_shared: WeakValueDictionary[ModelSource, Model] = WeakValueDictionary()


class LoadedModels:
    """Holds the user's own model, and the latest one for each role. Others are let go."""

    def __init__(self, own: Model | None = None) -> None:
        self._own = {ModelSource.of(own): own} if own else {}
        self._held: dict[str, Model] = {}

    def ready(self, source: ModelSource, role: str = "A") -> Model | None:
        model = self._own.get(source) or _shared.get(source)
        if model:
            self._held[role] = model
        return model

    def fetch(self, source: ModelSource, progress: Progress, role: str = "A") -> Model:
        if model := self.ready(source, role):
            return model
        progress("Starting", None)
        model = load(source.name, backend=source.backend, dtype=source.dtype, progress=progress)
        self._held[role] = _shared[source] = model
        return model
