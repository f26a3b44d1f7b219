"""Render messages through a chat template, and find its turn markers by rendering probe texts."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from decodekit.checks.wording import warn
from decodekit.tokens.conventions import ChatFormat

Messages = Sequence[Mapping[str, Any]]
_FIRST, _REPLY, _SECOND = "FirstProbe", "ReplyProbe", "SecondProbe"
_NOT_VARIABLES = ("add_generation_prompt", "continue_final_message", "chat_template")


def ending_options(messages: Messages, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, with defaults for how the prompt ends.

    A last text from the assistant is continued. After any other message, a new reply is opened.
    """
    last = messages[-1]
    prefilled = last["role"] == "assistant" and last.get("content") is not None
    prefilled &= not (last.get("tool_calls") or options.get("add_generation_prompt"))
    prefilled = options.get("continue_final_message", prefilled)
    return {"add_generation_prompt": not prefilled, "continue_final_message": prefilled, **options}


def render(tokenizer: Any, messages: Messages, options: Mapping[str, Any]) -> str:
    arguments = ending_options(messages, options)
    try:
        text = _apply_adapting(tokenizer, messages, arguments)
    except (TemplateError, TypeError) as error:
        raise ValueError(f"The model's chat template refused the messages: {error}") from error
    source = str(options.get("chat_template") or tokenizer.chat_template)
    used = [*options, *(["tool_calls"] if any(m.get("tool_calls") for m in messages) else [])]
    for name in used:
        if name not in source and name not in _NOT_VARIABLES:
            warn(f"The chat template does not read {name}, so the model does not see it.")
    return text


def _apply_adapting(tokenizer: Any, messages: Messages, arguments: Mapping[str, Any]) -> str:
    """Render the messages, with content as strings or as lists of parts, as the template needs."""

    def shows(content: Any) -> bool:
        """Whether the template writes content of this form as text, and not as its repr."""
        probe = [{"role": "user", "content": content}]
        try:
            text = _apply(tokenizer, probe, **{**arguments, "continue_final_message": False})
        except (TemplateError, TypeError):
            return False
        return _FIRST in text and repr(_FIRST) not in text and f'"{_FIRST}"' not in text

    kinds = {type(message.get("content")) for message in messages}
    if list in kinds and not shows(_as_parts(_FIRST)):
        messages = [
            {**m, "content": _as_text(m["content"])} if _has(m, list) else m for m in messages
        ]
    elif str in kinds and not shows(_FIRST) and shows(_as_parts(_FIRST)):
        messages = [
            {**m, "content": _as_parts(m["content"])} if _has(m, str) else m for m in messages
        ]
    try:
        return _apply(tokenizer, messages, **arguments)
    except (TemplateError, TypeError):
        if type(None) not in kinds:
            raise
        filled = [{**m, "content": m.get("content") or ""} for m in messages]
        return _apply(tokenizer, filled, **arguments)


def _apply(tokenizer: Any, messages: Messages, **arguments: Any) -> str:
    chat = [dict(message) for message in messages]
    return str(tokenizer.apply_chat_template(chat, tokenize=False, **arguments))


def _has(message: Mapping[str, Any], kind: type) -> bool:
    return isinstance(message.get("content"), kind)


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _as_text(parts: Messages) -> str:
    for part in parts:
        if not isinstance(part.get("text"), str):
            kind = part.get("type")
            raise ValueError(f"The model's chat template takes only text, not a {kind!r} part.")
    return "".join(part["text"] for part in parts)


def chat_format(tokenizer: Any, special_ids: Container[int]) -> ChatFormat | None:
    """None if the template cannot render a plain conversation."""
    roles = zip(("user", "assistant", "user"), (_FIRST, _REPLY, _SECOND), strict=True)
    chat = [{"role": role, "content": content} for role, content in roles]
    try:
        closed, answered, whole, opened = (
            _apply_adapting(tokenizer, chat[:count], {"add_generation_prompt": opens})
            for count, opens in ((1, False), (2, False), (3, False), (1, True))
        )
    except Exception:  # a template is a program, and its failure must not stop a plain-text run
        return None
    if not all(probe in whole for probe in (_FIRST, _REPLY, _SECOND)):
        return None
    to_reply, _, rest = whole.partition(_FIRST)[2].partition(_REPLY)
    user_end = _turn_end(tokenizer, closed.partition(_FIRST)[2], to_reply)
    reply_end = _turn_end(tokenizer, answered.partition(_REPLY)[2], rest)
    between, asked = to_reply.removeprefix(user_end), opened.partition(_FIRST)[2]
    opener = asked.removeprefix(user_end) if asked.startswith(user_end) else ""
    # A template may ignore add_generation_prompt, though its replies do start after a header.
    if opened == closed and to_reply.startswith(user_end):
        opener = between if between.strip() else ""
    ends = (i for i in tokenizer.encode(reply_end, add_special_tokens=False) if i in special_ids)
    return ChatFormat(
        user_header=rest.partition(_SECOND)[0].removeprefix(reply_end),
        user_end=user_end,
        reply_header=between.strip() or to_reply.strip(),
        reply_end=reply_end,
        opener=opener,
        end_id=next(ends, None),
    )


def _turn_end(tokenizer: Any, at_the_end: str, in_the_middle: str) -> str:
    """The text that ends a turn, without the EOS that some templates add after the last one."""
    if in_the_middle.startswith(at_the_end):
        return at_the_end
    end, marks = at_the_end.rstrip(), tokenizer.get_added_vocab()
    return min((end.removesuffix(mark) for mark in marks), key=len, default=end)
