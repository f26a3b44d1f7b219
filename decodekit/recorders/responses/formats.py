"""What a reply says, whichever server wrote it and whether or not it was streamed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from decodekit.backends.server.entries import Position, positions
from decodekit.checks import limits
from decodekit.checks.values import COUNT, expect, token_ids
from decodekit.checks.wording import shortened

LLAMA, VLLM, OLLAMA, OPENAI = "llama.cpp", "vllm", "ollama", "openai"
_CHAT_FIELDS = '"logprobs": true and "top_logprobs": 20'
_REASONS = {"length": "length", "limit": "length", "eos": "eos", "abort": "cancelled"}

Document = Mapping[str, Any]


@dataclass
class Choice:
    positions: list[Position] = field(default_factory=list)
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # if the server lists them apart
    finish_reason: str | None = None

    def extend(self, logprobs: Any, text: Any, ids: Any, reason: Any) -> None:
        if self.finish_reason and (logprobs or text):
            raise ValueError("it holds several replies. Pass one of them")
        self.positions += positions(logprobs)
        self.text += text or ""
        self.token_ids += token_ids("the reply", ids or ())
        if reason and reason != "none":
            self.finish_reason = _REASONS.get(reason, "stop")


@dataclass
class Reply:
    engine: str = OPENAI
    model_name: str = "An unnamed model"
    choices: dict[int, Choice] = field(default_factory=dict)
    asks_with: str = _CHAT_FIELDS  # the request's fields for log-probabilities
    # What the server says that it really ran.
    settings: Document | None = None
    prompt_ids: tuple[int, ...] = ()
    prompt_text: str | None = None
    prompt_length: int | None = None

    def choice(self, part: Document) -> Choice:
        return self.choices.setdefault(COUNT("A choice's index", part.get("index", 0)), Choice())


def read_reply(documents: Sequence[Document]) -> Reply:
    reply = Reply()
    for document in documents:
        if error := document.get("error"):
            message = error.get("message") if isinstance(error, Mapping) else error
            raise ValueError(f"The reply is an error: {shortened(str(message), 200)}")
        reader = next((read for keys, read in _READERS if keys <= document.keys()), None)
        if reader is None:
            raise ValueError(
                "This is no reply of OpenAI's chat or completions, llama-server or Ollama. Its "
                f"keys are {list(document)!r:.200}."
            )
        try:
            reader(reply, document)
        except ValueError as error:
            raise ValueError(f"Could not read the reply: {str(error).rstrip('.')}.") from None
        except KeyError as error:
            raise ValueError(f"Could not read the reply: a field {error} is missing.") from None
        except (TypeError, AttributeError, OverflowError) as error:
            raise ValueError(
                f"Could not read the reply: a field has another type ({error})."
            ) from None
        if isinstance(name := document.get("model"), str) and name:
            reply.model_name = shortened(name, 200)
    lengths = [len(choice.positions) for choice in reply.choices.values()]
    if not any(lengths):
        raise ValueError(
            f"The reply has no log-probabilities. Set {reply.asks_with} in the request."
        )
    limits.check("The number of tokens in a choice", max(lengths), limits.OPEN_ENDED_STEPS - 1)
    return reply


def _openai(reply: Reply, document: Document) -> None:
    expect(document["choices"], list, "a list of choices")
    for part in document["choices"]:
        message = part.get("message") or part.get("delta") or {}
        text = part.get("text", message.get("content"))
        reply.choice(part).extend(
            part.get("logprobs"), text, part.get("token_ids"), part.get("finish_reason")
        )
        if "text" in part:
            reply.asks_with = '"logprobs": 5 (or more)'
        if "stop_reason" in part:
            reply.engine = VLLM
        _prompt_ids(reply, part)
    if document.get("timings") or any(_has_ids(choice) for choice in reply.choices.values()):
        reply.engine = LLAMA
    _prompt_ids(reply, document)
    if count := (document.get("usage") or {}).get("prompt_tokens"):
        reply.prompt_length = COUNT("prompt_tokens", count)
    elif timings := document.get("timings"):  # a stream has no usage unless it is asked for
        reply.prompt_length = COUNT("prompt_n", timings["prompt_n"] + timings.get("cache_n", 0))


def _has_ids(choice: Choice) -> bool:
    """As only llama-server gives them: beside the token's own bytes."""
    return any(p.chosen.token_id is not None and p.chosen.piece for p in choice.positions[:1])


def _prompt_ids(reply: Reply, part: Document) -> None:
    if ids := token_ids("prompt_token_ids", part.get("prompt_token_ids") or ()):
        if reply.prompt_ids not in ((), ids):
            raise ValueError("it answers several prompts. Keep the choices of one")
        reply.prompt_ids = ids


def _llama(reply: Reply, document: Document) -> None:
    reply.engine, reply.asks_with = LLAMA, '"n_probs": 20 (or more)'
    reason = "length" if document.get("truncated") else document.get("stop_type")
    reply.choice(document).extend(
        document.get("completion_probabilities"),
        document.get("content"),
        document.get("tokens"),
        reason or document.get("stop"),
    )
    if settings := document.get("generation_settings"):
        expect(settings, Mapping, "generation_settings by name")
        reply.settings = settings
    if isinstance(prompt := document.get("prompt"), str):
        if reply.prompt_text not in (None, prompt):
            raise ValueError("it answers several prompts. Keep the results of one")
        reply.prompt_text = prompt
    if count := document.get("tokens_evaluated"):
        reply.prompt_length = COUNT("tokens_evaluated", count)


def _ollama(reply: Reply, document: Document) -> None:
    """Its prompt_eval_count can leave out cached tokens, so it says nothing of the prompt."""
    reply.engine = OLLAMA
    text = document.get("response") or (document.get("message") or {}).get("content")
    reason = document.get("done_reason") or document["done"]
    reply.choice(document).extend(document.get("logprobs"), text, (), reason)


_READERS = (
    ({"choices"}, _openai),
    ({"done"}, _ollama),
    ({"completion_probabilities"}, _llama),
    ({"content", "stop"}, _llama),
)
