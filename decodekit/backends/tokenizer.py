"""A vocabulary backed by a transformers tokenizer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from decodekit.backends import chat
from decodekit.checks import values
from decodekit.checks.values import check_ids
from decodekit.tokens.conventions import Conventions, Twins
from decodekit.tokens.vocabulary import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_MAX_CACHED_TEXTS, _MAX_CACHED_TOKENS = 2**14, 4


class TokenizerVocabulary(Vocabulary):
    def __init__(self, tokenizer: Any, size: int, twins: Twins | None = None) -> None:
        added = (i for i, token in tokenizer.added_tokens_decoder.items() if token.special)
        super().__init__(size, special_ids={*tokenizer.all_special_ids, *added})
        self.tokenizer, self._twins = tokenizer, twins
        self.has_chat_template = bool(tokenizer.chat_template)
        self.unknown_id = tokenizer.unk_token_id
        self._tokenizer_size = len(tokenizer)  # a model's output layer is often padded beyond this
        # A run decodes a few tokens at each step, and the next run decodes the same ones.
        self._decoded: dict[tuple[int, ...], str] = {}
        self._piece_cache: dict[int, bytes] = {}  # a view asks for the same few at every redraw

    def decode(self, ids: Sequence[int]) -> str:
        if (text := self._decoded.get(key := tuple(ids))) is None:
            check_ids("the text", ids, self.size)
            shown = [i for i in ids if i not in self.special_ids and i < self._tokenizer_size]
            text = self._decode(shown)
            if len(self._decoded) >= _MAX_CACHED_TEXTS:
                self._decoded.clear()
            if len(key) <= _MAX_CACHED_TOKENS:
                self._decoded[key] = text
        return text

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        values.text("the text", text)
        ids = list(self.tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False))
        if special_tokens and ids[:2] == [self.tokenizer.bos_token_id] * 2:
            # A text that brings its own BOS, as a rendered template does, needs no other.
            bare = self.encode(text, special_tokens=False)
            return ids[1:] if ids[1 : len(bare) + 1] == bare else ids
        return ids

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any] | None = None
    ) -> list[int]:
        options = options or {}
        if not self.has_chat_template and not options.get("chat_template"):
            return super().encode_chat(messages)
        text = chat.render(self.tokenizer, messages, options)
        return self.encode(text, special_tokens=False)  # the template has placed any BOS

    def conventions(self, generation_config: Mapping[str, Any]) -> Conventions:
        model, own = super().conventions(generation_config), self._conventions
        return replace(
            own,
            model_eos_ids=model.model_eos_ids,
            bos_id=model.bos_id if own.bos_id is None else own.bos_id,
            pad_id=model.pad_id if own.pad_id is None else own.pad_id,
        )

    @cached_property
    def _conventions(self) -> Conventions:
        tokenizer = self.tokenizer

        def joins(text: str) -> bool:
            """Whether its space is part of the next token."""
            return all(self._decode([i]).strip() for i in self.encode(text, False)[1:])

        return Conventions(
            bos_id=tokenizer.bos_token_id,
            pad_id=tokenizer.pad_token_id,
            tokenizer_size=self._tokenizer_size,
            tokenizer_eos_id=tokenizer.eos_token_id,
            space_joins_words=joins("a the"),
            space_joins_digits=joins("a 1"),
            has_template=self.has_chat_template,
            chat=chat.chat_format(tokenizer, self.special_ids) if self.has_chat_template else None,
            twins=self._twins,
        )

    def piece(self, token_id: int) -> bytes:
        check_ids("the text", [token_id], self.size)
        if token_id not in self._piece_cache:
            is_padding = token_id >= self._tokenizer_size
            self._piece_cache[token_id] = b"" if is_padding else self._piece(token_id)
        return self._piece_cache[token_id]

    def _piece(self, token_id: int) -> bytes:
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
