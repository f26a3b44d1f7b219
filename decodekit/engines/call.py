"""A trace's call, to be written as Python code. Text only enters that code as a literal."""

import json
import math
from ast import literal_eval
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from decodekit.engines.weights import Location, ModelFiles
from decodekit.stages.own.custom import Custom
from decodekit.stages.own.frozen import Frozen
from decodekit.stages.own.numbers import arguments_of, parameters_of
from decodekit.trace import Trace


class Expression(str):
    """A string that `literal` writes as code, without quotes."""

    __repr__ = str.__str__


def literal(value: Any) -> str:
    """Python source for a plain value."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    return "-1e999" if value == -math.inf else repr(value)


def stage_code(stage: Custom) -> Expression | None:
    """The function's name, or the constructor's call, if that gives the same stage."""
    function = stage.function
    if not isinstance(function, Frozen):
        name = getattr(function, "__qualname__", "")
        return Expression(name) if name.isidentifier() else None
    arguments = arguments_of(function)
    if arguments is None or not stage.class_name.isidentifier():
        return None
    usual = parameters_of(function.kind)
    try:
        given = {n: v for n, v in arguments.items() if n != "from_step" or v != usual[n].default}
        written = {name: literal(value) for name, value in given.items()}
        list(map(literal_eval, written.values()))
    except (ValueError, SyntaxError):  # such as a tensor or a tokenizer
        return None
    return Expression(f"{stage.class_name}({', '.join(f'{n}={v}' for n, v in written.items())})")


def as_written(name: str, value: Any) -> Any:
    """A stored setting, in the form in which users pass it."""
    if name == "json_schema" and value:
        return json.loads(value)
    if name == "stages":
        return list(filter(None, map(stage_code, value)))
    return dict(value) if name == "logit_bias" else value


def inline(at: Location, **more: Any) -> str:
    """The arguments of a `from_pretrained` call, on one line."""
    keywords = (f"{name}={literal(value)}" for name, value in (at.options | more).items())
    return ", ".join([literal(at.name), *keywords])


def lines(arguments: Mapping[str, Any], form: str = "{}={}") -> str:
    """A call's keyword arguments, or a dict's items, one per line."""
    return "".join(f"    {form.format(k, literal(value))},\n" for k, value in arguments.items())


@dataclass
class CodeCall:
    trace: Trace
    files: ModelFiles
    values: dict[str, Any]  # by decodekit's names
    notes: list[str] = field(default_factory=list)
    fork_is_output: bool = False  # the engine counts the fork's tokens as generated

    @property
    def fork(self) -> list[int]:
        return list(self.trace.settings.forced_token_ids[: self.trace.plan.max_steps])

    @property
    def input_length(self) -> int:
        """The tokens that the engine is given: the prompt's and the fork's."""
        return len(self.trace.prompt.ids) + len(self.fork)

    @property
    def text(self) -> str | None:
        """The prompt as a literal, unless only its ids say exactly what it was."""
        prompt = self.trace.prompt
        exact = isinstance(prompt.given, str) and prompt.given and not prompt.dropped
        return literal(prompt.given) if exact else None

    @property
    def ids(self) -> str:
        """The prompt's ids, and then the fork's."""
        return literal(self.trace.prompt_ids) + f" + {self.fork}" * bool(self.fork)

    @property
    def fork_text(self) -> str:
        """Code that puts the fork's text in front of the engine's."""
        return f"{literal(self.trace.vocabulary.decode(self.fork))} + " * bool(self.fork)

    @property
    def chat_arguments(self) -> dict[str, Any]:
        """The fields of a chat request."""
        messages, options = self.chat or ((), {})
        return {"messages": messages} | ({"chat_template_kwargs": options} if options else {})

    @property
    def chat_comment(self) -> str:
        """For a chat that is passed as ids, since the engine's template might write others."""
        if not (chat := self.chat) or self.unencoded_chat:
            return ""
        options = f", with {literal(chat[1])}" * bool(chat[1])
        return f"# The prompt's ids are this chat{options}: {literal(chat[0])}\n"

    def encoding(self) -> str:
        """Lines that load `tokenizer`, and leave the prompt's ids in `prompt`."""
        start = f"tokenizer = AutoTokenizer.from_pretrained({inline(self.files.tokenizer)})\n"
        if self.text:
            return f"{start}prompt = tokenizer.encode({self.text})\n"
        if rendered := self._template_call():
            return f"{start}prompt = tokenizer.apply_chat_template(\n{rendered})\n"
        return f"{start}{self.chat_comment}prompt = {self.trace.prompt_ids}\n"

    def ban_by_bias(self, ids: tuple[int, ...]) -> None:
        banned = dict(self.values["logit_bias"]) | dict.fromkeys(ids, -math.inf)
        self.values["logit_bias"] = tuple(sorted(banned.items()))

    def count_min_length_as_new(self) -> None:
        """For an engine whose only minimum counts new tokens."""
        least = max(self.values["min_new_tokens"], self.values["min_length"] - self.input_length)
        self.values |= {
            "min_length": 0,
            "min_new_tokens": min(least, self.values["max_new_tokens"]),
        }

    @property
    def unencoded_chat(self) -> bool:
        """A logged request may have a chat, whose ids only the engine can find."""
        return bool(self.chat and not self.trace.prompt_ids)

    @property
    def chat(self) -> tuple[Any, dict[str, Any]] | None:
        """The messages, and the template's arguments."""
        prompt, options = self.trace.prompt, self.trace.settings.chat_template_kwargs
        return (prompt.given, dict(options or {})) if prompt.is_chat else None

    def _template_call(self) -> str | None:
        """The arguments of `apply_chat_template`, if it gives exactly the prompt's ids."""
        chat, tokenizer = self.chat, getattr(self.trace.vocabulary, "tokenizer", None)
        if not chat:
            return None
        messages, options = chat
        for ending in ("add_generation_prompt", "continue_final_message"):
            arguments = {ending: True, **options, "return_dict": False}
            try:
                ids = tokenizer and tokenizer.apply_chat_template(messages, **arguments)
            except (TemplateError, TypeError, ValueError):
                continue
            if self.unencoded_chat or ids == self.trace.prompt_ids:
                return f"    {literal(messages)},\n    **{literal(arguments)},\n"
        return None
