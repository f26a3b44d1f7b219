"""What a reply says, whichever server wrote it. A stream's chunk is a reply too, until joined."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from decodekit.backends.server.entries import Position, positions
from decodekit.checks.values import token_ids

CHAT_FIELDS = '"logprobs": true and "top_logprobs": 20'
# The name of a request's form in `engines.reading.SOURCES` -> its engine, where the two differ.
_ENGINES = {"ollama-v1": "ollama", "openai-responses": "openai", "sglang-generate": "sglang"}


class Part(NamedTuple):
    """What one chunk adds to a choice. `logprobs` is parsed later: a log's table needs none."""

    text: str
    reasoning: str = ""
    logprobs: Any = None
    ids: Any = None  # if the server lists them separately
    line: int = 0
    time: str = ""


@dataclass(slots=True)
class Choice:
    parts: list[Part] = field(default_factory=list)
    calls: dict[Any, tuple[str, str]] = field(default_factory=dict)  # a tool's name and arguments
    finish_reason: str | None = None
    error: str = ""  # the server's message, or its own word for the filter

    @property
    def text(self) -> str:
        return without_surrogates("".join([part.text for part in self.parts]))

    @property
    def reasoning(self) -> str:
        return without_surrogates("".join([part.reasoning for part in self.parts]))

    @property
    def written(self) -> str:
        """The text, then each tool call as JSON. With neither, the reasoning in its usual tags."""
        lines = [self.text] if self.text else []
        for name, arguments in self.calls.values():
            lines.append(f'{{"name": {json.dumps(name)}, "arguments": {arguments or "{}"}}}')
        if not lines and self.reasoning:
            return f"<think>{self.reasoning}" + "</think>" * (self.finish_reason in ("stop", "eos"))
        return without_surrogates("\n".join(lines))

    @property
    def reason(self) -> str:
        """The finish reason as a trace has it."""
        return self.finish_reason or "unknown"

    @property
    def has_content(self) -> bool:
        return bool(self.parts or self.calls)

    def positions(self) -> list[Position]:
        return [position for part in self.parts for position in positions(part.logprobs)]

    def token_ids(self) -> list[int]:
        return [i for part in self.parts for i in token_ids("the reply", part.ids or ())]


@dataclass(slots=True)
class Reply:
    form: str = "openai"  # the key in `SOURCES` by whose rules its request is read
    choices: dict[int, Choice] = field(default_factory=dict)
    model_name: str | None = None
    logprobs_fields: str = CHAT_FIELDS  # what a request needs for log-probabilities
    # What the server says that it really ran.
    settings: Mapping[str, Any] | None = None
    prompt_ids: tuple[int, ...] = ()
    prompt_text: str | None = None
    prompt_length: int | None = None
    output_length: int | None = None
    # Its place in a stream.
    stream_id: str | None = None
    is_chunk: bool | None = False  # None if it could be a whole reply, or a stream's last chunk
    is_first_chunk: bool = False  # whether it can only be a stream's first chunk
    is_cumulative: bool = False  # whether it repeats all the earlier chunks

    @property
    def engine(self) -> str:
        return _ENGINES.get(self.form, self.form)

    @property
    def sorted_choices(self) -> list[Choice]:
        return [self.choices[index] for index in sorted(self.choices)]

    @property
    def is_finished(self) -> bool:
        return bool(self.choices) and all(c.finish_reason for c in self.choices.values())

    def is_continued_by(self, chunk: Reply) -> bool:
        if chunk.is_chunk is False:
            return False
        for index, new in chunk.choices.items():
            old = self.choices.get(index, Choice())
            ends_again = new.finish_reason and not chunk.stream_id
            if old.finish_reason and (new.has_content or ends_again or chunk.is_first_chunk):
                return False
            if old.has_content and chunk.is_first_chunk:
                return False
        return not (chunk.is_first_chunk and not chunk.choices and self.choices)

    def extend(self, chunk: Reply) -> None:
        for index, new in chunk.choices.items():
            if chunk.is_cumulative or index not in self.choices:
                self.choices[index] = new
                continue
            old = self.choices[index]
            old.parts += new.parts
            for key, (name, arguments) in new.calls.items():
                begun = old.calls.get(key, ("", ""))
                old.calls[key] = begun[0] or name, begun[1] + arguments
            old.finish_reason, old.error = old.finish_reason or new.finish_reason, new.error
        for name in ("prompt_ids", "prompt_text"):
            if len({getattr(self, name), getattr(chunk, name)} - {None, ()}) > 1:
                raise ValueError("it answers several prompts. Keep the choices of one")
        for name in _MERGED:
            setattr(self, name, getattr(chunk, name) or getattr(self, name))
        self.form = self.form if chunk.form == "openai" else chunk.form


_MERGED = ("model_name", "settings", "prompt_ids", "prompt_text", "prompt_length", "output_length")


def without_surrogates(text: str) -> str:
    """JSON can hold half of a surrogate pair, whose other half is in the next chunk or is lost."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
