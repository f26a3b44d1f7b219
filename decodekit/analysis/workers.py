"""Run batches of work on an executor, with one copy of each model in each process."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from hashlib import sha256
from itertools import islice
from threading import Lock
from typing import Any, TypeVar, cast
from uuid import uuid4

from decodekit.backends.loading import BACKENDS, load
from decodekit.models.base import Model
from decodekit.models.identity import Identity

IN_FLIGHT = 512  # batches submitted at a time

Result = TypeVar("Result")
_Recipe = tuple[str, Callable[[], Model]]  # a key, and how to build the model

_held: dict[str, Model] = {}  # in a worker process, the models that it used last


def check_executor(executor: Any) -> None:
    if not isinstance(executor, Executor | None):
        raise ValueError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )


def run_on(
    executor: Executor | None,
    work: Callable[..., Iterable[Result]],
    models: Sequence[Model],
    batches: Iterator[Any],
) -> Generator[Result, None, None]:
    """What `work(*models, batch)` yields for each batch, as it is finished."""
    if executor is None:
        yield from (result for batch in batches for result in work(*models, batch))
        return
    handle, pending = _Handle(models), set[Future[list[Result]]]()
    try:
        while True:
            for batch in islice(batches, IN_FLIGHT - len(pending)):
                pending.add(executor.submit(partial(_work, work, handle, batch)))
            if not pending:
                return
            done, pending = wait(pending, return_when=FIRST_COMPLETED)
            for future in sorted(done, key=lambda future: future.exception() is not None):
                yield from future.result()
    finally:
        handle.abandoned = True
        for future in pending:
            future.cancel()


def _work(
    work: Callable[..., Iterable[Result]], source: _Handle | _Recipes, batch: Any
) -> list[Result]:
    # A model runs one pass at a time, so threads that alternated would only fill its caches.
    with source.lock:
        return [] if source.abandoned else list(work(*source.models, batch))


@dataclass(frozen=True)
class _Recipes:
    """What a `_Handle` becomes in another process. It builds each model on first use."""

    recipes: list[_Recipe] = field(repr=False)  # they may hold an access token
    abandoned = False
    lock = Lock()  # one for the process, like the models

    @property
    def models(self) -> list[Model]:
        for key in _held.keys() - dict(self.recipes).keys():
            del _held[key]
        for key, build in self.recipes:
            if key not in _held:
                _held[key] = build()
        return [_held[key] for key, _ in self.recipes]


class _Handle:
    """The models themselves for a thread. Pickled for another process, they turn into recipes."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.models, self.abandoned, self.lock = models, False, Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Recipes, (self._recipes,)

    @cached_property
    def _recipes(self) -> list[_Recipe]:
        return list(map(_recipe, self.models))


def _recipe(model: Any) -> _Recipe:
    if model.backend == "server":  # a pickled model holds no key
        return uuid4().hex, partial(_with_credentials, model, model.client.credentials)
    if model.backend not in BACKENDS:
        return uuid4().hex, partial(copy, model)
    options = {"backend": model.backend, "cache_bytes": model.cache.max_bytes}
    options["kv_bytes"] = model.kv_bytes
    source = getattr(model, "source", None)
    if model.backend == "torch":
        from decodekit.backends.pytorch import weights, wrappers  # slow to import

        hf_model = wrappers.essential(model.module)
        generator = wrappers.generator_in(hf_model)
        if not source and (hf_model is not generator or not generator.name_or_path):
            # As bytes, because multiprocessing would move the tensors to shared memory.
            return uuid4().hex, partial(_unpickle, pickle.dumps((hf_model, model.tokenizer)))
        mapped = source and source.device_map is not None
        options |= {
            "dtype": str(generator.dtype),
            "device": None if mapped else str(weights.input_device(generator)),
            "tune": bool(source and source.tune),
            # Only where the caller has already chosen to run that code.
            "trust_remote_code": type(generator).__module__.startswith("transformers_modules."),
        }
    if source:
        # Each worker finds out for itself whether the hub answers.
        options |= replace(source, local_files_only=None).reading | source.placement
    name = source.name if source else model.name
    if (identity := model.cache.refresh()).setup is None:
        raise ValueError(
            "The model has a hook or a forward of your own, which a worker that loads "
            f"{name!r} would lack. Remove it, or use threads."
        )
    arguments = name, options, model.generation_config, identity, _spelling(model)
    return sha256(repr(arguments).encode()).hexdigest(), partial(_reload, *arguments)


def _unpickle(data: bytes) -> Model:
    return load(*pickle.loads(data))


def _with_credentials(model: Any, credentials: Any) -> Any:
    model.client.credentials = credentials
    return model


def _reload(
    name: str, options: dict[str, Any], config: dict[str, Any], identity: Identity, spelling: str
) -> Model:
    model: Any = load(name, **options)
    model.generation_config = config
    model.is_private = not identity.setup  # if the caller's attributes were read, these are too
    if not model.cache.refresh().matches(identity) or _spelling(model) != spelling:
        raise ValueError(
            f"A worker loaded {name!r}, and it differs from your model, whose weights, config or "
            "tokenizer were changed after loading. Save them to a folder and load that, or use "
            "threads."
        )
    model.is_private = True
    return cast(Model, model)


def _spelling(model: Model) -> str:
    """The text of a few tokens, as a cheap check that two tokenizers are the same."""
    return model.vocabulary.decode([model.vocab_size * eighth // 8 for eighth in (1, 2, 3)])
