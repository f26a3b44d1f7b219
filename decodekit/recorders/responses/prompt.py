"""The prompt of a logged reply, as far as the reply and the request show it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from decodekit.checks.values import check_ids
from decodekit.config.settings import Settings
from decodekit.loop import prepare
from decodekit.models.base import Model
from decodekit.models.prompts import normalise_prompt
from decodekit.recorders.responses.formats import OLLAMA, Reply
from decodekit.tokens.prefix import Prompt


def read_prompt(
    reply: Reply, request: Mapping[str, Any], model: Model | None, size: int | None
) -> tuple[Prompt, int | None, list[str]]:
    """The prompt, the server's count of its tokens where only that is known, and notes.

    The prompt has no ids if they are unknown. Made-up ids come with no `size`.
    """
    given = _given(reply, request)
    listed = reply.prompt_ids or (given if given and type(given[0]) is int else ())
    if listed and size:
        check_ids("the prompt", listed, size)
        return Prompt(tuple(listed), given=given or list(listed)), None, []
    count = reply.prompt_length
    counted = [f"The server read {count:,} prompt tokens, and did not list them."] if count else []
    if not (model and given):
        lacking = (
            "request= and model=" if not (given or model) else "request=" if model else "model="
        )
        unknown = f"The prompt's tokens are unknown without {lacking}."
        return Prompt((), given=given), count or None, [" ".join([*counted, unknown])]
    _, prompt = prepare(model, given, _template_settings(request))
    if reply.prompt_text:  # what it really read, with any BOS spelled out
        ids = model.vocabulary.encode(reply.prompt_text, special_tokens=False)
        if count in (None, len(ids)):
            return replace(prompt, ids=tuple(ids)), None, []
    how = f"The model's own tokenizer and template give {len(prompt.ids):,}, which stand in."
    return (
        prompt,
        count or None,
        [" ".join([*counted, how]) if counted else "The prompt is as the model encodes it."],
    )


def _given(reply: Reply, request: Mapping[str, Any]) -> Any:
    prompt = request.get("messages") or request.get("prompt") or reply.prompt_text or ()
    if reply.engine == OLLAMA and isinstance(prompt, str) and not request.get("raw"):
        turns = (("system", request.get("system")), ("user", prompt))  # it applies the template
        prompt = [{"role": role, "content": text} for role, text in turns if text]
    if isinstance(prompt, list) and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError("The request has several prompts. Keep one, and its choices.")
        prompt = prompt[0]
    return normalise_prompt(prompt)


def _template_settings(request: Mapping[str, Any]) -> Settings:
    arguments = request.get("chat_template_kwargs") or {}
    if not isinstance(arguments, Mapping):
        raise ValueError("chat_template_kwargs in the request must be a mapping.")
    arguments = {**arguments, **({"tools": request["tools"]} if request.get("tools") else {})}
    return Settings(chat_template_kwargs=arguments or None)
