"""Questions about runs: how likely, why, how stable, how different."""

from functools import partial

from decodekit.lazy import submodule

__getattr__ = partial(submodule, __name__)
