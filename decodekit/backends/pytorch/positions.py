"""How many positions a transformers model can read, and when their encoding changes."""

from typing import Any

import torch
from transformers import GenerationMixin

_LENGTHS = (
    "max_position_embeddings",
    "max_decoder_position_embeddings",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
)


def context_length(config: Any) -> int | None:
    config = config.get_text_config(decoder=True)
    length = next(filter(None, (getattr(config, name, None) for name in _LENGTHS)), 0)
    rope = getattr(config, "rope_parameters", None) or {}
    kind, factor = rope.get("rope_type"), rope.get("factor") or 1
    # Configs with these scalings state the length before it. With YaRN, some state the one after.
    if kind in ("linear", "dynamic"):
        length *= factor
    elif kind == "yarn":
        length = max(length, factor * (rope.get("original_max_position_embeddings") or length))
    return int(length) if length > 0 else None


def varying_ropes(generator: Any) -> list[tuple[Any, dict[str, str]]]:
    """The rotary modules whose frequencies follow the text's length, with their layer type."""
    found = []
    for module in generator.modules():
        kinds = vars(module).get("rope_type")
        for layers, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind in ("dynamic", "longrope"):
                found.append((module, {"layer_type": layers} if layers else {}))
    return found


def rewind_ropes(ropes: list[tuple[Any, dict[str, str]]], device: torch.device) -> None:
    """Dynamic RoPE keeps the frequencies of the longest text so far, until it reads a short one."""
    for module, layers in ropes:
        start = torch.zeros(1, 1, dtype=torch.long, device=device)
        # Before 5.14, transformers does not note that it has read a long one.
        usual = getattr(module, "original_max_seq_len", 0)
        module.max_seq_len_cached = usual + 1
        module(start.float(), start, **layers)
        module.max_seq_len_cached = usual


def rebuilds_after(generator: Any) -> int | None:
    """The length past which `generate` reads the whole text again, as Phi-3's long RoPE does."""
    usual = GenerationMixin.prepare_inputs_for_generation
    if type(generator).prepare_inputs_for_generation is usual:
        return None
    return getattr(generator.config, "original_max_position_embeddings", None)
