"""A decoder in ONNX Runtime as a `Model`."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodekit.backends.checkpoint import Checkpoint, read_dtype
from decodekit.backends.kv.store import Feed, KvStore
from decodekit.backends.kv.texts import by_tokens
from decodekit.backends.onnx.store import fingerprint_of
from decodekit.backends.pytorch import loading as torch_loading
from decodekit.models.base import Model
from decodekit.models.identity import Identity
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import Vocabulary

_PAST, _PRESENT = "past_key_values.", "present."
_INPUTS = ("input_ids", "attention_mask", "position_ids", "logits_to_keep", "use_cache_branch")
# OpenMP 5, reached through torch's own library. Some builds of torch have none.
_PAUSE_OPENMP = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


@dataclass
class _KvState:
    store: KvStore = field(default_factory=KvStore)
    # The latest pass's rows and its KV outputs, which the next step takes with no copy.
    labels: list[Any] = field(default_factory=list)
    present: list[np.ndarray] = field(default_factory=list)  # [rows, heads, width, size] each


class OnnxModel(Model):
    backend = "onnx"
    dtype = "float32"

    def __init__(
        self,
        path: Path,
        name: str,
        vocabulary: Vocabulary,
        generation_config: Mapping[str, Any],
        context_length: int | None,
        source: Checkpoint,
    ) -> None:
        super().__init__(name, vocabulary, generation_config, context_length)
        self.path, self.source, self._session = path, source, _open(path)
        self._inputs = {node.name: node for node in self._session.get_inputs()}
        self._past = [name for name in self._inputs if name.startswith(_PAST)]
        self._outputs = ["logits", *(name.replace(_PAST, _PRESENT) for name in self._past)]
        self._check_signature()
        # Other exporters' graphs may ignore padding, or assume one new token after a past.
        self.batches_prompts = self._own_export = "logits_to_keep" in self._inputs

    def identity(self) -> Identity:
        return Identity(fingerprint_of(self.path) if self._own_export else None, self.dtype)

    def in_dtype(self, dtype: str) -> Model:
        """The checkpoint that it was exported from, in torch."""
        if not self._own_export:
            raise ValueError(f"{self.path} came ready-made, so its precision cannot be changed.")
        source = replace(self.source, dtype=read_dtype(dtype), progress=None)
        copy = torch_loading.load(source)
        copy.generation_config = dict(self.generation_config)
        copy.cache.max_bytes, copy.kv_bytes = self.cache.max_bytes, self.kv_bytes
        return copy

    def forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        texts = list(map(by_tokens, prefixes))
        if not self._past:
            return self._run(Feed(texts, 0, keep), [])[0]
        self.kv_state = self.kv_state or _KvState()
        store: KvStore = self.kv_state.store
        return store.read(texts, keep, self._pass, self.kv_bytes, lambda: self._own_export)

    def _pass(self, feed: Feed) -> Tensor:
        if feed.is_later_chunk:
            self.cache.lock.yield_if_wanted()
        state, columns = self.kv_state, feed.columns
        before = [text.labels[: feed.past - columns.width] for text in feed.texts]
        labels, state.labels = state.labels, []
        if not feed.past:
            state.present = [self._empty(name, len(before)) for name in self._past]
        elif before != labels:
            state.present = [columns.by_head(name, 0, feed.past).numpy() for name in self._past]
        logits, state.present = self._run(feed, state.present)
        for name, array in zip(self._past, state.present, strict=True):
            columns.write(
                name, torch.from_numpy(array[:, :, feed.past :].swapaxes(1, 2)), feed.past
            )
        state.labels = [text.labels for text in feed.texts]
        return logits

    def _empty(self, name: str, rows: int) -> np.ndarray:
        _, heads, _, size = self._inputs[name].shape
        return np.empty((rows, heads, 0, size), np.float32)

    def _run(self, feed: Feed, past: list[np.ndarray]) -> tuple[Tensor, list[np.ndarray]]:
        positions = feed.positions
        new = positions.shape[1] - feed.past
        known = {
            "input_ids": np.array(feed.ids),
            "attention_mask": (positions >= 0).astype(np.int64),
            "position_ids": np.maximum(positions[:, feed.past :], 0),
            "logits_to_keep": np.arange(new - feed.keep, new),
            "use_cache_branch": np.array([feed.past > 0]),
        } | dict(zip(self._past, past, strict=True))
        _pause_torch_threads()
        logits, *present = self._session.run(self._outputs, {n: known[n] for n in self._inputs})
        return torch.from_numpy(logits)[:, -feed.keep :], present

    def _check_signature(self) -> None:
        outputs = {node.name: node for node in self._session.get_outputs()}
        nodes, refusal = self._inputs | outputs, f"{self.path} is not a supported decoder:"
        for name in ("input_ids", *self._outputs):
            if name not in nodes:
                raise ValueError(f"{refusal} it has no {name}.")
        for name, node in self._inputs.items():
            if name not in (*_INPUTS, *self._past):
                raise ValueError(f"{refusal} it needs the input {name}.")
            if name in self._past and [type(size) for size in node.shape[1::2]] != [int, int]:
                raise ValueError(f"{refusal} {name} is not [rows, heads, length, head size].")
        for name in ("logits", *self._past):
            if nodes[name].type != "tensor(float)":
                raise ValueError(f"{refusal} {name} is {nodes[name].type}, not float32.")


def _pause_torch_threads() -> None:
    """After the stages, torch's OpenMP workers would spin on the cores that this pass needs."""
    if _PAUSE_OPENMP:
        _PAUSE_OPENMP(1)  # a soft pause: they come back when torch next needs them


def _open(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors arrive as exceptions
    options.enable_mem_pattern = False  # it would keep a plan for each of the ever-changing shapes
    options.intra_op_num_threads = torch.get_num_threads()
    # Workers spin between operators, but sleep between passes, while torch runs the stages.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(
            path, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # its exceptions share no narrower base
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"ONNX Runtime could not open {path}. If decodekit exported it, delete its folder "
            f"and load again. ({reason:.300})"
        ) from error
