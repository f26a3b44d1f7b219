"""Speculative decoding, as steps of the target. Each round scores several positions at once."""

import math
from os.path import commonprefix

from torch import Tensor

from decodekit.recorders.transformers.replay import Observed
from decodekit.results.drafts import DraftRound


class OpenRound:
    """A round whose draft the target model has not verified yet."""

    def __init__(self, before: Tensor, candidates: Tensor, draft_scores: Tensor | None) -> None:
        """`before` and `candidates` are [1, tokens], and `draft_scores` [1, drafts, vocabulary]."""
        self.before, self.drafts = before, candidates[0, before.shape[1] :].tolist()
        self.draft_probs = (math.nan,) * len(self.drafts)
        if draft_scores is not None:
            self.draft_probs = _probs(draft_scores, self.drafts)
        self.scores: list[list[Tensor]] = []  # by position: before any processor, and after each

    def settle(self, after: Tensor, final: Tensor, width: int) -> tuple[DraftRound, list[Observed]]:
        """`after` has the tokens that were kept, and `final` the target's scores by position."""
        output, step = after[0, width:].tolist(), self.before.shape[1] - width
        kept = output[step:]
        accepted = len(commonprefix([self.drafts, kept]))  # noqa: RUF071
        steps = []
        for i in range(len(kept)):
            # A call with no processor shows only the final scores, which are then the logits.
            scores = self.scores[i] if self.scores else [final[:, i].detach().float().clone()]
            rows, extended = [output[: step + i]], [output[: step + i + 1]]
            steps.append(Observed(rows, scores[0], scores, extended, [False]))
        probs = _probs(final, self.drafts), self.draft_probs
        return DraftRound(step, tuple(self.drafts), accepted, *probs), steps


def _probs(scores: Tensor, ids: list[int]) -> tuple[float, ...]:
    return tuple(scores[0, : len(ids)].float().softmax(-1)[range(len(ids)), ids].tolist())
