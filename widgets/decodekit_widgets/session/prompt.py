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
    # The first and last messages as given. The boxes hold their text, but not parts or tool calls.
    opening: dict[str, Any] | None = None
    last: dict[str, Any] | None = None

    @classmethod
    def of(cls, prompt: Any, vocabulary: Vocabulary | None) -> PromptForm | None:
        """None for ids, until there is a vocabulary to read them with."""
        given: Any = prompt.given if isinstance(prompt, Prompt) else prompt
        if isinstance(given, str):
            return cls(given)
        if given and isinstance(given[0], dict):
            *turns, last = given
            opening = turns.pop(0) if turns and turns[0]["role"] == "system" else None
            return cls(_text(last), True, _text(opening), tuple(turns), opening, last)
        if vocabulary is None:
            return None
        ids = (prompt.source or prompt.ids) if isinstance(prompt, Prompt) else given
        return cls(vocabulary.decode([i for i in ids if 0 <= i < vocabulary.size]))

    @property
    def prompt(self) -> Any:
        if not self.chat:
            return self.text
        opening = [_edited(self.opening, "system", self.system)] if self.system else []
        return [*opening, *self.turns, _edited(self.last, "user", self.text)]


def _text(message: dict[str, Any] | None) -> str:
    content = (message or {}).get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))


def _edited(message: dict[str, Any] | None, role: str, text: str) -> dict[str, Any]:
    if message and _text(message) == text:
        return message
    return {"role": role, **(message or {}), "content": text}
