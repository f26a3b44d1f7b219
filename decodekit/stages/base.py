"""What a stage is, and what it may know."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from decodekit.tokens.prefix import Prefix

REMOVED = -torch.inf


class Ranking(NamedTuple):
    values: Tensor  # [rows, n], descending
    ids: Tensor


class Shortlist:
    """The few tokens that the latest cut left, which spare later work a pass over the vocabulary.

    Scores are never written to, so it holds for as long as it is asked about that same tensor.
    """

    def __init__(self) -> None:
        self._latest: tuple[Tensor, Ranking] | None = None

    def note(self, scores: Tensor, kept: Ranking) -> None:
        self._latest = scores, kept

    def of(self, scores: Tensor) -> Ranking | None:
        return self._latest[1] if self._latest and self._latest[0] is scores else None


@dataclass(frozen=True)
class History:
    """The tokens behind each row of scores. All rows share a prompt and a length."""

    prefixes: tuple[Prefix, ...]
    samples: tuple[int, ...]  # each row's sample number, which keys its noise
    seed: int
    device: torch.device
    shortlist: Shortlist = field(default_factory=Shortlist, repr=False, compare=False)

    @property
    def position(self) -> int:
        """How many tokens have been generated."""
        return self.prefixes[0].position

    @property
    def length(self) -> int:
        return self.prefixes[0].length

    @property
    def prompt_length(self) -> int:
        return self.length - self.position

    @cached_property
    def ids(self) -> Tensor:
        """[rows, length]: the prompt, then the output."""
        rows = [prefix.ids() for prefix in self.prefixes]
        return torch.tensor(rows, dtype=torch.long, device=self.device)

    def recent(self, with_prompt: bool, last_n: int = -1, skip: int = 0) -> Tensor:
        """[rows, n]: what a penalty sees. `skip` leaves out the prompt's first tokens."""
        start = min(skip, self.prompt_length) if with_prompt else self.prompt_length
        if last_n >= 0:
            start = max(start, self.length - last_n)
        return self.ids[:, start:]


class Cut(NamedTuple):
    """A filter's threshold, on the axis that the filter reasons in."""

    axis: Literal["rank", "mass", "probability"]
    at: float
    symbol: str


@dataclass(frozen=True)
class Stage:
    """A named, pure map from float32 scores [rows, vocabulary] to new ones.

    A removed token scores -inf. A field that is named after a setting is filled from it.
    """

    name: ClassVar[str]
    sampling_only: ClassVar[bool] = False  # greedy search skips it
    display_name: ClassVar[str] = ""  # for narrow columns, where the name itself is too long
    # What its value does to one step, if that is known. A "cut" has survivors that only grow, or
    # only shrink, along the ranking; a "shift" moves scores in proportion; a "switch" is on or off.
    value_acts_as: ClassVar[Literal["cut", "shift", "switch"] | None] = None
    keeps_cuts: ClassVar[bool] = False  # whether a cut before it is still one after it
    keeps_effect: ClassVar[bool] = False  # a replay may not repeat it, so steps keep its output
    from_step: int = field(default=0, kw_only=True, repr=False)

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        raise NotImplementedError

    def cut_line(self, scores: Tensor) -> Cut | None:
        """Where it cuts one row of scores [1, vocabulary], for charts."""
        return None

    @property
    def parameters(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.repr}


@dataclass(frozen=True)
class Custom(Stage):
    """A user's function as a stage. It works on copies, so it cannot corrupt the run.

    It takes `(scores, history)`, just `(scores)`, or transformers' `(input_ids, scores)`.
    """

    keeps_effect = True
    name: str = field()  # type: ignore[misc]  # field() hides any inherited default
    function: Callable[..., Tensor] | None = None  # None once loaded from a file

    @classmethod
    def wrap(cls, function: Any) -> Custom:
        if isinstance(function, Custom):
            return function
        if isinstance(function, type):
            raise ValueError(f"The stage {function.__name__} is a class. Pass an instance of it.")
        name = getattr(function, "name", None) or getattr(function, "__name__", None)
        from_step = function.from_step if isinstance(function, Stage) else 0
        return cls(str(name or type(function).__name__).strip("<>"), function, from_step=from_step)

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        if self.function is None:
            raise ValueError(
                f"The stage {self.name!r} is known only by its recorded effect, so it cannot run "
                "on other input. Pass it again in stages=[...], or drop it with stages=None."
            )
        result = self.function(*self._arguments(scores.clone(), replace(history)))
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

    def _arguments(self, scores: Tensor, history: History) -> tuple[Any, ...]:
        first, second, *_ = *self._takes, None, None
        if first == "input_ids" or second in ("scores", "logits"):
            return history.ids, scores
        return (scores, history) if second or first == "*" else (scores,)

    @cached_property
    def _takes(self) -> list[str]:
        """The names of the arguments that the function must be given; "*" stands for *args."""
        function: Any = self.function
        if inspect.isbuiltin(function):  # such as torch.tanh, which has no signature
            return []
        call = function.forward if isinstance(function, torch.nn.Module) else function
        return [
            "*" if p.kind is p.VAR_POSITIONAL else p.name
            for p in inspect.signature(call).parameters.values()
            if p.kind < p.KEYWORD_ONLY and (p.default is p.empty or p.name == "history")
        ]
