"""The data of a trace. `Trace` adds what needs the loop or the disk."""

from __future__ import annotations

from dataclasses import KW_ONLY, asdict, dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from decodekit.checks.values import Number
from decodekit.config.plan import Plan
from decodekit.config.settings import Settings
from decodekit.models.base import Model
from decodekit.models.identity import UNKNOWN_IDENTITY, Identity
from decodekit.results.drafts import DraftRound
from decodekit.results.step import Sequence, Step, TokenSummary
from decodekit.stages.base import Stage
from decodekit.tokens.conventions import Conventions
from decodekit.tokens.prefix import Prompt
from decodekit.tokens.vocabulary import Vocabulary

if TYPE_CHECKING:
    import pandas as pd


class PromptToken(NamedTuple):
    token_id: int
    label: str
    special: bool
    masked: bool  # hidden by the attention mask


@dataclass(frozen=True, eq=False, repr=False)
class TraceData:
    plan: Plan
    prompt: Prompt
    steps: tuple[Step, ...]
    sequences: tuple[Sequence, ...]  # samples in order; beams best first
    model_name: str
    engine: str = "decodekit"  # what picked the tokens
    notes: tuple[str, ...] = ()  # for people: what limits how far the trace can be trusted
    _: KW_ONLY
    identity: Identity = UNKNOWN_IDENTITY  # of the model that gave the logits
    conventions: Conventions = Conventions()  # noqa: RUF009
    # A "server" was asked for each row. A "reply" is one that a server had given to someone else.
    logits_from: Literal["model", "server", "reply"] = "model"
    served_name: str | None = None  # what that server called its model
    # The "engine" reported them. A text's were found under the "model", or are a mere "split".
    tokens_from: Literal["engine", "model", "split"] = "engine"
    # What a text or a reply can leave open:
    has_settings: bool = True
    has_vocabulary: bool = True  # if not, its size is assumed, and its ids may be made up
    prompt_count: int | None = None  # of the tokens that the server read, if it did not list them
    # For a recorded call: why its input cannot be given again, and which scores made it raise.
    unrepeatable: str | None = None
    failure: str | None = None
    draft_rounds: tuple[DraftRound, ...] = ()  # if it decoded speculatively
    model: Model | None = None  # not saved

    @property
    def dtype(self) -> str | None:
        """The model's, where it is known."""
        return self.identity.dtype

    @property
    def is_secondhand(self) -> bool:
        """Whether it was made from a text or a reply, and not while its engine ran."""
        return self.logits_from == "reply" or self.tokens_from != "engine"

    @property
    def text(self) -> str:
        return self.sequences[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.sequences[0].token_ids

    @property
    def finish_reason(self) -> str | None:
        return self.sequences[0].finish_reason

    @property
    def prompt_ids(self) -> list[int]:
        return list(self.prompt.input_ids)

    @property
    def settings(self) -> Settings:
        return self.plan.settings

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.plan.stages

    @property
    def vocabulary(self) -> Vocabulary:
        return self.plan.vocabulary

    @property
    def approximate_steps(self) -> list[int]:
        return [step.index for step in self.steps if step.approximate]

    def route(self, sequence: int = 0) -> list[tuple[Step, int, int]]:
        """The step, the row and the token at each position of a sequence."""
        count = len(self.sequences)
        last = self.sequences[Number(-count, count - 1, whole=True)("sequence", sequence)].prefix
        return [(self.steps[t], node.row, node.token_id) for t, node in enumerate(last.path())]

    def summaries(self, sequence: int = 0) -> list[TokenSummary]:
        """How likely each token of a sequence was, before and after the stages."""
        return [step.summary(row, token_id) for step, row, token_id in self.route(sequence)]

    def prompt_tokens(self) -> list[PromptToken]:
        """The prompt as the model met it, with its special tokens and any padding."""
        masked, vocabulary = dict(self.prompt.masked), self.vocabulary
        return [
            PromptToken(i, vocabulary.label(i), i in vocabulary.special_ids, position in masked)
            for position, i in enumerate(self.prompt.padded())
        ]

    def require_model(self, purpose: str) -> Model:
        if self.model is None and self.unrepeatable:
            raise ValueError(
                f"{purpose} is not possible. {self.unrepeatable}, and a trace holds only token "
                "ids. Change the original call, and record it again."
            )
        if self.model is None:
            raise ValueError(
                f"{purpose} needs the model, which this trace does not hold. Attach it with "
                f"trace.with_model(dk.load({self.model_name!r}))."
            )
        return self.model

    def to_frame(self) -> pd.DataFrame:
        """A row per generated token or, for beam search, per candidate."""
        import pandas as pd

        beams, rows = self.settings.has_beams, []
        for step in self.steps:
            for c in step.candidates:
                row = {"step": step.index}
                row |= {"parent": c.parent} if beams else {"sequence": step.samples[c.parent]}
                token = {"token_id": c.token_id, "token": self.vocabulary.label(c.token_id)}
                if beams:
                    more = {"raw_logprob": c.prefix.raw_logprob, "logprob": c.logprob, "sum": c.sum}
                    rows.append(row | token | more | {"fate": c.fate, "margin": c.margin})
                else:
                    summary = asdict(step.summary(c.parent, c.token_id))
                    more = {"logprob": c.prefix.raw_logprob, "approximate": step.approximate}
                    rows.append(row | token | more | summary)
        return pd.DataFrame(rows)

    def drafts(self) -> pd.DataFrame:
        """A row per token that a recorded call drafted. `step` is the place it was meant for."""
        import pandas as pd

        rows = [
            (number, r.step + i, token_id, self.vocabulary.label(token_id), i < r.accepted, *probs)
            for number, r in enumerate(self.draft_rounds)
            for i, (token_id, *probs) in enumerate(
                zip(r.token_ids, r.target_probs, r.draft_probs, strict=True)
            )
        ]
        columns = ["round", "step", "token_id", "token", "accepted", "target_prob", "draft_prob"]
        return pd.DataFrame(rows, columns=columns).astype({"accepted": bool})

    def __repr__(self) -> str:
        extra = f", dropped_prompt_tokens={self.prompt.dropped}" if self.prompt.dropped else ""
        if self.approximate_steps:
            extra += f", approximate_steps={len(self.approximate_steps)}"
        return (
            f"Trace(text={self.text!r}, steps={len(self.steps)}, "
            f"finish_reason={self.finish_reason!r}{extra})"
        )
