"""The numbers of a user's stage, which are settings, and how a copy with others is made."""

import inspect
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from decodekit.stages.own.frozen import Frozen

Numbers = tuple[tuple[str, float], ...]


def numbers_of(stage: Any) -> Numbers:
    """Its public attributes that are finite numbers, also those that its class sets."""
    owners = (*reversed(type(stage).__mro__), stage)
    names = dict.fromkeys(name for owner in owners for name in getattr(owner, "__dict__", ()))
    found = []
    for name in (n for n in names if not n.startswith("_") and n != "from_step"):
        value = inspect.getattr_static(stage, name)
        value = getattr(stage, name, None) if inspect.ismemberdescriptor(value) else value
        if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
            found.append((name, value if isinstance(value, int) else float(value)))
    return tuple(found)


def parameters_of(kind: type) -> dict[str, inspect.Parameter]:
    """Those of the constructor that can be passed by name."""
    parameters = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    named = (p for p in list(parameters)[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return {parameter.name: parameter for parameter in named}


def arguments_of(frozen: Frozen) -> dict[str, Any] | None:
    """The constructor's arguments, if calling it with them gives this very object."""
    stage = frozen.thaw()
    given = {n: getattr(stage, n) for n in parameters_of(frozen.kind) if hasattr(stage, n)}
    try:
        is_same = settled(frozen.kind(**given)) == frozen
    except Exception:  # it needs an argument that it does not keep
        return None
    return given if is_same else None


def rebuilt(frozen: Frozen, changes: Mapping[str, Any], kind: type | None = None) -> Frozen:
    """A copy with other numbers or another class.

    It goes through the constructor where it can, so that what that checks or derives follows.
    """
    arguments, taken = arguments_of(frozen), parameters_of(kind or frozen.kind)
    if arguments is None:
        stage, rest = frozen.thaw(kind), changes
    else:
        stage = (kind or frozen.kind)(
            **{name: value for name, value in {**arguments, **changes}.items() if name in taken}
        )
        rest = {name: value for name, value in changes.items() if name not in taken}
    for name, value in rest.items():
        object.__setattr__(stage, name, value)  # a dataclass may be frozen
    return settled(stage)


def settled(stage: Any) -> Frozen:
    """Frozen as a copy would be. The original may share strings that a copy has twice."""
    return Frozen.of(Frozen.of(stage).thaw())
