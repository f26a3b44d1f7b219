"""Stages that keep the output within a JSON schema or a regular expression, on llguidance."""

from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from decodekit.stages.base import REMOVED, History, Stage
from decodekit.tokens.grammar import allowed_tokens
from decodekit.tokens.vocabulary import Vocabulary


@dataclass(frozen=True)
class Constraint(Stage):
    keeps_effect: ClassVar[bool] = True  # a saved trace has no tokenizer to work its masks out with
    eos_token_id: tuple[int, ...]
    vocabulary: Vocabulary = field(repr=False, compare=False)

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        rule = self.name, getattr(self, self.name), self.eos_token_id
        allowed = allowed_tokens(self.vocabulary, rule, history.prefixes)  # [rows, vocabulary]
        return scores.where(allowed.to(scores.device), REMOVED)


@dataclass(frozen=True)
class JsonSchema(Constraint):
    name, display_name = "json_schema", "schema"
    json_schema: str


@dataclass(frozen=True)
class Regex(Constraint):
    name = "regex"
    regex: str
