"""Modules that released docs or pickles name, under those names."""

import sys
from importlib import import_module

_MOVED = {
    "prefix": "tokens.prefix",
    "presets": "config.presets",
    "settings": "config.settings",
    "step": "results.step",
    "vocabulary": "tokens.vocabulary",
}

for _old, _new in _MOVED.items():
    _module = sys.modules[f"decodekit.{_old}"] = import_module(f"decodekit.{_new}")
    setattr(sys.modules["decodekit"], _old, _module)
