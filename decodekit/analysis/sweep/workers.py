"""Run a sweep's batches on an executor, with one copy of the model in each process."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from hashlib import sha256
from itertools import islice
from threading import Lock
from typing import Any, cast
from uuid import uuid4

from decodekit.analysis.sweep.runs import Finished, Task, run_batch
from decodekit.backends.loading import BACKENDS, load
from decodekit.models.base import Model
from decodekit.models.identity import Identity

IN_FLIGHT = 512  # batches submitted at a time

_held: dict[str, Model] = {}  # in a worker process, the model that it used last


def run_on(
    executor: Executor, model: Model, batches: Iterator[list[Task]]
) -> Generator[Finished, None, None]:
    handle, pending = _Handle(model), set[Future[list[Finished]]]()
    try:
        while True:
            for batch in islice(batches, IN_FLIGHT - len(pending)):
                pending.add(executor.submit(partial(_work, handle, batch)))
            if not pending:
                return
            done, pending = wait(pending, return_when=FIRST_COMPLETED)
            for future in sorted(done, key=lambda future: future.exception() is not None):
                yield from future.result()
    finally:
        handle.abandoned = True
        for future in pending:
            future.cancel()


def _work(source: _Handle | _Recipe, batch: list[Task]) -> list[Finished]:
    # A model holds one KV state, which threads that alternated step by step would keep rebuilding.
    with source.turn:
        return [] if source.abandoned else list(run_batch(source.model, batch))


@dataclass(frozen=True)
class _Recipe:
    key: str
    build: Callable[[], Model] = field(repr=False)  # it may hold an access token
    abandoned = False
    turn = Lock()  # one for the process, like the model

    @property
    def model(self) -> Model:
        if self.key not in _held:
            _held.clear()
            _held[self.key] = self.build()
        return _held[self.key]


class _Handle:
    """The model itself for a thread. Pickled for another process, it turns into a recipe."""

    def __init__(self, model: Model) -> None:
        self.model, self.abandoned, self.turn = model, False, Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Recipe, self._recipe

    @cached_property
    def _recipe(self) -> tuple[str, Callable[[], Model]]:
        model: Any = self.model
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
    """How a few tokens read."""
    return model.vocabulary.decode([model.vocab_size * eighth // 8 for eighth in (1, 2, 3)])
