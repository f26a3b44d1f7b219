"""What PEFT and torch.compile put around the transformers model that really generates."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from decodekit.tokens.prefix import Prefix

# What a PEFT layer's output depends on, besides its weights.
_SWITCHES = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


def generator_in(hf_model: Any) -> Any:
    """The model that a wrapper's `generate` runs. With none inside, the argument itself."""
    modules = hf_model.modules() if hasattr(hf_model, "modules") else ()
    return next((module for module in modules if isinstance(module, GenerationMixin)), hf_model)


def peft_in(hf_model: Any) -> Any:
    """The `PeftModel` among the wrappers, if there is one."""
    outer = takewhile(lambda module: not isinstance(module, GenerationMixin), hf_model.modules())
    return next((module for module in outer if hasattr(type(module), "disable_adapter")), None)


def essential(hf_model: Any) -> Any:
    """The model without the wrappers that leave its logits as they are."""
    peft = peft_in(hf_model)
    return generator_in(hf_model) if peft is None else peft


def switches(module: Any) -> list[Any]:
    """Which adapters a PEFT layer or model applies, and how strongly."""
    if not type(module).__module__.startswith("peft."):
        return []
    if hasattr(type(module), "disable_adapter"):
        return [module.active_adapters, _is_disabled(module)]
    return [getattr(module, name, None) for name in _SWITCHES if "peft_config" not in vars(module)]


def reads_whole_text(peft: Any) -> bool:
    """aLoRA and X-LoRA set their layers from all the ids, so they cannot be fed a token alone."""
    return peft is not None and any(
        getattr(config, "alora_invocation_tokens", None) or config.peft_type == "XLORA"
        for config in peft.peft_config.values()
    )


def alora_inputs(peft: Any, prefixes: Sequence[Prefix]) -> dict[str, Any]:
    """How far from each row's end an aLoRA starts to act. Empty for other adapters.

    As in `generate`, only the prompt can invoke it. PEFT's `forward` would search the reply too.
    """
    if not getattr(getattr(peft, "active_peft_config", None), "alora_invocation_tokens", None):
        return {}
    from peft.tuners.lora.variants import calculate_alora_offsets

    offsets = []
    for prefix in prefixes:
        prompt = torch.tensor([prefix.prompt.ids])
        [offset] = calculate_alora_offsets(peft.peft_config, peft.active_adapter, prompt)
        offsets.append(None if offset is None else offset + prefix.position)
    return {"alora_offsets": offsets}


def virtual_tokens(peft: Any) -> int:
    """The number of learned positions that prompt or prefix tuning puts before the prompt."""
    config = getattr(peft, "active_peft_config", None)
    if config is None or not config.is_prompt_learning or _is_disabled(peft):
        return 0
    return int(config.num_virtual_tokens)


def learned_cache(peft: Any, rows: int) -> Any:
    """The keys and values that prefix tuning starts from, or None."""
    return peft.get_prompt(rows) if virtual_tokens(peft) and _tunes_prefix(peft) else None


def first_inputs(peft: Any, ids: Tensor) -> dict[str, Tensor]:
    """A prompt [rows, width] as the model takes it: after prompt tuning's embeddings, if any."""
    count = virtual_tokens(peft)
    if not count or _tunes_prefix(peft):
        return {"input_ids": ids}
    embedded = peft.word_embeddings(ids)  # [rows, width, hidden]
    learned = peft.get_prompt(len(ids))[:, :count].to(embedded)
    return {"inputs_embeds": torch.cat([learned, embedded], 1)}


def _tunes_prefix(peft: Any) -> bool:
    return peft.active_peft_config.peft_type in ("PREFIX_TUNING", "CARTRIDGE")


def _is_disabled(peft: Any) -> bool:
    return not getattr(peft, "has_active_enabled_adapter", True)
