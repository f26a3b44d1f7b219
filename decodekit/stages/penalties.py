"""Stages that weaken tokens for having been used."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from decodekit.stages.base import History, Stage


@dataclass(frozen=True)
class RepetitionPenalty(Stage):
    name, display_name = "repetition_penalty", "repetition"
    repetition_penalty: float
    repeat_last_n: int = -1
    penalize_prompt: bool = True
    skip: int = 0

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        ids = history.recent(self.penalize_prompt, self.repeat_last_n, self.skip)
        seen, factor = scores.gather(-1, ids), self.repetition_penalty
        # Dividing a negative logit would raise it.
        return scores.scatter(-1, ids, torch.where(seen < 0, seen * factor, seen / factor))


@dataclass(frozen=True)
class FrequencyPenalty(Stage):
    name, display_name, value_acts_as = "frequency_penalty", "frequency", "shift"
    frequency_penalty: float
    repeat_last_n: int = -1
    penalize_prompt: bool = False

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        ids = history.recent(self.penalize_prompt, self.repeat_last_n)
        counts = torch.zeros_like(scores).scatter_add_(-1, ids, scores.new_ones(ids.shape))
        return scores - self.frequency_penalty * counts


@dataclass(frozen=True)
class PresencePenalty(Stage):
    name, display_name, value_acts_as = "presence_penalty", "presence", "shift"
    presence_penalty: float
    repeat_last_n: int = -1
    penalize_prompt: bool = False

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        ids = history.recent(self.penalize_prompt, self.repeat_last_n)
        return scores.scatter(-1, ids, scores.gather(-1, ids) - self.presence_penalty)


@dataclass(frozen=True)
class Dry(Stage):
    """Don't repeat yourself: penalise the token that would extend a repeated phrase."""

    name, display_name, value_acts_as = "dry_multiplier", "DRY", "shift"
    dry_multiplier: float
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    penalize_prompt: bool = True
    breaker_ids: frozenset[int] = field(default=frozenset(), repr=False)

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        result = scores.clone()
        for row, ids in enumerate(
            history.recent(self.penalize_prompt, self.dry_penalty_last_n).tolist()
        ):
            lengths = self._repeats(ids[::-1])
            penalties = [self._penalty(length) for length in lengths.values()]
            result[row, list(lengths)] -= scores.new_tensor(penalties)
        return result

    def _repeats(self, backwards: list[int]) -> dict[int, int]:
        """Token -> the longest phrase that it followed before, and would follow again."""
        breakers = (i for i, token in enumerate(backwards) if token in self.breaker_ids)
        cap = next(breakers, len(backwards))
        longest: dict[int, int] = {}
        for token, match in zip(backwards, _self_matches(backwards)[1:], strict=False):
            length = min(match, cap)
            if length >= self.dry_allowed_length and token not in self.breaker_ids:
                longest[token] = max(length, longest.get(token, 0))
        return longest

    def _penalty(self, length: int) -> float:
        growth = (length - self.dry_allowed_length) * math.log(self.dry_base)
        return min(self.dry_multiplier * math.exp(min(growth, 80)), 1e30)  # finite in float32


def _self_matches(items: Sequence[int]) -> list[int]:
    """For each offset, how far `items[offset:]` agrees with `items` (the Z-algorithm)."""
    matches, left, right = [0] * len(items), 0, 0
    for i in range(1, len(items)):
        n = min(right - i, matches[i - left]) if i < right else 0
        while i + n < len(items) and items[n] == items[i + n]:
            n += 1
        matches[i] = n
        if i + n > right:
            left, right = i, i + n
    return matches
