"""The prompt of a logged reply, as far as the reply and the request show it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from decodekit.checks.values import check_ids
from decodekit.config.settings import Settings
from decodekit.engines.hosted import snake_case
from decodekit.loop import prepare
from decodekit.models.base import Model
from decodekit.models.prompts import normalise_prompt
from decodekit.recorders.responses.reply import Reply, without_surrogates
from decodekit.tokens.prefix import Prompt

_TEMPLATE_KEYS = ("tools", "add_generation_prompt", "continue_final_message")
# By default these start a new assistant turn even if the last message is the assistant's.
_ADD_GENERATION_PROMPT = ("vllm", "sglang")


def read_prompt(
    reply: Reply, request: Mapping[str, Any], model: Model | None, size: int | None
) -> tuple[Prompt, int | None, list[str]]:
    """The prompt, the server's count of its tokens where only that is known, and notes.

    The prompt has no ids if they are unknown. `size`, the vocabulary's, is None if the reply's
    ids are made up, since the prompt's real ones would not fit them.
    """
    as_json = json.dumps(given_prompt(reply, request), ensure_ascii=False)
    given = normalise_prompt(json.loads(without_surrogates(as_json)))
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
    _, prompt = prepare(model, given, _template_settings(reply, request))
    # llama-server says what it really read, with any BOS spelled out.
    bare = reply.prompt_text or (request.get("add_special_tokens") is False and given)
    if isinstance(bare, str):
        ids = model.vocabulary.encode(bare, special_tokens=False)
        if count in (None, len(ids)):
            return replace(prompt, ids=tuple(ids)), None, []
    how = f"The model's own tokenizer and template give {len(prompt.ids):,}, which stand in."
    return (
        prompt,
        count or None,
        [" ".join([*counted, how]) if counted else "The prompt is as the model encodes it."],
    )


def given_prompt(reply: Reply, request: Mapping[str, Any]) -> Any:
    """Text, messages or ids. It is empty if it is unknown."""
    if reply.form == "gemini" and "contents" in request:
        return _gemini_chat(snake_case(request))
    if reply.form == "openai-responses":
        return _chat(request.get("instructions"), request.get("input"))
    keys = ("messages", "prompt", "input", "input_ids", "text")
    prompt = next(filter(None, map(request.get, keys)), reply.prompt_text or ())
    if reply.form == "ollama" and isinstance(prompt, str) and not request.get("raw"):
        return _chat(request.get("system"), prompt)  # it applies the template
    if isinstance(prompt, list) and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError("the request has several prompts. Keep one, and its choices")
        return prompt[0]
    return prompt


def _chat(system: Any, turns: Any) -> list[dict[str, Any]]:
    """Items that are no message, such as a tool's result, are left out."""
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns or []
    turns = [{"role": "system", "content": system}] * bool(system and turns) + turns
    return [{"role": t["role"], "content": _text(t.get("content"))} for t in turns if "role" in t]


def _gemini_chat(request: Mapping[str, Any]) -> list[dict[str, Any]]:
    contents = request["contents"]
    items = contents if isinstance(contents, list) else [contents]
    turns = [
        {"role": "assistant" if _is_model_turn(item) else "user", "content": _text(item)}
        for item in items
    ]
    return _chat(_text(request.get("system_instruction")), turns)


def _is_model_turn(item: Any) -> bool:
    return isinstance(item, Mapping) and item.get("role") == "model"


def _text(content: Any) -> str:
    if isinstance(content, Mapping):
        return _text(content.get("parts") or content.get("text"))
    return "".join(map(_text, content)) if isinstance(content, list) else str(content or "")


def _template_settings(reply: Reply, request: Mapping[str, Any]) -> Settings:
    arguments = request.get("chat_template_kwargs") or {}
    if not isinstance(arguments, Mapping):
        raise ValueError("chat_template_kwargs in the request must be a mapping")
    if reply.engine in _ADD_GENERATION_PROMPT and not request.get("continue_final_message"):
        arguments = {"add_generation_prompt": True, **arguments}
    stated = {key: request[key] for key in _TEMPLATE_KEYS if request.get(key) not in (None, [])}
    return Settings(chat_template_kwargs={**arguments, **stated} or None)
