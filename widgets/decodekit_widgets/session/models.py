"""The models that one explorer is using."""

from collections.abc import Generator
from threading import Event, Lock, Thread
from weakref import WeakValueDictionary

from decodekit.backends.checkpoint import Progress
from decodekit.backends.loading import load
from decodekit.models.base import Model
from decodekit.models.identity import Identity
from decodekit_widgets.state.source import ModelSource

_POLL_SECONDS = 0.05


class Load:
    """A model on its way. A download cannot be broken off, so it has a thread of its own."""

    def __init__(self, source: ModelSource) -> None:
        self.news: tuple[str, float | None] = ("Starting", None)
        self.outcome: Model | Exception | None = None
        self.done = Event()
        Thread(target=self._run, args=[source], name="decodekit-load", daemon=True).start()

    def _run(self, source: ModelSource) -> None:
        try:
            self.outcome = _load(source, self._hear)
        except Exception as error:
            self.outcome = error
        finally:
            with _lock:
                del _loading[source]
            self.done.set()

    def _hear(self, message: str, fraction: float | None) -> None:
        self.news = message, fraction


# Explorers share what is loaded by name, for as long as any of them uses it.
_shared: WeakValueDictionary[ModelSource, Model] = WeakValueDictionary()
_loading: dict[ModelSource, Load] = {}
_lock = Lock()


def _load(source: ModelSource, progress: Progress) -> Model:
    model = _shared[source] = load(source.name, backend=source.backend, progress=progress)
    return model


class LoadedModels:
    """Holds the user's own model, and the latest one for each role. Others are let go."""

    def __init__(self, own: Model | None = None, threads: bool = True) -> None:
        self._own = {ModelSource.of(own): own} if own else {}
        self._held: dict[str, Model] = {}
        self._threads = threads
        self._rounded: tuple[Identity, Model] | None = None  # A's identity, and its copy

    def ready(self, source: ModelSource, role: str = "A") -> Model | None:
        model = self._own.get(source) or _shared.get(source)
        if model and model is not self._held.get(role):
            self._held[role] = model
            if role == "A":
                self._rounded = None
        return model

    def disconnect(self, source: ModelSource) -> None:
        """After a server has failed. It may come back with another model or other settings."""
        if own := self._own.get(source):
            own.clear_cache()
        _shared.pop(source, None)

    def is_own(self, source: ModelSource) -> bool:
        return source in self._own

    def stands_in(self, source: ModelSource) -> bool:
        """Whether this is the user's own model by name only, loaded anew for another backend."""
        return any(own.name == source.name and own != source for own in self._own)

    def fetch(
        self, source: ModelSource, progress: Progress, role: str = "A"
    ) -> Generator[None, None, Model]:
        """Yields while it waits, so that whoever asked can give up."""
        if model := self.ready(source, role):
            return model
        model = (yield from _await(source, progress)) if self._threads else _load(source, progress)
        self.ready(source, role)
        return model

    def in_bfloat16(self, a: Model) -> Model:
        """A's own weights, rounded. The copy is kept while A is unchanged."""
        now, rounded = a.cache.refresh(), self._rounded
        if rounded is None or not now.matches(rounded[0]):
            rounded = self._rounded = now, a.in_dtype("bfloat16")
        return rounded[1]


def _await(source: ModelSource, progress: Progress) -> Generator[None, None, Model]:
    with _lock:
        pending = _loading[source] = _loading.get(source) or Load(source)
    while not pending.done.is_set():
        progress(*pending.news)
        pending.done.wait(_POLL_SECONDS)
        yield
    if isinstance(pending.outcome, Model):
        return pending.outcome
    raise pending.outcome or ValueError(f"Loading {source.name!r} was interrupted.")
