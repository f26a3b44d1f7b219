"""Fetch a model's files through transformers, with plain errors and a progress callback."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import RLock
from typing import Any

import transformers
from safetensors import SafetensorError
from tqdm import tqdm
from transformers.utils import logging

from decodekit.models.checkpoint import Checkpoint, Progress

_TOKENIZER_FILES = ("token*", "*vocab*", "*.model", "*.spm", "tekken*")
_logging_lock = RLock()


def fetch_config(source: Checkpoint) -> Any:
    source.report("Fetching the tokenizer")
    name, folder = source.name, Path(source.name)
    with _explained(name):
        if folder.is_dir() and not any(folder.glob("*config.json")):
            raise ValueError("The folder has no config.json.")
        if not folder.is_dir() and (folder.is_absolute() or name.startswith(".")):
            raise ValueError("There is no such folder.")
        return transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=source.trust_remote_code
        )


def fetch_tokenizer(source: Checkpoint) -> Any:
    """None for a folder with no tokenizer, where transformers would make up an empty one."""
    name, folder = source.name, Path(source.name)
    if source.tokenizer is not None:
        return source.tokenizer
    if folder.is_dir() and not any(any(folder.glob(files)) for files in _TOKENIZER_FILES):
        return None
    with _explained(name):
        return transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=source.trust_remote_code
        )


def fetch_generation_config(name: str, config: Any) -> dict[str, Any]:
    """What a transformers model would hold, for an engine that does not load one."""
    with _explained(name):
        try:
            generation = transformers.GenerationConfig.from_pretrained(name)
        except OSError:  # the file is optional
            generation = transformers.GenerationConfig.from_model_config(config)
    return dict(generation.to_diff_dict())


def fetch_weights(source: Checkpoint, config: Any) -> Any:
    source.report("Loading the weights")
    name, progress = source.name, source.progress
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    with _explained(name):
        hf_model, report = getattr(transformers, auto).from_pretrained(
            name,
            dtype=source.dtype,
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, with the name of the weight
            **({"tqdm_class": _download_bar(progress)} if progress else {}),
        )
    if report["missing_keys"]:
        missing = min(report["missing_keys"])
        raise ValueError(f"{name!r} is not a text generator: it has no weights for {missing}.")
    if report["mismatched_keys"]:
        weight = min(report["mismatched_keys"])[0]
        raise ValueError(f"The weights of {name!r} do not fit its config: see {weight}.")
    return hf_model


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn transformers' failures into one message, and hold back its load reports."""
    with _logging_lock:
        level = logging.get_verbosity()
        logging.set_verbosity_error()
        hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, disable=True))
        try:
            yield
        except (OSError, ValueError, KeyError, ImportError, SafetensorError) as error:
            reason = str(error).strip().partition("\n")[0]
            if "trust_remote_code" in str(error):
                reason = (
                    "It needs code from its repository. To run that, pass trust_remote_code=True."
                )
            elif isinstance(error, KeyError | SafetensorError):
                reason = f"One of its files is damaged. ({reason})"
            elif isinstance(error, OSError) and not Path(name).is_dir():
                reason = f"Check the spelling, your connection and your access to it. ({reason})"
            raise ValueError(f"Could not load the model {name!r}. {reason}") from error
        finally:
            logging.set_tqdm_hook(hook)
            logging.set_verbosity(level)


def _download_bar(progress: Progress) -> type:
    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options["file"] = io.StringIO()
            super().__init__(*args, **options)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if self.total and self.unit == "B":
                progress(f"Downloading {self.total / 1e6:,.0f} MB", self.n / self.total)

    return Bar
