"""Fetch a model's files through transformers, with plain errors and a progress callback."""

import io
import json
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import replace
from pathlib import Path, PurePosixPath
from threading import RLock
from traceback import format_exception
from typing import Any

import huggingface_hub
import transformers
from safetensors import SafetensorError
from tqdm import tqdm
from transformers.utils import logging

from decodekit.backends.checkpoint import Checkpoint, Progress

_TOKENIZER_FILES = ("token*", "*vocab*", "*.model", "*.spm", "tekken*")
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_FAILURES = (OSError, ValueError, KeyError, ImportError, SafetensorError, struct.error)
_logging_lock = RLock()
_TIMEOUT_SECONDS = 5


def from_cache_if_hub_is_down(source: Checkpoint) -> Checkpoint:
    """Set `local_files_only` if the model is cached and the hub does not answer.

    The hub's client would retry every file for half a minute before it looked in the cache.
    """
    if _is_local(source) or source.local_files_only:
        return source
    at: dict[str, Any] = {"repo_id": source.name, "revision": source.revision}
    with explained(source):
        for name in filter(None, (source.gguf_file, "config.json", "adapter_config.json")):
            file = PurePosixPath(source.subfolder or "", name).as_posix()
            if isinstance(huggingface_hub.try_to_load_from_cache(filename=file, **at), str):
                is_up = _is_reachable(huggingface_hub.hf_hub_url(filename=file, **at), source.token)
                return source if is_up else replace(source, local_files_only=True)
    return source


def _is_reachable(url: str, token: str | bool | None) -> bool:
    try:
        huggingface_hub.get_hf_file_metadata(url, token=token, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # their types depend on the client's HTTP library
        status = getattr(getattr(error, "response", None), "status_code", None)
        return status in (401, 403, 404)  # a refusal is an answer
    return True


def fetch_base(source: Checkpoint) -> Checkpoint | None:
    """The base model, if the checkpoint is a PEFT adapter."""
    # transformers itself applies an adapter that lies beside whole weights.
    if source.gguf_file or _has_files(source.folder, _WEIGHT_FILES):
        return None
    with explained(source):
        if not (path := _find(source, "adapter_config.json")):
            return None
        adapter = json.loads(Path(path).read_text("utf-8"))
        base = adapter.get("base_model_name_or_path") if isinstance(adapter, dict) else None
        if not (base and isinstance(base, str)):
            raise ValueError("Its adapter_config.json has no base_model_name_or_path.")
    base_files = replace(source, name=base, revision=adapter.get("revision"), subfolder=None)
    return from_cache_if_hub_is_down(base_files)


def fetch_config(source: Checkpoint) -> Any:
    source.report("Fetching the tokenizer")
    with explained(source):
        if _is_local(source) and not source.folder.is_dir():
            raise ValueError("There is no such folder.")
        if _is_local(source) and not (
            source.gguf_file or _has_files(source.folder, ["*config.json"])
        ):
            hint = " Name one of its .gguf files." * _has_files(source.folder, ["*.gguf"])
            raise ValueError(f"The folder has no config.json.{hint}")
        return transformers.AutoConfig.from_pretrained(source.name, **source.reading)


def fetch_tokenizer(source: Checkpoint) -> Any:
    """None for a folder with no tokenizer, where transformers would make up an empty one."""
    if source.tokenizer is not None:
        return source.tokenizer
    if _is_local(source) and not (source.gguf_file or _has_files(source.folder, _TOKENIZER_FILES)):
        return None
    with explained(source):
        return transformers.AutoTokenizer.from_pretrained(source.name, **source.reading)


def has_tokenizer(source: Checkpoint) -> bool:
    with explained(source):
        return _find(source, "tokenizer_config.json") is not None


def fetch_generation_config(source: Checkpoint, config: Any) -> dict[str, Any]:
    """The generation config, for a backend that loads no transformers model."""
    with explained(source):
        try:
            generation = transformers.GenerationConfig.from_pretrained(source.name, **source.access)
        except OSError:  # the file is optional
            generation = transformers.GenerationConfig.from_model_config(config)
    return dict(generation.to_diff_dict())


def fetch_weights(source: Checkpoint, config: Any) -> Any:
    source.report("Loading the weights")
    name, progress, options = source.label, source.progress, source.reading | source.placement
    if source.quantization_config is not None:  # quantised weights may not be movable later
        options.setdefault("device_map", source.device)
    # The GGUF reader's progress bar has no switch.
    quiet = redirect_stderr(io.StringIO()) if source.gguf_file else nullcontext()
    with explained(source), quiet:
        hf_model, report = _auto_class(config).from_pretrained(
            source.name,
            dtype=source.dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, with the name of the weight
            **options,
            **({"tqdm_class": _download_bar(progress)} if progress else {}),
        )
    if report["missing_keys"]:
        missing = min(report["missing_keys"])
        raise ValueError(f"{name!r} is not a text generator: it has no weights for {missing}.")
    if report["mismatched_keys"]:
        weight = min(report["mismatched_keys"])[0]
        raise ValueError(f"The weights of {name!r} do not fit its config: see {weight}.")
    return hf_model if "device_map" in options else hf_model.to(source.device)


@contextmanager
def explained(source: Checkpoint, *more: type[Exception]) -> Iterator[None]:
    """Turn transformers' failures into one message, and hold back its load reports."""
    failures: tuple[type[Exception], ...] = (*_FAILURES, *more)
    with _logging_lock:
        level = logging.get_verbosity()
        logging.set_verbosity_error()
        hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, disable=True))
        try:
            yield
        except failures as error:
            reason = str(error).strip().partition("\n")[0]
            if "trust_remote_code" in str(error):
                reason = (
                    "It needs code from its repository. To run that, pass trust_remote_code=True."
                )
            elif isinstance(error, KeyError | SafetensorError | struct.error):
                reason = f"One of its files is damaged. ({reason})"
            elif isinstance(error, OSError) and not _is_local(source):
                reason = f"Check the spelling, your connection and your access to it. ({reason})"
            message, token = f"Could not load the model {source.label!r}. {reason}", source.token
            if isinstance(token, str) and token in "".join(format_exception(error)):
                raise ValueError(message.replace(token, "<token>")) from None
            raise ValueError(message) from error
        finally:
            logging.set_tqdm_hook(hook)
            logging.set_verbosity(level)


def _auto_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_causal or "AutoModelForCausalLM" in getattr(config, "auto_map", ()):
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM  # which refuses it by name


def _is_local(source: Checkpoint) -> bool:
    path = Path(source.name)
    return path.is_dir() or path.is_absolute() or source.name.startswith(".")


def _has_files(folder: Path, patterns: Iterable[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _find(source: Checkpoint, file: str) -> str | Path | None:
    """An optional file. If the hub is out of reach, fetching a required one will say so."""
    if _is_local(source):
        return source.folder / file if (source.folder / file).is_file() else None
    try:
        return transformers.utils.cached_file(source.name, file, **source.access)
    except OSError:
        return None


def _download_bar(progress: Progress) -> type:
    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options["file"] = io.StringIO()
            super().__init__(*args, **options)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if self.total and self.unit == "B":
                progress(f"Downloading {self.total / 1e6:,.0f} MB", self.n / self.total)

    return Bar
