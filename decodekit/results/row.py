"""One row of scores over the vocabulary, and the questions that every row answers.

A whole row knows every score. A partial row (`partial_row.py`) lists some tokens, and has only
bounds for the others. Where that leaves an answer open, the answer is NaN, even for a count.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from decodekit.stages.base import REMOVED
from decodekit.stages.ranking import entropy, top


class Row(ABC):
    """A question about one token, or about the row as a whole, costs only the row's entries."""

    is_whole: ClassVar[bool]
    size: int  # of the vocabulary
    is_logprobs: bool  # a server's: the logits less an unknown amount
    # Of the tokens that are not listed:
    ceiling: float  # none has a higher score
    tail: float  # the log-sum-exp of their scores
    alive: float  # how many are not removed

    @property
    @abstractmethod
    def ids(self) -> Tensor:
        """[entries]: the listed tokens."""

    @property
    @abstractmethod
    def values(self) -> Tensor:
        """[entries]: their scores. Do not write to it."""

    @property
    @abstractmethod
    def entries(self) -> int: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the ids that are listed, and their places in `values`."""

    @abstractmethod
    def entropy(self) -> float:
        """In nats."""

    @abstractmethod
    def best(self, count: int) -> list[int]:
        """The ids of the highest scores, as far as they are known."""

    @abstractmethod
    def score(self, token_id: int) -> float: ...

    @abstractmethod
    def prob(self, token_id: int) -> float: ...

    @abstractmethod
    def logprob(self, token_id: int) -> float: ...

    @abstractmethod
    def rank(self, token_id: int) -> float:
        """The most likely token has rank 1."""

    @abstractmethod
    def mass_up_to(self, token_id: int) -> float:
        """The probability of this token and of all that are no likelier."""

    @abstractmethod
    def kept(self, token_id: int) -> float:
        """1 if the token can be drawn, and 0 if it has been removed."""

    @abstractmethod
    def mass_removed_in(self, later: Row) -> float:
        """This row's probability of the tokens that a later stage's row has removed."""

    # These three are as long as the vocabulary, and cost that much.

    @abstractmethod
    def scores(self, unlisted: float = torch.nan) -> Tensor:
        """With one value for every unknown score. Do not write to it."""

    @abstractmethod
    def probs(self) -> Tensor: ...

    @abstractmethod
    def masks(self) -> tuple[Tensor, Tensor]:
        """The tokens that are known to be kept, and those that may be kept or removed."""

    @property
    def others(self) -> int:
        """How many tokens are not listed."""
        return self.size - self.entries

    def survivors(self) -> float:
        return int((self.values > REMOVED).count_nonzero()) + self.alive

    def normaliser(self) -> float:
        """The log-sum-exp of all scores, in float64. On the CPU, since MPS has no float64."""
        values = self.values.cpu().double()
        return float(torch.cat([values, values.new_tensor([self.tail])]).logsumexp(0))


class WholeRow(Row):
    is_whole, is_logprobs, ceiling, tail, alive = True, False, REMOVED, REMOVED, 0

    def __init__(self, scores: Tensor) -> None:
        """`scores` [vocabulary] may be shared with the model's cache and with other traces."""
        self._scores, self.size = scores, scores.shape[0]

    @property
    def ids(self) -> Tensor:
        return torch.arange(self.size)

    @property
    def values(self) -> Tensor:
        return self._scores

    @property
    def entries(self) -> int:
        return self.size

    @property
    def nbytes(self) -> int:
        return self._scores.nbytes

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return ids, ids

    def entropy(self) -> float:
        return float(entropy(self._scores))

    def best(self, count: int) -> list[int]:
        return list(top(self._scores[None], count).ids[0].tolist()) if count else []

    def score(self, token_id: int) -> float:
        return float(self._scores[token_id])

    def prob(self, token_id: int) -> float:
        return float(self._scores.softmax(-1)[token_id].nan_to_num(0.0))

    def logprob(self, token_id: int) -> float:
        is_removed = self.score(token_id) == REMOVED
        return REMOVED if is_removed else float(self._scores.log_softmax(-1)[token_id])

    def rank(self, token_id: int) -> float:
        return int((self._scores > self._scores[token_id]).count_nonzero()) + 1

    def mass_up_to(self, token_id: int) -> float:
        return 1 - float(self.probs()[self._scores > self._scores[token_id]].cpu().double().sum())

    def kept(self, token_id: int) -> float:
        return float(self.score(token_id) > REMOVED)

    def mass_removed_in(self, later: Row) -> float:
        return float(self.probs().where(~(later.scores() > REMOVED), 0.0).sum().clamp(0, 1))

    def scores(self, unlisted: float = torch.nan) -> Tensor:
        return self._scores

    def probs(self) -> Tensor:
        return self._scores.softmax(-1).nan_to_num(0.0)  # a beam can be left with no token

    def masks(self) -> tuple[Tensor, Tensor]:
        keep = self._scores > REMOVED
        return keep, torch.zeros_like(keep)


def whole_rows(scores: Tensor) -> tuple[Row, ...]:
    """From [rows, vocabulary]."""
    return tuple(map(WholeRow, scores.unbind()))
