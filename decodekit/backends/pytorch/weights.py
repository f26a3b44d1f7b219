"""What decides a torch model's logits, read exactly: its weights, its attributes and its code."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_modules

from decodekit.backends.pytorch import packing, wrappers

_WIDTH = 2**10  # 64-bit words in one line, as `_checksum` splits a tensor
_CPU_BLOCK = 2**7  # lines that stay in a CPU's cache from one sum to the other
# Code from these has no state of its own that a user would change between runs.
_LIBRARIES = (
    *("torch", "transformers", "transformers_modules", "peft", "accelerate", "bitsandbytes"),
    *("torchao", "kernels", "decodekit", "functools"),
)
# Attributes whose names end in these do not affect the logits.
_IGNORED = ("token_id", "use_cache", "return_dict", "dtype", "name_or_path", "version", "training")


@dataclass(frozen=True)
class Weights:
    digest: str  # of every value, and of which adapters are on; the same on any machine or device
    low_precision: bool  # whether any weight has 16 bits or fewer
    quantised: bool
    offloaded: bool


def read_weights(hf_model: Any) -> Weights:
    """This reads every weight, which takes about as long as two steps of a run."""
    modules = list(hf_model.modules())
    offloaded = {
        id(placeholder): (store, key) for m in modules for placeholder, store, key in _offloaded(m)
    }
    tensors = [tensor for module in modules for tensor in _saved(module)]
    checksums: dict[int, bytes] = {}  # tied weights are read once
    dtypes = set()
    for tensor in tensors:
        if id(tensor) in checksums:
            continue
        if id(tensor) in offloaded:
            store, key = offloaded[id(tensor)]
            parts = [store[key].to(tensor.dtype)]
        else:
            parts = [] if tensor.is_meta else _parts(tensor)
        checksums[id(tensor)] = b"".join(map(_checksum, parts))
        dtypes |= {part.dtype for part in parts}
    adapters = list(filter(None, map(wrappers.switches, modules)))
    quantised = (
        any(dtype.itemsize == 1 and dtype != torch.bool for dtype in dtypes)
        or any("qweight" in m._buffers or "_packed_params" in m._modules for m in modules)
        or any(not t.is_floating_point() and type(t) is not Tensor for t in tensors)
    )
    return Weights(
        digest([[checksums[id(tensor)] for tensor in tensors], adapters]),
        quantised or any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes),
        quantised,
        bool(offloaded),
    )


def read_attributes(hf_model: Any) -> str:
    """A digest of all else that a user can set: the config, a layer's numbers, RoPE's table."""
    modules = list(hf_model.modules())
    configs = {id(c): c for m in modules if hasattr(c := vars(m).get("config"), "to_dict")}
    found: list[Any] = [
        (c._attn_implementation, plain_attributes(vars(c))) for c in configs.values()
    ]
    for module in modules:
        computed = [module._buffers.get(n) for n in sorted(module._non_persistent_buffers_set)]
        tensors = (t for t in (*computed, *vars(module).values()) if isinstance(t, Tensor))
        checksums = [_checksum(tensor) for tensor in tensors if not tensor.is_meta]
        found.append((type(module).__name__, plain_attributes(vars(module)), checksums))
    return digest(found)


def runs_user_code(hf_model: Any) -> bool:
    """Whether a hook, or a `forward` of the user's, takes part. It can depend on anything."""
    code = {
        *torch_modules._global_forward_hooks.values(),
        *torch_modules._global_forward_pre_hooks.values(),
    }
    for module in hf_model.modules():
        own = vars(module)
        code.update(own["_forward_hooks"].values(), own["_forward_pre_hooks"].values())
        code.update((type(module).forward, own.get("forward")))
        if "forward" in own and not _wraps_own_forward(own["forward"], module):
            return True
    return not all(map(_is_from_a_library, filter(None, code)))


def digest(value: object) -> str:
    return blake2b(repr(value).encode(), digest_size=16).hexdigest()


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


def _checksum(tensor: Tensor) -> bytes:
    """Split the tensor's bytes into lines, and hash the sum of each line and of each column.

    Integer sums are exact in any order, and they run at the speed of memory, which a hash does not.
    """
    data = tensor.detach().reshape(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    whole = len(data) - len(data) % (8 * _WIDTH)
    lines = data[:whole].view(torch.int64).view(-1, _WIDTH)
    blocks = lines.split(_CPU_BLOCK) if lines.is_cpu else [lines]
    by_line, by_column = zip(*((block.sum(1), block.sum(0)) for block in blocks), strict=True)
    sums = torch.cat([torch.stack(by_column).sum(0), *by_line]).view(torch.uint8)
    sums = sums if whole else data[:0]
    found = blake2b(repr((tensor.dtype, tensor.shape)).encode(), digest_size=16)
    found.update(torch.cat([sums, data[whole:]]).cpu().numpy().data)
    return found.digest()


def plain_attributes(attributes: dict[str, Any]) -> list[tuple[str, Any]]:
    """The public attributes that are plain data and can affect the logits."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            return all(map(is_plain, value.values() if isinstance(value, dict) else value))
        return isinstance(value, int | float | str | None)

    public = (name for name in attributes if name[0] != "_" and not name.endswith(_IGNORED))
    return [(name, attributes[name]) for name in sorted(public) if is_plain(attributes[name])]


def _wraps_own_forward(forward: Any, module: Any) -> bool:
    """Offloading, compiling and packing replace a module's `forward` by one that does the same."""
    is_wrapper = hasattr(forward, "__wrapped__") or getattr(forward, "__self__", None) is module
    return is_wrapper or packing.is_packed(module)


def _is_from_a_library(code: Any) -> bool:
    while isinstance(code, partial):
        code = code.func
    # A decorator copies `__module__` from the function that it wraps, so both have to be checked.
    defined_in = getattr(code, "__globals__", {}).get("__name__")
    names = filter(None, (defined_in, getattr(code, "__module__", None) or type(code).__module__))
    return all(name.partition(".")[0] in _LIBRARIES for name in names)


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
            for name, placeholder in module.named_parameters(recurse=hook.place_submodules):
                if placeholder.is_meta:
                    yield placeholder, hook.weights_map, name


def _parts(tensor: Any) -> list[Tensor]:
    """The plain tensors in it. A quantised tensor may only wrap its codes and scales."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    names = tensor.__tensor_flatten__()[0]
    return [part for name in names for part in _parts(getattr(tensor, name))]
