"""The numbers of a user's stage, which are settings, and how a copy with others is made."""

import inspect
import math
from collections.abc import Iterator, Mapping
from numbers import Real
from types import CodeType
from typing import Any

from torch import Tensor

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
        value = value.item() if isinstance(value, Tensor) and value.ndim == 0 else value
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
        if kind and _constructor(kind) != _constructor(frozen.kind):
            raise ValueError(
                f"{kind.__name__} has a new constructor, and the old object did not keep its "
                f"arguments. Pass a new one, as stages=[{kind.__name__}(...)]."
            )
        stage, rest = frozen.thaw(kind), changes
    else:
        stage = (kind or frozen.kind)(
            **{name: value for name, value in {**arguments, **changes}.items() if name in taken}
        )
        rest = {name: value for name, value in changes.items() if name not in taken}
    for name, value in rest.items():
        if not _is_read(type(stage), name):
            raise ValueError(
                f"Only the constructor of {type(stage).__name__} reads {name}, and the object does "
                "not keep the arguments to call that with. Keep each under its own name, or pass "
                "a new object."
            )
        old = getattr(stage, name)
        value = old.new_tensor(value) if isinstance(old, Tensor) else value
        object.__setattr__(stage, name, value)  # a dataclass may be frozen
    return settled(stage)


def settled(stage: Any) -> Frozen:
    """Frozen as a copy would be. The original may share strings that a copy has twice."""
    copy = Frozen.of(stage).thaw()
    if copy is not stage and hasattr(copy, "__dict__"):
        for name, _ in numbers_of(copy):
            if name not in vars(copy):  # the class may be given another value later
                object.__setattr__(copy, name, getattr(copy, name))
    return Frozen.of(Frozen.of(copy).thaw())


def _constructor(kind: type) -> tuple[Any, ...]:
    code = getattr(kind.__init__, "__code__", None)  # type: ignore[misc]
    plain = [c for c in code.co_consts if not isinstance(c, CodeType)] if code else []
    return (code.co_code, code.co_names, plain) if code else ()


def _is_read(kind: type, name: str) -> bool:
    """Whether any code of the class that runs after its constructor names this attribute."""

    def inside(code: CodeType) -> Iterator[CodeType]:
        for inner in (c for c in code.co_consts if isinstance(c, CodeType)):
            yield from (inner, *inside(inner))

    for owner in kind.__mro__:
        for method, member in vars(owner).items():
            wrapped = (getattr(member, part, None) for part in ("fget", "func", "__func__"))
            function = next(filter(None, wrapped), member)
            if isinstance(code := getattr(inspect.unwrap(function), "__code__", None), CodeType):
                is_later = method == "__call__" or not method.startswith("__")
                codes = [*inside(code), *[code] * is_later]
                if any(name in (*each.co_names, *each.co_consts) for each in codes):
                    return True
    return False
