"""Turn text, chat messages or ids into tokens that a model can start from."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from decodekit.checks import limits, values
from decodekit.checks.values import Number, check_ids, plain
from decodekit.checks.wording import warn
from decodekit.models.base import Model
from decodekit.tokens.prefix import Prompt
from decodekit.tokens.vocabulary import Vocabulary


def encode_prompt(
    model: Model,
    prompt: Any,
    max_input_length: int | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> Prompt:
    """A `Prompt` passes through, so that a trace can be run again on the very same tokens."""
    dropped = 0
    if isinstance(prompt, Prompt):
        given, ids, dropped = prompt.given, list(prompt.input_ids), prompt.dropped
    else:
        given = normalise_prompt(prompt)
        ids = _tokens(model.vocabulary, given, template_kwargs)
    if not ids:
        if model.generation_config.get("bos_token_id") is None:
            raise ValueError("The prompt is empty, and the model has no BOS token to start from.")
        ids = [model.generation_config["bos_token_id"]]
    check_ids("the prompt", ids, model.vocab_size)
    if max_input_length and len(ids) > max_input_length:
        dropped, ids = dropped + len(ids) - max_input_length, ids[-max_input_length:]
    if model.context_length and len(ids) > model.context_length:
        raise ValueError(
            f"The prompt has {len(ids):,} tokens, but the model's context holds "
            f"{model.context_length:,}. Shorten it, or set max_input_length to keep its end."
        )
    limits.check("The number of prompt tokens", len(ids), limits.PROMPT_TOKENS)
    if model.decoder_start_id is None:
        zero_types = isinstance(prompt, Prompt) and prompt.zero_token_types
        return Prompt(tuple(ids), (), given, dropped, zero_token_types=zero_types)
    return Prompt((model.decoder_start_id,), tuple(ids), given, dropped)


def encode_continuation(vocabulary: Vocabulary, prompt: Prompt, continuation: Any) -> list[int]:
    if isinstance(continuation, str):
        ids = _tokens_after(vocabulary, prompt, continuation)
        lost = vocabulary.unknown_id
        if lost is not None and lost in ids and vocabulary.piece(lost) not in continuation.encode():
            warn(f"Part of the text has no token, so it is read as {vocabulary.label(lost)}.")
    else:
        ids = id_list("the continuation", continuation)
    check_ids("the continuation", ids, vocabulary.size)
    if not ids:
        raise ValueError("The continuation is empty.")
    return ids


def prompt_list(prompts: Any) -> list[Any]:
    """Several prompts: any collection of them, or a tokenizer's output for a batch."""
    if _is_encoding(prompts):
        return _unpadded(prompts)
    # A mapping or a table would be iterated by its keys, which are texts too.
    is_table = isinstance(prompts, Mapping) or hasattr(prompts, "columns")
    if is_table or isinstance(prompts, str) or not isinstance(prompts, Iterable):
        kind = type(prompts).__name__
        raise ValueError(f"Expected a list of prompts, not {kind}. For one prompt, use generate.")
    return list(values.several("prompts", prompts))


def id_list(name: str, value: Any) -> list[int]:
    items = _unpadded(value) if _is_encoding(value) else plain(value)
    if not isinstance(items, list | tuple | range):
        raise ValueError(f"Expected token ids as {name}, not {type(value).__name__}.")
    values.bounded(name, items)
    if len(items) == 1 and isinstance(items[0], list):  # a tokenizer's [1, length] tensor
        items = items[0]
    if items and isinstance(items[0], list):
        raise ValueError(f"Expected one row of ids as {name}. Use generate_batch for several.")
    limits.check(f"The length of {name}", len(items), limits.PROMPT_CHARACTERS)
    whole = Number(whole=True)
    return [i if type(i) is int else whole(f"A token id in {name}", i) for i in items]


def _is_encoding(value: Any) -> bool:
    return isinstance(value, Mapping) and "input_ids" in value


def _unpadded(encoding: Mapping[str, Any]) -> list[list[int]]:
    """The rows of a tokenizer's output, without their padding."""
    rows, masks = plain(encoding["input_ids"]), plain(encoding.get("attention_mask"))
    if not rows or not isinstance(rows[0], list):
        rows, masks = [rows], masks and [masks]
    if not masks:
        return list(rows)
    pairs = (zip(row, mask, strict=True) for row, mask in zip(rows, masks, strict=True))
    return [[token_id for token_id, real in row if real] for row in pairs]


def _tokens_after(vocabulary: Vocabulary, prompt: Prompt, text: str) -> list[int]:
    limits.check("The number of characters in the text", len(text), limits.PROMPT_CHARACTERS)
    return vocabulary.encode(text, False) if prompt.source else vocabulary.encode_inside(text)


def normalise_prompt(prompt: Any) -> Any:
    if isinstance(prompt, str):
        return prompt
    if _is_encoding(prompt) or isinstance(prompt, range):
        return id_list("the prompt", prompt)
    if isinstance(prompt, Mapping):
        raise ValueError("The prompt is one mapping. A chat is a list of messages.")
    items = plain(prompt)
    if not isinstance(items, list | tuple):
        raise ValueError(f"A prompt is text, chat messages or ids, not {type(prompt).__name__}.")
    if any(isinstance(item, str) for item in items):
        raise ValueError("The prompt is a list of texts. Use generate_batch for several prompts.")
    if not any(isinstance(item, Mapping) for item in items):
        return id_list("the prompt", items)
    return [_message(item) for item in items]


def _message(item: Any) -> dict[str, Any]:
    if not (isinstance(item, Mapping) and "role" in item and {"content", "tool_calls"} & set(item)):
        raise ValueError('Each chat message needs a "role" and a "content", or "tool_calls".')
    content = item.get("content")
    parts = isinstance(content, list) and all(isinstance(part, Mapping) for part in content)
    if not (parts or isinstance(content, str | None)):
        raise ValueError(
            'The "content" of a chat message must be text, or a list of parts such as '
            '{"type": "text", "text": "Hello"}.'
        )
    return deepcopy(dict(item))  # the caller may go on to edit the conversation


def _tokens(
    vocabulary: Vocabulary, given: Any, template_kwargs: Mapping[str, Any] | None
) -> list[int]:
    chat = not isinstance(given, str) and given and isinstance(given[0], dict)
    if not chat and not isinstance(given, str):
        return list(given)
    text = str(given)
    limits.check("The number of characters in the prompt", len(text), limits.PROMPT_CHARACTERS)
    values.text("the prompt", text)
    return vocabulary.encode_chat(given, template_kwargs) if chat else vocabulary.encode(given)
