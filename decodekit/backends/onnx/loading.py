"""Find or export the ONNX file of a model, and open it."""

import os
from typing import Any

import torch

from decodekit.backends import hub
from decodekit.backends.checkpoint import Checkpoint
from decodekit.backends.onnx import store
from decodekit.backends.onnx.model import OnnxModel
from decodekit.backends.pytorch.positions import context_length
from decodekit.backends.tokenizer import TokenizerVocabulary
from decodekit.checks import extras
from decodekit.tokens.vocabulary import Vocabulary

ARCHITECTURES = ("gpt2", "gpt_neo", "llama")
# In order of preference: the last has no KV cache. Quantised files have other names.
_FILES = ("model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx")


def load(source: Checkpoint) -> OnnxModel:
    name, dtype, device = source.label, source.dtype, source.device
    if device.type != "cpu" or dtype != torch.float32:
        raise ValueError(f"The ONNX backend runs float32 on the CPU, not {dtype} on {device}.")
    if source.placement or source.gguf_file:
        given = " or ".join(source.placement) or "GGUF file"
        raise ValueError(f"The ONNX backend takes no {given}. Use backend='torch'.")
    extras.require("onnx")
    source = hub.from_cache_if_hub_is_down(source)
    if hub.fetch_base(source):
        raise ValueError(f"{name!r} is an adapter. Merge it first, or use backend='torch'.")
    config, tokenizer = hub.fetch_config(source), hub.fetch_tokenizer(source)
    # ONNX Runtime reports usage to its makers unless this is set when it is first imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    candidates = (source.folder / folder / file for file in _FILES for folder in ("", "onnx"))
    path = next((path for path in candidates if path.is_file()), None)
    if path is None or config.is_encoder_decoder:
        _check_exportable(name, config, source.trust_remote_code)
        path = store.exported(hub.fetch_weights(source, config), name, source.report)
    source.report("Starting ONNX Runtime")
    size = config.get_text_config(decoder=True).vocab_size
    return OnnxModel(
        path,
        name,
        Vocabulary(size) if tokenizer is None else TokenizerVocabulary(tokenizer, size),
        hub.fetch_generation_config(source, config),
        context_length(config),
        source,
    )


def _check_exportable(name: str, config: Any, trust_remote_code: bool) -> None:
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if config.model_type not in ARCHITECTURES:
        kind = f"is a {config.model_type} model"
    elif rope in ("dynamic", "longrope"):  # they branch on the length, which a trace cannot
        kind = f"uses {rope} RoPE scaling"
    elif trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ()):
        kind = "has its own modelling code"
    else:
        return
    raise ValueError(
        f"{name!r} {kind}, which the ONNX backend does not support. It exports the "
        f"{', '.join(ARCHITECTURES)} architectures; use backend='torch' for others."
    )
