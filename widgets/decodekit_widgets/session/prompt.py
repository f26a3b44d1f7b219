"""A prompt as the boxes hold it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from decodekit.tokens.prefix import Prompt
from decodekit.tokens.vocabulary import Vocabulary


@dataclass(frozen=True)
class PromptForm:
    text: str  # all of it, or a chat's last message
    chat: bool = False
    system: str = ""
    turns: tuple[dict[str, Any], ...] = ()  # the messages in between, which have no box
    role: str = "user"  # of the last message

    @classmethod
    def of(cls, prompt: Any, vocabulary: Vocabulary | None) -> PromptForm | None:
        """None for ids, until there is a vocabulary to read them with."""
        given: Any = prompt.given if isinstance(prompt, Prompt) else prompt
        if isinstance(given, str):
            return cls(given)
        if given and isinstance(given[0], dict):
            *turns, last = given
            system = turns.pop(0)["content"] if turns and turns[0]["role"] == "system" else ""
            return cls(str(last["content"]), True, str(system), tuple(turns), last["role"])
        if vocabulary is None:
            return None
        ids = (prompt.source or prompt.ids) if isinstance(prompt, Prompt) else given
        return cls(vocabulary.decode([i for i in ids if 0 <= i < vocabulary.size]))

    @property
    def prompt(self) -> Any:
        if not self.chat:
            return self.text
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return [*opening, *self.turns, {"role": self.role, "content": self.text}]
