"""The prompt as the boxes hold it: a list of turns, of which plain text is the last."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from typing import Any, NamedTuple

from decodekit.engines.ollama import write_prompt
from decodekit.models.prompts import normalise_prompt
from decodekit.tokens.prefix import Prompt
from decodekit.tokens.vocabulary import Vocabulary

Turn = Mapping[str, Any]  # a chat message as it was given, with any parts or tool calls


class ExactTokens(NamedTuple):
    """A prompt that came as tokens, which need not survive a trip through their text."""

    prompt: Prompt | list[int]
    written: Any  # what the boxes hold for them; None for ids that have not been spelled yet
    encoder: tuple[Any, ...] = ()  # the model and the settings that made them


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...] = ({"role": "user", "content": ""},)  # never empty
    chat: bool = False  # if not, only the last turn's text is sent, and the others wait
    template: str = ""  # a Modelfile's, in place of the model's own
    tokens: ExactTokens | None = None

    @cached_property
    def written(self) -> Any:
        """The messages, or the text."""
        if self.chat:
            return [dict(turn) for turn in self.turns]
        came_as_ids = self.tokens and self.tokens.written is None
        is_unspelled = came_as_ids and self.turns[-1].get("content") is None
        return None if is_unspelled else text_of(self.turns[-1])

    @property
    def exact(self) -> ExactTokens | None:
        """The tokens that it came as, while the boxes still hold just what those stand for."""
        tokens = self.tokens
        return (
            tokens if tokens and tokens.written == self.written and not self.own_template else None
        )

    @property
    def own_template(self) -> str:
        return self.template if self.chat else ""

    @property
    def given(self) -> Any:
        """The text, messages or ids that a call would pass."""
        prompt = self.exact.prompt if self.exact else self.written
        if isinstance(prompt, Prompt):
            prompt = prompt.given or prompt.input_ids
        return prompt if isinstance(prompt, str) else list(prompt)

    @cached_property
    def digest(self) -> str:
        """The same for equal prompts, in any process."""
        return blake2b(ascii((self.given, self.own_template)).encode(), digest_size=6).hexdigest()

    @property
    def system(self) -> Turn | None:
        return self.turns[0] if self.turns[1:] and self.turns[0]["role"] == "system" else None

    def through_template(self) -> str:
        if any(turn.get("tool_calls") for turn in self.turns):
            raise ValueError("Tool calls need the model's own template. Empty the template's box.")
        return write_prompt(self.template, [(turn["role"], text_of(turn)) for turn in self.turns])

    def spelled(self, vocabulary: Vocabulary | None) -> Conversation:
        """The same prompt, with text in its box if it came as ids."""
        if self.written is not None or not (self.tokens and vocabulary):
            return self
        prompt = self.tokens.prompt
        ids = prompt.input_ids if isinstance(prompt, Prompt) else prompt
        text = vocabulary.decode([i for i in ids if 0 <= i < vocabulary.size])
        return replace(self.with_text(-1, text), tokens=self.tokens._replace(written=text))

    def with_prompt(self, prompt: Any, encoder: tuple[Any, ...] = ()) -> Conversation:
        """Messages replace all the turns. Text or ids replace the last, and the others wait."""
        is_encoded = isinstance(prompt, Prompt)
        given = prompt.given if is_encoded else normalise_prompt(prompt)
        if given and isinstance(given[0], Mapping):
            new = replace(self, turns=tuple(given), chat=True, tokens=None)
            written: Any = new.written
        else:
            written = given if isinstance(given, str) else None
            last = {"role": "user", "content": written}
            new = replace(self, turns=(*self.turns[:-1], last), chat=False, tokens=None)
        if is_encoded:
            return replace(new, tokens=ExactTokens(prompt, written, encoder))
        return replace(new, tokens=ExactTokens(given, None)) if written is None else new

    def with_text(self, place: int, text: str) -> Conversation:
        turn = self.turns[place]
        content = turn.get("content")
        if not isinstance(content, list):
            return self._with_turn(place, {**turn, "content": text})
        # An image, or any other part that has no box, stays.
        others = [part for part in content if "text" not in part]
        parts = [*others, {"type": "text", "text": text}]
        return self._with_turn(place, {**turn, "content": parts})

    def with_role(self, place: int, role: str) -> Conversation:
        return self._with_turn(place, {**self.turns[place], "role": role})

    def with_system(self, text: str) -> Conversation:
        if self.system:
            return self.with_text(0, text) if text else self.without(0)
        opening = [{"role": "system", "content": text}] if text else []
        return replace(self, turns=(*opening, *self.turns))

    def with_examples(self, turns: Sequence[Turn]) -> Conversation:
        """These turns come first, after the system message, unless they already do."""
        at = int(self.system is not None)
        if list(self.turns[at : at + len(turns)]) == list(turns):
            return self
        return replace(self, turns=(*self.turns[:at], *turns, *self.turns[at:]))

    def with_new_turn(self) -> Conversation:
        role = "assistant" if self.turns[-1]["role"] == "user" else "user"
        return replace(self, turns=(*self.turns, {"role": role, "content": ""}))

    def with_reply(self, reply: str) -> Conversation:
        """Plain text goes on from the reply. A chat gets it as a turn, and then an empty one."""
        last = self.turns[-1]
        if not self.chat:
            return self.with_text(-1, text_of(last) + reply)
        is_begun = last["role"] == "assistant" and not last.get("tool_calls")
        if is_begun:
            return self.with_text(-1, text_of(last) + reply).with_new_turn()
        answered = (*self.turns, {"role": "assistant", "content": reply})
        return replace(self, turns=answered).with_new_turn()

    def without(self, place: int) -> Conversation:
        turns = list(self.turns)
        del turns[place]
        return replace(self, turns=tuple(turns) or Conversation.turns)

    def _with_turn(self, place: int, turn: Turn) -> Conversation:
        turns = list(self.turns)
        turns[place] = turn
        return replace(self, turns=tuple(turns))


def text_of(turn: Turn | None) -> str:
    content = (turn or {}).get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(str(part.get("text", "")) for part in content)
