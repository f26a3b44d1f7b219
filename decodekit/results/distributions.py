"""Run stages over logits, and look at what each one did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor

from decodekit.checks.values import COUNT, Number, check_ids
from decodekit.stages.base import REMOVED, History, Stage
from decodekit.stages.ranking import entropy
from decodekit.tokens.vocabulary import Vocabulary


def run_stages(
    stages: Sequence[Stage],
    logits: Tensor,
    history: History,
    effects: Mapping[int, Tensor] | None = None,
) -> list[Tensor]:
    """The logits, then the scores after each stage: [rows, vocabulary] each.

    `effects` holds recorded outputs, by place in `stages`, which stand in for calling the stage.
    """
    scores = [logits]
    for place, stage in enumerate(stages):
        if effects and place in effects:
            scores.append(effects[place])
        elif history.position < stage.from_step:
            scores.append(scores[-1])
        else:
            scores.append(stage(scores[-1], history))
    return scores


def check_scores(
    stages: Sequence[Stage], scores: Sequence[Tensor], step: int, every_row: bool = True
) -> None:
    """Raise, naming the cause, unless there is a token to pick in every row (or in any)."""
    best = torch.stack([scores[0].amax(-1), scores[-1].amax(-1)])  # amax passes NaN on
    if (best if every_row else best.amax(-1)).isfinite().all():
        return
    sources = ["The model's logits", *(f"The scores from {stage.name}" for stage in stages)]
    row = int((~best.isfinite()).any(0).int().argmax())
    culprits = []
    for place, (source, values) in enumerate(zip(sources, scores, strict=True)):
        if not (values < torch.inf).all():
            bad = "NaN" if values.isnan().any() else "+inf"
            raise ValueError(f"{source} contain {bad} at step {step}.")
        alive = values[row] > REMOVED
        if place and (~alive & (scores[place - 1][row] > REMOVED)).any():
            culprits.append(stages[place - 1].name)
        if not alive.any():
            break
    if not culprits:
        raise ValueError(f"The model's logits are all -inf at step {step}.")
    if not (scores[0][row] > REMOVED).all():
        culprits.insert(0, "the model's own -inf logits")
    raise ValueError(f"No token is left at step {step}: {' and '.join(culprits)} removed them all.")


@dataclass(frozen=True, eq=False)
class StageResult:
    """The distribution as one stage left it."""

    name: str
    stage: Stage | None
    scores: Tensor  # [vocabulary]

    @cached_property
    def keep(self) -> Tensor:
        return self.scores > REMOVED

    @cached_property
    def probs(self) -> Tensor:
        return self.scores.softmax(-1).nan_to_num(0.0)  # a beam can be left with no token

    @cached_property
    def survivors(self) -> int:
        return int(self.keep.count_nonzero())

    @property
    def entropy(self) -> float:
        """In nats."""
        return float(entropy(self.scores)) + 0.0  # turns -0.0 into 0.0

    @property
    def value_text(self) -> str:
        """The number that the stage is set to, if it has just one."""
        value = self.stage and self.stage.parameters.get(self.name)
        return f"{value:g}" if isinstance(value, int | float) else ""

    def __repr__(self) -> str:
        return f"StageResult({self.name!r}, survivors={self.survivors})"


class Distribution:
    """One row of logits, followed through every stage."""

    def __init__(
        self, stages: Sequence[Stage], scores: Sequence[Tensor], vocabulary: Vocabulary
    ) -> None:
        """`scores` is the result of `run_stages` for a single row."""
        self.vocabulary = vocabulary
        self.raw = StageResult("raw", None, scores[0][0])
        self.stages = tuple(
            StageResult(stage.name, stage, after[0])
            for stage, after in zip(stages, scores[1:], strict=True)
        )
        self.final = self.stages[-1] if self.stages else self.raw

    @property
    def probs(self) -> Tensor:
        return self.final.probs

    def rank(self, token_id: int) -> int:
        """The token's place under the model alone; the most likely is 1."""
        token_id = self._checked(token_id)
        return int((self.raw.scores > self.raw.scores[token_id]).count_nonzero()) + 1

    def removed_by(self, token_id: int) -> str | None:
        """The stage that removed the token, "model" if its logit is -inf, or None."""
        token_id, culprit = self._checked(token_id), None
        # From the end, because a stage that forces a token can bring a removed one back.
        for result in reversed((self.raw, *self.stages)):
            if result.scores[token_id] > REMOVED:
                break
            culprit = "model" if result is self.raw else result.name
        return culprit

    def to_frame(self, top: int = 10) -> pd.DataFrame:
        """The most likely tokens, with a column of probabilities for each stage."""
        ids = self.raw.scores.topk(min(COUNT("top", top), self.vocabulary.size)).indices.tolist()
        results = (self.raw, *self.stages)
        frame = pd.DataFrame(
            torch.stack([result.probs[ids] for result in results], 1).tolist(),
            index=pd.Index(ids, name="token_id"),
            columns=[result.name for result in results],
        )
        frame.insert(0, "token", [self.vocabulary.label(i) for i in ids])
        frame["removed_by"] = pd.Series(map(self.removed_by, ids), frame.index, dtype=object)
        return frame

    def _checked(self, token_id: int) -> int:
        token_id = Number(whole=True)("token_id", token_id)
        check_ids("token_id", [token_id], self.vocabulary.size)
        return token_id

    def __repr__(self) -> str:
        path = " → ".join(f"{r.name} {r.survivors:,}" for r in (self.raw, *self.stages))
        return f"Distribution({path})"
