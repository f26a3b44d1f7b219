"""A llama-server's sampling defaults, as a model's generation config."""

from collections.abc import Mapping
from typing import Any

from decodekit.checks.wording import shortened, warn
from decodekit.config.options import OPTIONS
from decodekit.engines.reading import import_settings


def llama_defaults(params: Mapping[str, Any]) -> dict[str, Any]:
    """They are read as a request would be. A neutral value is kept if it overrides the preset's."""
    # The server writes its float32 numbers with the digits of a float64.
    stated = {k: float(f"{v:.6g}") if isinstance(v, float) else v for k, v in params.items()}
    stated = {k: v for k, v in stated.items() if k not in ("n_predict", "max_tokens") or v > 0}
    found = import_settings(stated, "llama.cpp")
    for key, reason in found.left_out.items():
        warn(f"The server's default {shortened(key)} is left out: {reason}.")
    settings = found.settings
    return {
        name: value
        for name, value in settings.given.items()
        if name != "seed" and (value != OPTIONS[name].default or name in settings.engine.defaults)
    }
