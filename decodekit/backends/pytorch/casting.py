"""Copy a model into another precision, as `from_pretrained(dtype=...)` would have loaded it.

`Module.to` does not do that: it also rounds RoPE frequencies, and layers that must stay float32.
"""

import re
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from decodekit.backends.pytorch import packing, wrappers

_PEFT_NESTING = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)")


def cast_copy(hf_model: Any, dtype: torch.dtype) -> Any:
    generator, peft = wrappers.generator_in(hf_model), wrappers.peft_in(hf_model)
    stock = _stock(generator, dtype)
    wanted = _tensors(stock)
    float32_names = [name.replace("*", ".*") for name in stock._get_dtype_plan(dtype)]
    copies: dict[int, Any] = {}  # deepcopy takes these in place of the originals
    for name, tensor in _tensors(generator).items():
        like = wanted.get(_PEFT_NESTING.sub("", name))
        if not tensor.is_floating_point():
            continue
        if like is None:  # PEFT keeps an adapter in float32 under a 16-bit model
            target = torch.promote_types(dtype, torch.float32) if peft else dtype
            value = tensor.detach().to(target, copy=True)
        elif like.is_meta:  # a weight
            kept = any(re.search(pattern, name) for pattern in float32_names)
            value = tensor.detach().to(torch.float32 if kept else like.dtype, copy=True)
        else:  # a computed buffer, such as RoPE's frequencies
            value = (tensor if like.dtype == tensor.dtype else like).to(tensor.device, copy=True)
        is_weight = isinstance(tensor, nn.Parameter)
        copies[id(tensor)] = nn.Parameter(value, tensor.requires_grad) if is_weight else value
    copy = deepcopy(wrappers.essential(hf_model), copies)
    for module in copy.modules():
        own = vars(module)
        # A compiled forward is bound to the original.
        if packing.is_packed(module) or hasattr(own.get("forward"), "_torchdynamo_orig_callable"):
            del own["forward"]
        if hasattr(own.get("config"), "dtype"):
            own["config"].dtype = dtype
        if "base_model_torch_dtype" in own:
            own["base_model_torch_dtype"] = dtype
    return copy


def _stock(generator: Any, dtype: torch.dtype) -> Any:
    """The architecture in that dtype, with empty weights but with its computed buffers."""
    with torch.device("meta"):
        stock = type(generator)._from_config(deepcopy(generator.config), dtype=dtype)
    present = _tensors(generator)
    for name, buffer in list(stock.named_non_persistent_buffers()):
        if name in present:
            owner, _, attribute = name.rpartition(".")
            value = present[name].to("cpu", buffer.dtype, copy=True)
            stock.get_submodule(owner)._buffers[attribute] = value
    stock.initialize_weights()
    return stock


def _tensors(module: Any) -> dict[str, Tensor]:
    every = {"remove_duplicate": False}
    return dict(module.named_parameters(**every)) | dict(module.named_buffers(**every))
