"""Export a pickled transformers decoder to ONNX. Run as a program: SOURCE TARGET.

It has a process to itself because tracing patches torch for every thread, prints and warns.
Each line on stdout that starts with "phase" reports progress.
"""

import inspect
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache
from transformers.activations import NewGELUActivation

_OPSET = 20  # the first with GELU as one operator
_ROWS, _NEW, _PAST, _KEEP = 2, 4, 5, 3  # distinct and above 1, so that no size is taken as fixed


class _Past(DynamicCache):
    """Keys and values as a flat list, which is what a graph can take and return."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.tensors = tensors

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **more: Any) -> Any:
        for place, new in enumerate((keys, values), 2 * layer):
            self.tensors[place] = torch.cat([self.tensors[place], new], 2)
        return self.tensors[2 * layer], self.tensors[2 * layer + 1]


class _ExportedStep(nn.Module):
    """The usual Hugging Face signature, plus the positions whose logits are wanted."""

    def __init__(self, hf_model: Any) -> None:
        super().__init__()
        self.hf_model = hf_model
        accepts = inspect.signature(hf_model.forward).parameters
        self.cache_name = "cache" if "cache" in accepts else "past_key_values"

    def forward(
        self, ids: Tensor, mask: Tensor, positions: Tensor, keep: Tensor, past: list[Tensor]
    ) -> tuple[Tensor, ...]:
        columns = torch.arange(mask.shape[1])
        own = torch.arange(ids.shape[1]) + past[0].shape[2]
        visible = (columns <= own[:, None]) & mask[:, None, None].bool()  # [rows, 1, new, width]
        cache = _Past(list(past))
        output = self.hf_model(
            input_ids=ids,
            attention_mask=torch.where(visible, 0.0, torch.finfo(torch.float32).min),
            position_ids=positions,
            logits_to_keep=keep,
            use_cache=True,
            **{self.cache_name: cache},
        )
        return output.logits, *cache.tensors


def _grouped_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Heads that share keys are stacked as extra queries, so the keys are not copied for each."""
    rows, heads, new, size = query.shape
    stacked = (query * scaling).reshape(rows, key.shape[1], -1, size)
    weights = ((stacked @ key.mT).reshape(rows, heads, new, -1) + mask).softmax(-1)
    mixed = weights.reshape(rows, key.shape[1], -1, key.shape[2]) @ value
    return mixed.reshape(rows, heads, new, size).transpose(1, 2), None


def _prepare(hf_model: Any) -> None:
    AttentionInterface.register("grouped", _grouped_attention)
    config = hf_model.config
    config._attn_implementation = "grouped" if config.model_type == "llama" else "eager"
    for module in hf_model.modules():
        if type(module) is NewGELUActivation:  # the same formula in one operator instead of eight
            module.forward = partial(nn.functional.gelu, approximate="tanh")


def _example(config: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Inputs to trace with, and which of their axes vary."""
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    past = [torch.zeros(_ROWS, heads, _PAST, size) for _ in range(2 * config.num_hidden_layers)]
    inputs = (
        torch.zeros(_ROWS, _NEW, dtype=torch.long),
        torch.ones(_ROWS, _PAST + _NEW, dtype=torch.long),
        torch.arange(_PAST, _PAST + _NEW).repeat(_ROWS, 1),
        torch.arange(_KEEP),
        past,
    )
    free = torch.export.Dim.DYNAMIC
    return inputs, (*[{0: free, 1: free}] * 3, {0: free}, [{0: free, 2: free}] * len(past))


def export(hf_model: Any, target: Path) -> None:
    _prepare(hf_model)
    inputs, axes = _example(hf_model.config)
    state = [f"{i}.{part}" for i in range(len(inputs[-1]) // 2) for part in ("key", "value")]
    _phase(0.1, "tracing the model")
    step = _ExportedStep(hf_model).eval()
    traced = torch.export.export(step, inputs, dynamic_shapes=axes, strict=False)
    _phase(0.3, "translating the graph")
    program = torch.onnx.export(
        traced,
        dynamo=True,
        opset_version=_OPSET,
        optimize=False,
        input_names=["input_ids", "attention_mask", "position_ids", "logits_to_keep"]
        + [f"past_key_values.{name}" for name in state],
        output_names=["logits"] + [f"present.{name}" for name in state],
    )
    assert program is not None
    _phase(0.7, "simplifying the graph")
    program.optimize()
    _phase(0.9, "writing the file")
    program.save(target, external_data=True)


def _phase(fraction: float, name: str) -> None:
    print("phase", fraction, name, flush=True)


if __name__ == "__main__":
    export(torch.load(sys.argv[1], weights_only=False, mmap=True), Path(sys.argv[2]))
