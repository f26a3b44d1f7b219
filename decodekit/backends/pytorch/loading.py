"""Load a checkpoint into torch."""

import warnings
from typing import Any

from decodekit.backends import hub
from decodekit.backends.checkpoint import Checkpoint
from decodekit.backends.pytorch.model import TorchModel
from decodekit.checks import extras


def load(source: Checkpoint) -> TorchModel:
    source = hub.from_cache_if_hub_is_down(source)
    base = hub.fetch_base(source)
    hf_model, tokenizer = _with_adapter(source, base) if base else _model_and_tokenizer(source)
    if source.tune:
        source.report("Preparing the weights")
    return TorchModel(hf_model, tokenizer, source.label, source)


def _model_and_tokenizer(source: Checkpoint) -> tuple[Any, Any]:
    config, tokenizer = hub.fetch_config(source), hub.fetch_tokenizer(source)
    return hub.fetch_weights(source, config), tokenizer


def _with_adapter(adapter: Checkpoint, base: Checkpoint) -> tuple[Any, Any]:
    """The adapter stays unmerged, as in PEFT: merging would round the weights differently."""
    extras.require("peft")
    from peft import PeftModel

    try:
        hf_model, tokenizer = _model_and_tokenizer(base)
    except ValueError as error:
        raise ValueError(f"{adapter.label!r} is an adapter for another model. {error}") from error
    if has_tokenizer := hub.has_tokenizer(adapter):
        tokenizer = hub.fetch_tokenizer(adapter)
    adapter.report("Loading the adapter")
    failures = RuntimeError, TypeError, UserWarning  # other shapes, unknown fields, missing weights
    with hub.explained(adapter, *failures), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Found missing adapter keys")  # before PEFT 0.22
        if has_tokenizer and len(tokenizer) > len(hf_model.get_input_embeddings().weight):
            hf_model.resize_token_embeddings(len(tokenizer))  # it was trained with added tokens
        wrapped = PeftModel.from_pretrained(
            hf_model, adapter.name, strict_adapter_check="error", **adapter.access
        )
    return wrapped.eval(), tokenizer
