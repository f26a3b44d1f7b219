"""The stage that stands for a user's function or object."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from decodekit.checks.values import Number, callables
from decodekit.checks.wording import listing, warn
from decodekit.stages.base import History, Stage
from decodekit.stages.own.frozen import Frozen
from decodekit.stages.own.numbers import Numbers, numbers_of, rebuilt, settled
from decodekit.stages.own.states import PrefixStates

_PACKAGE = Path(__file__).parents[2]
_SHARED = "Any state in it is shared by all runs, forks and beams."
# Calls a processor `(input_ids, scores)` on other rows than those that it is given.
Layout = Callable[[Callable[..., Tensor], Tensor, History], Tensor]


@dataclass(frozen=True, repr=False)
class Custom(Stage):
    """It works on copies of the scores and of the object, so it cannot corrupt either.

    The function takes `(scores, history)`, just `(scores)`, or transformers' `(input_ids, scores)`.
    """

    keeps_effect = True
    name: str = field()  # type: ignore[misc]  # field() hides any inherited default
    function: Callable[..., Tensor] | Frozen | None = None  # None once loaded from a file
    class_name: str = ""
    numbers: Numbers = ()
    layout: Layout | None = field(default=None, compare=False)

    @classmethod
    def wrap(cls, function: Any) -> Custom:
        """An object is taken as it is now."""
        if isinstance(function, Custom):
            return function
        if isinstance(function, type):
            raise ValueError(f"The stage {function.__name__} is a class. Pass an instance of it.")
        name = name_of(function)
        if (
            inspect.isfunction(function)
            or inspect.isbuiltin(function)
            or isinstance(function, partial)
        ):
            return cls(name, function)
        from_step = function.from_step if isinstance(function, Stage) else 0
        try:
            frozen = settled(function)
            is_copy = frozen.thaw() is not function
        except Exception:  # it has its own rules for being copied, and they fail
            is_copy = False
        if not is_copy:
            warn(f"The stage {name!r} cannot be copied. {_SHARED}")
            return cls(name, function, from_step=from_step)
        if parts := listing(sorted(set(frozen.uncopied))):
            warn(f"The stage {name!r} holds a {parts}, which cannot be copied. {_SHARED}")
        return cls(name, frozen, type(function).__name__, numbers_of(function), from_step=from_step)

    def changed(self, numbers: Mapping[str, Any], kind: type | None = None) -> Custom:
        """With other numbers, by attribute, or as an object of another class."""
        if not isinstance(self.function, Frozen):
            return replace(self, numbers=tuple((dict(self.numbers) | dict(numbers)).items()))
        frozen = self._blaming(rebuilt, self.function, numbers, kind)
        return replace(self, function=frozen, numbers=numbers_of(frozen.thaw()))

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        if self.function is None:
            raise ValueError(
                f"The stage {self.name!r} is known only by its recorded effect, so it cannot run "
                "on other input. Pass it again in stages=[...], or drop it with stages=None."
            )
        if isinstance(self.function, Frozen):
            return self._states.apply(scores, history, self.from_step)
        return self.call(self.function, scores, history)

    def call(self, function: Any, scores: Tensor, history: History) -> Tensor:
        """One call of the function, or of a copy of the object."""
        result = self._blaming(self.bare_call, function, scores.clone(), replace(history))
        if not isinstance(result, Tensor) or result.shape != scores.shape:
            got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"The stage {self.name!r} must return scores shaped {list(scores.shape)}, "
                f"not {got}."
            )
        if not result.is_floating_point():
            raise ValueError(
                f"The stage {self.name!r} must return scores, not {result.dtype}. To remove a "
                "token, set its score to -inf."
            )
        return result.detach().to(scores.device, torch.float32, copy=True)

    def bare_call(self, function: Any, scores: Tensor, history: History) -> Any:
        if self.layout:
            return self.layout(function, scores, history)
        if self.takes_ids_first:
            return function(history.ids, scores)
        takes_history = self._takes[1:] or self._takes == ["*"]
        return function(scores, history) if takes_history else function(scores)

    def fresh(self) -> Any:
        """The function, or a new copy of the object."""
        return self.function.thaw() if isinstance(self.function, Frozen) else self.function

    @property
    def takes_ids_first(self) -> bool:
        kinds = self.function.kind.__mro__ if isinstance(self.function, Frozen) else ()
        if any(kind.__name__ == "LogitsProcessor" for kind in kinds) and self._takes[1:]:
            return True
        return self._takes[:1] == ["input_ids"] or self._takes[1:2] in (["scores"], ["logits"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_states"}

    def __repr__(self) -> str:
        numbers = ", ".join(f"{name}={value:g}" for name, value in self.numbers)
        return f"{self.class_name}({numbers})" if numbers else self.name

    def _blaming(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """An error is given the user's own line, for pages that show no traceback."""
        try:
            return work(*arguments)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [f for f in frames if not Path(f.filename).is_relative_to(_PACKAGE)]
            # The user's code comes first, and may call into torch.
            if own := [frame for frame in own if frame.filename == own[0].filename]:
                error.add_note(f"In your stage {self.name}, line {own[-1].lineno}: {own[-1].line}")
            raise

    @cached_property
    def _states(self) -> PrefixStates:
        assert isinstance(self.function, Frozen)
        # A copy calls it, because a cycle through this stage would outlive its trace.
        return PrefixStates(self.name, self.function, replace(self).call)

    @cached_property
    def _takes(self) -> list[str]:
        """The names of the arguments that the function must be given; "*" stands for *args."""
        function = self.fresh()
        if inspect.isbuiltin(function):  # such as torch.tanh, which has no signature
            return []
        call = function.forward if isinstance(function, torch.nn.Module) else function
        return [
            "*" if p.kind is p.VAR_POSITIONAL else p.name
            for p in inspect.signature(call).parameters.values()
            if p.kind < p.KEYWORD_ONLY and (p.default is p.empty or p.name == "history")
        ]


def name_of(function: Any) -> str:
    name = getattr(function, "name", None) or getattr(function, "__name__", None)
    return str(name or type(function).__name__).strip("<>")


def own_stages(name: str, value: Any) -> tuple[Custom, ...]:
    """The check of the setting `stages`."""
    return tuple(map(Custom.wrap, callables(name, value)))


def number_names(stages: Iterable[Custom]) -> dict[str, tuple[int, str]]:
    """Each setting's name, such as "Recency.alpha" -> its stage's place, and the attribute."""
    names: dict[str, tuple[int, str]] = {}
    seen: list[str] = []
    for place, stage in enumerate(stages):
        seen.append(stage.class_name)
        count = seen.count(stage.class_name)
        owner = stage.class_name + f"_{count}" * (count > 1)
        names |= {f"{owner}.{name}": (place, name) for name, _ in stage.numbers}
    return names


def with_numbers(stages: tuple[Custom, ...], values: Mapping[str, Any]) -> tuple[Custom, ...]:
    """`values` are by the names that `number_names` gives."""
    changes: dict[int, dict[str, Any]] = {}
    for name, (place, attribute) in number_names(stages).items():
        old = dict(stages[place].numbers)[attribute]
        if (new := Number()(name, values.get(name, old))) != old:
            is_whole = isinstance(old, int) and new == int(new)
            changes.setdefault(place, {})[attribute] = int(new) if is_whole else new
    return tuple(s.changed(changes[at]) if at in changes else s for at, s in enumerate(stages))
