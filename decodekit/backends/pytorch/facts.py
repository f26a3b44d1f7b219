"""What `diagnose` and `compare` need to know of a torch model's state."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from decodekit.backends.pytorch.weights import plain_attributes
from decodekit.models.identity import ModelFacts
from decodekit.tokens.prefix import Prefix, Prompt

_DROPOUTS = ("attention_dropout", "dropout", "hidden_dropout", "activation_dropout")
_LOADING_WRITES = 2  # a weight may be written this often before it is first used


def read_facts(hf_model: Any, generator: Any) -> ModelFacts:
    modules, config = list(hf_model.modules()), generator.config
    matrices = [weight for module in modules for weight in _lora_b_weights(module)]
    zero = sum(not weight.any() for weight in matrices)
    is_trained = zero < len(matrices) or any(map(_was_trained, hf_model.parameters()))
    is_local = bool(config.name_or_path) and Path(config.name_or_path).is_dir()
    settings = plain_attributes(vars(config.get_text_config(decoder=True)))
    return ModelFacts(
        dropout=max(map(_dropout, modules)),
        weights="trained" if is_trained else "folder" if is_local else "published",
        lora_matrices=len(matrices),
        zero_matrices=zero,
        config={name: repr(value) for name, value in _flattened(settings)},
    )


def adapter_acts(model: Any, prompt: Prompt) -> bool:
    """Whether any LoRA layer adds something to a pass over the prompt, or is merged in."""
    layers = [module for module in model.module.modules() if _lora_b_weights(module)]
    acted = [bool(layer.merged) for layer in layers]
    with model.cache.lock.claim(), ExitStack() as hooks, torch.inference_mode():
        for layer in layers:
            for name in layer.lora_B.keys() & {key for key, x in layer.scaling.items() if x}:
                hook = layer.lora_B[name].register_forward_hook(
                    lambda module, inputs, output: acted.append(bool(output.any()))
                )
                hooks.enter_context(hook)
        model.reset()
        model.forward([Prefix.root(prompt)], 1)
        model.reset()
    return any(acted)


def _dropout(module: Any) -> float:
    """The module's dropout rate, or 0 in eval mode."""
    names = ("p",) if isinstance(module, torch.nn.Dropout) else _DROPOUTS
    rates = (vars(module).get(name) for name in names if module.training)
    return max((rate for rate in rates if isinstance(rate, float)), default=0.0)


def _lora_b_weights(module: Any) -> list[Any]:
    """Active adapters' B matrices. They start as zeros, which add nothing."""
    layers = module._modules.get("lora_B")
    if not isinstance(layers, torch.nn.ModuleDict) or module.disable_adapters:
        return []
    weights = (layers[name].weight for name in module.active_adapters if name in layers)
    return [weight for weight in weights if not weight.is_meta]


def _was_trained(weight: Any) -> bool:
    """torch counts the writes to a tensor, and each step of an optimiser is one."""
    return weight.grad is not None or (
        not weight.is_inference() and weight._version > _LOADING_WRITES
    )


def _flattened(settings: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Lift the entries of nested dicts, such as RoPE's parameters, to the top level."""
    nested = [(k, v) for _, value in settings if isinstance(value, dict) for k, v in value.items()]
    flat = [(name, value) for name, value in settings if not isinstance(value, dict)]
    return [(name, v) for name, v in flat + nested if isinstance(name, str) and "LABEL" not in name]
