"""What a stage is, and what it may know."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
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
