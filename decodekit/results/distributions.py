"""Run stages over logits, and look at what each one did."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from decodekit.checks.values import COUNT, Number, check_ids, unknown
from decodekit.checks.wording import figure
from decodekit.results.row import Row
from decodekit.results.stage_result import StageResult
from decodekit.stages.base import REMOVED, History, Ranking, Stage
from decodekit.stages.constraints import Constraint
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import Vocabulary

if TYPE_CHECKING:
    import pandas as pd

UNKNOWN = "unknown"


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
    stages: Sequence[Stage],
    scores: Sequence[Tensor],
    step: int,
    every_row: bool = True,
    prefixes: Sequence[Prefix] = (),
    shortlist: Ranking | None = None,
) -> None:
    """Raise, naming the cause, unless there is a token to pick in every row (or in any).

    With the rows' `prefixes`, a forced token that broke a constraint is named too.
    """
    final = shortlist.values if shortlist else scores[-1]
    best = torch.stack([scores[0].amax(-1), final.amax(-1)])  # amax passes NaN on
    if all(map(math.isfinite, (best if every_row else best.amax(-1)).view(-1).tolist())):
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
    if prefixes and isinstance(last := stages[place - 1], Constraint):
        _check_last_token(last, prefixes[row])
    if not (scores[0][row] > REMOVED).all():
        culprits.insert(0, "the model's own -inf logits")
    raise ValueError(f"No token is left at step {step}: {' and '.join(culprits)} removed them all.")


def _check_last_token(stage: Constraint, prefix: Prefix) -> None:
    """A constraint allows nothing after a token that it had ruled out."""
    if not prefix.parent:
        return
    flat = torch.zeros(1, stage.vocabulary.size, dtype=torch.float32)
    if stage(flat, History((prefix.parent,), (0,), 0, flat.device))[0, prefix.token_id] == REMOVED:
        raise ValueError(
            f"No token is left at step {prefix.position}: {stage.name} does not allow "
            f"“{stage.vocabulary.label(prefix.token_id)}” (id {prefix.token_id}), which was forced "
            f"at step {prefix.position - 1}. Force another token, or set {stage.name}=None."
        )


class Distribution:
    """One row of logits, followed through every stage."""

    def __init__(
        self, stages: Sequence[Stage], scores: Sequence[Row], vocabulary: Vocabulary
    ) -> None:
        """`scores` holds the raw row, and then the row after each stage."""
        self.vocabulary = vocabulary
        self.raw = StageResult("raw", None, scores[0])
        self.stages = tuple(
            StageResult(stage.name, stage, after)
            for stage, after in zip(stages, scores[1:], strict=True)
        )
        self.final = self.stages[-1] if self.stages else self.raw

    @property
    def probs(self) -> Tensor:
        return self.final.probs

    @property
    def unfiltered(self) -> StageResult:
        """After penalties and bans, and before temperature and filters."""
        early = takewhile(lambda r: r.name != "greedy", self.stages)
        return [self.raw, *takewhile(lambda r: r.stage and not r.stage.sampling_only, early)][-1]

    def rank(self, token_id: int) -> int | None:
        """The token's place under the model alone; the most likely is 1. None is unknown."""
        return self.raw.rank(self._checked(token_id))

    def removed_by(self, token_id: int) -> str | None:
        """The stage that removed the token, "model" if its logit is -inf, "unknown", or None."""
        token_id, suspects = self._checked(token_id), []
        if math.isnan(self.final.row.kept(token_id)):
            return UNKNOWN
        # From the end, because a stage that forces a token can bring a removed one back.
        for before, after in reversed(list(pairwise((self.raw, *self.stages)))):
            if (kept := after.row.kept(token_id)) == 1:
                break
            if kept == 0:
                suspects = [after.name]
            elif after.survivors is None or after.survivors != before.survivors:
                suspects.insert(0, after.name)
        else:
            suspects = ["model"] if self.raw.row.score(token_id) == REMOVED else suspects
        return " or ".join(suspects) or None

    def removed_mass(self, name: str) -> float:
        """How much of the probability that it was given a filter, ban or constraint removed."""
        for before, after in pairwise((self.raw, *self.stages)):
            if after.name == name:
                # A token that it left as it was shows by how much the rest was scaled up.
                best = after.best(1)
                share = (
                    float((before.probs[best] / after.probs[best]).nansum()) if best else math.nan
                )
                return min(max(1 - share, 0.0), 1.0)
        raise unknown("stage", name, (result.name for result in self.stages))

    def to_frame(self, top: int = 10) -> pd.DataFrame:
        """The most likely tokens, with a column of probabilities for each stage."""
        import pandas as pd

        ids = self.raw.best(COUNT("top", top))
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
        path = " → ".join(f"{r.name} {figure(r.survivors)}" for r in (self.raw, *self.stages))
        return f"Distribution({path})"
