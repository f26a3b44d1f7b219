"""Where a trace's model can be loaded from again. No token or key is ever part of it."""

from dataclasses import dataclass, field
from typing import Any

from decodekit.trace import Trace

_DTYPES = ("float32", "float16", "bfloat16", "float64")
_UNSAVED = "peft-adapter"


@dataclass(frozen=True)
class Location:
    name: str
    options: dict[str, Any] = field(default_factory=dict)  # those of `from_pretrained`


@dataclass(frozen=True)
class ModelFiles:
    base: Location
    tokenizer: Location
    dtype: str
    placement: dict[str, Any]  # a device or a device_map, unless it is on the CPU
    adapter: Location | None = None
    adapter_config: Any = None
    notes: tuple[str, ...] = ()


def locate(trace: Trace) -> ModelFiles:
    model = trace.model
    source, hf_model = getattr(model, "source", None), getattr(model, "module", None)
    dtype = str(hf_model.dtype).removeprefix("torch.") if hf_model else trace.dtype
    base, adapter, notes = Location(trace.served_name or trace.model_name), None, []
    if source:
        asked = ("revision", "subfolder", "gguf_file", "trust_remote_code")
        base = Location(source.name, {k: value for k in asked if (value := getattr(source, k))})
        if source.quantization_config is not None:
            notes.append("the model was loaded with a quantization_config, which is left out.")
    label, config = _adapter(hf_model)
    if config and source and source.name != config.base_model_name_or_path:
        adapter, trusted = base, base.options.pop("trust_remote_code", None)
        options = {"revision": config.revision, "trust_remote_code": trusted}
        base = Location(config.base_model_name_or_path, {k: v for k, v in options.items() if v})
    elif config:
        adapter = Location(_UNSAVED)
        notes.append(
            f"the model has the PEFT adapter {label!r}, which was added in memory. Save it first, "
            f"with save_pretrained({_UNSAVED!r})."
        )
    named = getattr(getattr(trace.vocabulary, "tokenizer", None), "name_or_path", None) or base.name
    tokenizer = next((at for at in (base, adapter) if at and at.name == named), Location(named))
    precision = dtype if dtype in _DTYPES else "float32"
    return ModelFiles(
        base, tokenizer, str(precision), _placement(source, hf_model), adapter, config, tuple(notes)
    )


def _placement(source: Any, hf_model: Any) -> dict[str, Any]:
    spread = source.device_map if source else None
    if isinstance(spread, dict):
        return {"device_map": {k: v if isinstance(v, int) else str(v) for k, v in spread.items()}}
    if spread is not None:
        return {"device_map": spread if isinstance(spread, int) else str(spread)}
    device = str(hf_model.device) if hf_model else "cpu"
    if device == "meta":  # the weights are offloaded
        return {"device_map": "auto"}
    return {} if device == "cpu" else {"device": device}


def _adapter(hf_model: Any) -> tuple[str, Any]:
    """The name and config of the first adapter that is active."""
    configs = getattr(hf_model, "peft_config", None)
    if not configs:
        return "", None
    active = hf_model.active_adapters  # a list in PEFT, and a method in transformers
    label = next(iter(active() if callable(active) else active), "")
    return label, configs.get(label)
