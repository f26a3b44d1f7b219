"""A vocabulary backed by a transformers tokenizer."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from decodekit.checks import values
from decodekit.checks.values import check_ids
from decodekit.tokens.vocabulary import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class TokenizerVocabulary(Vocabulary):
    def __init__(self, tokenizer: Any, size: int) -> None:
        added = (i for i, token in tokenizer.added_tokens_decoder.items() if token.special)
        super().__init__(size, special_ids={*tokenizer.all_special_ids, *added})
        self.tokenizer = tokenizer
        self.has_chat_template = bool(tokenizer.chat_template)
        self.unknown_id = tokenizer.unk_token_id
        self._known = len(tokenizer)  # a model's output layer is often padded beyond this

    def decode(self, ids: Sequence[int]) -> str:
        check_ids("the text", ids, self.size)
        return self._decode([i for i in ids if i not in self.special_ids and i < self._known])

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        values.text("the text", text)
        return list(self.tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False))

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        if not self.has_chat_template:
            return super().encode_chat(messages)
        prefilled = messages[-1]["role"] == "assistant"
        try:
            text = self.tokenizer.apply_chat_template(
                [dict(message) for message in messages],
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
                tokenize=False,
            )
        except TemplateError as error:
            raise ValueError(f"The model's chat template refused the messages: {error}") from error
        return self.encode(text, special_tokens=False)  # the template has placed any BOS

    def piece(self, token_id: int) -> bytes:
        check_ids("the text", [token_id], self.size)
        if token_id >= self._known:
            return b""
        # Decoded after another token, because a leading space can be dropped at the start.
        anchor, anchor_text = self._anchor
        text = self._decode([*anchor, token_id]).removeprefix(anchor_text)
        if "\ufffd" not in text:
            return text.encode()
        token = self.tokenizer.convert_ids_to_tokens(token_id)
        if match := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        if all(character in self._byte_of for character in token):
            return bytes(self._byte_of[character] for character in token)
        return text.encode()

    def _decode(self, ids: list[int]) -> str:
        # Clean-up would rewrite text that a stream has already released.
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        ids = self.encode("a", special_tokens=False)
        return ids, self._decode(ids)

    @cached_property
    def _byte_of(self) -> dict[str, int]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        return {character: byte for byte, character in bytes_to_unicode().items()}
