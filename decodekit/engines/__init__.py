"""Other engines' ways of asking for a run."""

from functools import partial

from decodekit.lazy import submodule

__getattr__ = partial(submodule, __name__)
