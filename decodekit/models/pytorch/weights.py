"""A quick look at a torch model's weights: a digest of them, and how precise they are."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b, sha256
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from decodekit.models.pytorch import wrappers

_SAMPLE, _LEAST = 2**15, 32  # values read from the whole model, and at least from each tensor


@dataclass(frozen=True)
class WeightSurvey:
    values: str  # a digest, which is the same wherever the weights are
    edits: int  # counts in-place writes, and so sees those that the sample misses
    adapters: str
    narrow: bool  # whether any weight has 16 bits or fewer
    quantised: bool
    offloaded: bool


def survey(hf_model: Any) -> WeightSurvey:
    modules = list(hf_model.modules())
    offloaded = {id(stub): (store, key) for m in modules for stub, store, key in _offloaded(m)}
    tensors = [tensor for module in modules for tensor in _saved(module)]
    count = max(_LEAST, _SAMPLE // max(len(tensors), 1))
    samples: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if id(tensor) in offloaded:
            store, key = offloaded[id(tensor)]
            samples[tensor.dtype].append(_sample(store[key], count).to(tensor.dtype, copy=True))
        elif not tensor.is_meta:
            for part in _parts(tensor):
                samples[part.dtype].append(_sample(part, count))
    digest = blake2b(repr(list(samples)).encode(), digest_size=16)
    for rows in samples.values():
        digest.update(torch.cat(rows).view(torch.uint8).numpy().tobytes())
    quantised = (
        any(dtype.itemsize == 1 and dtype != torch.bool for dtype in samples)
        or any("qweight" in m._buffers or "_packed_params" in m._modules for m in modules)
        or any(not t.is_floating_point() and type(t) is not Tensor for t in tensors)
    )
    return WeightSurvey(
        digest.hexdigest(),
        sum(t._version for t in tensors if not (t.is_meta or t.is_inference())),
        repr(list(filter(None, map(wrappers.switches, modules)))),
        quantised or any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in samples),
        quantised,
        bool(offloaded),
    )


def totals(hf_model: Any) -> bytes:
    """A digest of the sum of each row and column. Unlike the survey, this reads every weight."""
    matrices = (torch.atleast_2d(weight.data).flatten(1) for weight in hf_model.parameters())
    sums = torch.cat([matrix.sum(axis) for matrix in matrices for axis in (0, 1)])
    return sha256(sums.numpy().data).digest()


def wiring(hf_model: Any) -> object:
    """The modules, their code and their hooks. A hook that came and went has left its count."""
    return RemovableHandle.next_id, [
        (id(m), type(m).forward, vars(m).get("forward"), *m._forward_hooks, *m._forward_pre_hooks)
        for m in hf_model.modules()
    ]


def lowered(device: torch.device) -> str | None:
    """The format to which torch now rounds float32 products: under autocast, or with TF32."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")
    library: Any = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    try:
        precision = library.matmul.fp32_precision if library else None
    except AttributeError:  # an older torch has one setting for every device
        precision = {"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision())
    return precision if precision in ("tf32", "bf16") else None


def input_device(generator: Any) -> torch.device:
    """Where ids go. Offloaded weights are on no device, and their hooks move the inputs."""
    return torch.device("cpu") if generator.device.type == "meta" else generator.device


def _saved(module: Any) -> list[Tensor]:
    """Its own tensors in a checkpoint. Other buffers are computed, so vary with the machine."""
    computed = module._non_persistent_buffers_set
    buffers = [buffer for name, buffer in module._buffers.items() if name not in computed]
    return [tensor for tensor in (*module._parameters.values(), *buffers) if tensor is not None]


def _offloaded(module: Any) -> Iterator[tuple[Tensor, Any, str]]:
    """Each placeholder that accelerate has left, with the store and key of its values."""
    outer = vars(module).get("_hf_hook")
    for hook in getattr(outer, "hooks", [outer]):
        if getattr(hook, "offload", False):
            for name, stub in module.named_parameters(recurse=hook.place_submodules):
                if stub.is_meta:
                    yield stub, hook.weights_map, name


def _parts(tensor: Any) -> list[Tensor]:
    """A quantised tensor may be a shell around its codes and scales."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    names = tensor.__tensor_flatten__()[0]
    return [part for name in names for part in _parts(getattr(tensor, name))]


def _sample(tensor: Tensor, count: int) -> Tensor:
    # An odd stride, so that it does not run down one column.
    return tensor.data.reshape(-1)[:: tensor.numel() // count | 1].cpu()
