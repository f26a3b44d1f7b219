"""A llama-server's sampling defaults, as a model's generation config."""

from collections.abc import Mapping
from typing import Any

from decodekit.checks.wording import warn
from decodekit.config.options import OPTIONS
from decodekit.config.presets import PRESETS

_RENAMED = {"repetition_penalty": "repeat_penalty"}
SAMPLERS = {  # in the server's usual order: its name for each, and the stages here
    "penalties": OPTIONS["repeat_last_n"].needs,
    "dry": ("dry_multiplier",),
    "top_n_sigma": ("top_n_sigma",),
    "top_k": ("top_k",),
    "typ_p": ("typical_p",),
    "top_p": ("top_p",),
    "min_p": ("min_p",),
    "xtc": ("xtc_probability",),
    "temperature": ("temperature",),
}


def llama_defaults(params: Mapping[str, Any]) -> dict[str, Any]:
    """Neutral values are kept where they override the preset's. Idle ones are left out."""
    preset = PRESETS["llama.cpp"]
    stages = [name for names in SAMPLERS.values() for name in names]
    running = [n for sampler in params.get("samplers", SAMPLERS) for n in SAMPLERS.get(sampler, ())]
    config: dict[str, Any] = {}
    for name in (*stages, "mirostat", *sorted(preset.settings - {"mirostat"})):
        option, value = OPTIONS[name], params.get(_RENAMED.get(name, name))
        if value is None or (option.needs and config.keys().isdisjoint(option.needs)):
            continue
        value = float(f"{value:.6g}") if isinstance(value, float) else value  # it was a float32
        off = name in ("top_n_sigma", "top_k") and value <= 0
        if off or (name in stages and name not in running):
            value = option.default
        if name == "mirostat" and value == 1:
            warn("The server uses Mirostat 1 by default, which is not modelled.")
            continue
        if value != option.default or name in preset.defaults:
            config[name] = max(value, 0.0) if name == "temperature" else value
    if params.get("dynatemp_range"):
        warn("The server varies its temperature by default (dynatemp), which is not modelled.")
    if running != [name for name in stages if name in running]:
        config["order"] = running
    if params.get("n_predict", -1) > 0:
        config["max_new_tokens"] = params["n_predict"]
    return config
