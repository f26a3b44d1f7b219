"""Stages that bias, ban or force particular tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from decodekit.stages.base import REMOVED, History, Stage


def _index(scores: Tensor, ids: Sequence[int]) -> Tensor:
    return torch.tensor(ids, dtype=torch.long, device=scores.device)


def ban(scores: Tensor, ids: Sequence[int]) -> Tensor:
    return scores.index_fill(-1, _index(scores, ids), REMOVED)


def force(scores: Tensor, ids: Sequence[int]) -> Tensor:
    """Only these ids remain, at a score of 0, so that they cost a beam nothing."""
    return torch.full_like(scores, REMOVED).index_fill_(-1, _index(scores, ids), 0.0)


@dataclass(frozen=True)
class LogitBias(Stage):
    name = "logit_bias"
    logit_bias: tuple[tuple[int, float], ...]

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        ids, amounts = zip(*self.logit_bias, strict=True)
        bias = scores.new_tensor(amounts).expand(len(scores), -1)
        return scores.index_add(-1, _index(scores, ids), bias)


@dataclass(frozen=True)
class NoRepeatNgram(Stage):
    name, display_name = "no_repeat_ngram_size", "n-gram"
    no_repeat_ngram_size: int
    penalize_prompt: bool = True
    skip: int = 0

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        ids, n = history.recent(self.penalize_prompt, skip=self.skip), self.no_repeat_ngram_size
        if ids.shape[-1] < n:
            return scores
        grams = ids.unfold(-1, n, 1)  # [rows, windows, n]
        repeats = (grams[..., :-1] == grams[:, -1:, 1:]).all(-1)
        bans = torch.where(repeats, REMOVED, 0.0).to(scores.dtype)
        return scores.scatter_add(-1, grams[..., -1], bans)


@dataclass(frozen=True)
class BadWords(Stage):
    name = "bad_words_ids"
    bad_words_ids: tuple[tuple[int, ...], ...]
    eos_token_id: tuple[int, ...] = ()
    penalize_prompt: bool = True
    skip: int = 0

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        result = scores.clone()
        for row, ids in enumerate(history.recent(self.penalize_prompt, skip=self.skip).tolist()):
            for *start, last in self.bad_words_ids:
                # As in transformers, EOS on its own is not a word that can be banned.
                if ids[-len(start) :] == start if start else last not in self.eos_token_id:
                    result[row, last] = REMOVED
        return result


@dataclass(frozen=True)
class SuppressTokens(Stage):
    name = "suppress_tokens"
    suppress_tokens: tuple[int, ...]

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        return ban(scores, self.suppress_tokens)


@dataclass(frozen=True)
class BeginSuppressTokens(Stage):
    name = "begin_suppress_tokens"
    begin_suppress_tokens: tuple[int, ...]
    forced_bos_token_id: tuple[int, ...] = ()

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        first_free = 1 if self.forced_bos_token_id and history.prompt_length == 1 else 0
        return ban(scores, self.begin_suppress_tokens) if history.position == first_free else scores


@dataclass(frozen=True)
class AllowedTokens(Stage):
    name = "allowed_token_ids"
    allowed_token_ids: tuple[int, ...]

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        return scores + force(scores, self.allowed_token_ids)


@dataclass(frozen=True)
class MinNewTokens(Stage):
    name, display_name, value_acts_as = "min_new_tokens", "min tokens", "switch"
    min_new_tokens: int
    eos_token_id: tuple[int, ...]

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        return ban(scores, self.eos_token_id) if history.position < self.min_new_tokens else scores


@dataclass(frozen=True)
class MinLength(Stage):
    name, display_name, value_acts_as = "min_length", "min length", "switch"
    min_length: int
    eos_token_id: tuple[int, ...]

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        return ban(scores, self.eos_token_id) if history.length < self.min_length else scores


@dataclass(frozen=True)
class ForcedBos(Stage):
    name = "forced_bos_token_id"
    forced_bos_token_id: tuple[int, ...]

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        return force(scores, self.forced_bos_token_id) if history.length == 1 else scores


@dataclass(frozen=True)
class ForcedEos(Stage):
    name = "forced_eos_token_id"
    forced_eos_token_id: tuple[int, ...]
    last_step: int

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        last = history.position == self.last_step
        return force(scores, self.forced_eos_token_id) if last else scores
