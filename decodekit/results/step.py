"""What one step of a run recorded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from decodekit.checks.values import Number
from decodekit.config.plan import Plan
from decodekit.results.bounds import run_partial
from decodekit.results.distributions import Distribution, run_stages
from decodekit.results.row import Row, WholeRow
from decodekit.stages.filters import Mirostat, Xtc
from decodekit.stages.own.custom import Custom
from decodekit.tokens.prefix import Prefix

Fate = Literal["kept", "pruned", "finished"]


@dataclass(frozen=True)
class Candidate:
    """A token that a step drew, or that beam search weighed."""

    prefix: Prefix  # the sequence with this token
    logprob: float  # after the stages; these add up to `sum`
    fate: Fate
    margin: float | None = None  # above (+) or below (−) the line that it had to clear

    @property
    def parent(self) -> int:
        """The row of this step that the candidate extends."""
        return self.prefix.row

    @property
    def token_id(self) -> int:
        return self.prefix.token_id

    token = token_id

    @property
    def sum(self) -> float:
        return self.prefix.total

    def __repr__(self) -> str:
        return (
            f"Candidate(parent={self.parent}, token_id={self.token_id}, sum={self.sum:.3f}, "
            f"fate={self.fate!r})"
        )


@dataclass(frozen=True)
class Sequence:
    """One outcome of a run, without its prompt."""

    prefix: Prefix = field(repr=False)
    text: str
    score: float  # what beams are ranked by; for a sample, its log-probability after the stages
    finish_reason: str | None  # None while it is still running
    length: int = field(default=0, repr=False)  # what the length penalty counted, in beam search

    @property
    def is_finished(self) -> bool:
        """Whether it is known to have come to its end by the rules of its run."""
        return self.finish_reason in ("eos", "stop", "length", "context")

    @property
    def token_ids(self) -> list[int]:
        return list(self.prefix.output())

    @property
    def logprobs(self) -> list[float]:
        """Each token's log-probability under the model alone."""
        return [node.raw_logprob for node in self.prefix.path()]

    @property
    def logprob(self) -> float:
        return sum(self.logprobs)

    @property
    def rows(self) -> list[int]:
        """The row of each step that this sequence passed through."""
        return [node.row for node in self.prefix.path()]


@dataclass(frozen=True)
class TokenSummary:
    """What is unknown is NaN or None."""

    raw_prob: float
    prob: float
    rank: int | None
    entropy: float  # of the model's own distribution, in nats
    survivors: int | None
    removed_mass: float  # the raw probability of the tokens that stages removed
    removed_by: str | None

    @classmethod
    def of(cls, d: Distribution, token_id: int) -> TokenSummary:
        return cls(
            raw_prob=d.raw.row.prob(token_id),
            prob=d.final.row.prob(token_id),
            rank=d.rank(token_id),
            entropy=d.raw.entropy,
            survivors=d.final.survivors,
            removed_mass=d.raw.row.mass_removed_in(d.final.row),
            removed_by=d.removed_by(token_id),
        )


@dataclass(frozen=True, eq=False)
class Step:
    """The raw logits and what was picked. Everything else is derived again on request."""

    plan: Plan
    prefixes: tuple[Prefix, ...]  # one per row
    samples: tuple[int, ...]  # each row's sample number
    stored: tuple[Row, ...]  # the raw logits
    # By place, the outputs that a replay would not give: users' stages, or all of a partial row's.
    effects: Mapping[int, tuple[Row, ...]]
    candidates: tuple[Candidate, ...]
    texts: Mapping[int, str]  # the new text of each sample that has some
    line: float | None = None  # the lowest sum that survived, in beam search
    pool: tuple[Sequence, ...] = ()  # the finished beams that are held, best first
    evicted: tuple[Sequence, ...] = ()  # those that this step pushed out, or did not let in
    summaries: dict[tuple[int, int], TokenSummary] = field(default_factory=dict)  # by row and id

    @property
    def index(self) -> int:
        return self.prefixes[0].position

    @property
    def text(self) -> str:
        """The first sample's new text, or the text on which all beams newly agree."""
        return self.texts.get(0, "")

    @property
    def token_ids(self) -> list[int]:
        """The token of each candidate that was not pruned."""
        return [c.token_id for c in self.candidates if c.fate != "pruned"]

    @property
    def token_id(self) -> int:
        return self.candidates[0].token_id

    @property
    def beams(self) -> tuple[Candidate, ...]:
        return self.candidates if self.plan.settings.has_beams else ()

    @property
    def logits(self) -> Tensor:
        """A copy of the raw logits, [rows, vocabulary], with NaN where they are unknown."""
        return torch.stack([row.scores() for row in self.stored])

    @property
    def approximate(self) -> bool:
        """Whether only its top logits are known: the trace was over budget, or a server's."""
        return not self.stored[0].is_whole

    @property
    def nbytes(self) -> int:
        return sum(row.nbytes for rows in (self.stored, *self.effects.values()) for row in rows)

    def distribution(self, row: int = 0, plan: Plan | None = None) -> Distribution:
        """Replay one row through the run's stages, or through those of another plan."""
        row = Number(whole=True)("row", row)
        if not -len(self.prefixes) <= row < len(self.prefixes):
            raise ValueError(f"Step {self.index} has {len(self.prefixes)} rows, so no row {row}.")
        plan = plan or self.plan
        effects = self.effects_under(plan, row)
        return evaluate(plan, self.prefixes[row], self.stored[row], effects, self.samples[row])

    def effects_under(self, plan: Plan, row: int) -> dict[int, Row]:
        """The recorded effects that still hold: nothing differs up to and including the stage."""
        own, held = self.plan, {}
        for place, (stage, other) in enumerate(zip(own.stages, plan.stages, strict=False)):
            seeded = isinstance(stage, Xtc) or (isinstance(stage, Custom) and stage.function)
            steered = isinstance(stage, Mirostat)  # by the sums that later stages leave too
            if stage != other or (seeded and plan.seed != own.seed):
                break
            if place in self.effects and not (steered and plan.stages != own.stages):
                held[place] = self.effects[place][row]
        return held

    def summary(self, row: int, token_id: int) -> TokenSummary:
        if (row, token_id) not in self.summaries:
            self.summaries[row, token_id] = TokenSummary.of(self.distribution(row), token_id)
        return self.summaries[row, token_id]

    def __repr__(self) -> str:
        return f"Step(index={self.index}, token_ids={self.token_ids}, text={self.text!r})"


def evaluate(
    plan: Plan, prefix: Prefix, logits: Row, effects: Mapping[int, Row], sample: int = 0
) -> Distribution:
    """One row through a plan. `effects` stand in for their stages."""
    history = plan.history((prefix,), logits.values, (sample,))
    if logits.is_whole:
        # Copies, because a distribution hands its tensors to the user.
        held = {place: row.scores()[None].clone() for place, row in effects.items()}
        scores = run_stages(plan.stages, logits.scores()[None].clone(), history, held)
        rows: list[Row] = [WholeRow(after[0]) for after in scores]
    else:
        rows = run_partial(plan.stages, logits, history, effects)
    return Distribution(plan.stages, rows, plan.vocabulary)
