"""Tokens as a server makes them: by its own tokenizer and chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from decodekit.backends.chat import chat_format, ending_options
from decodekit.backends.server.client import Client, ServerError
from decodekit.backends.tokenizer import TokenizerVocabulary
from decodekit.checks import values
from decodekit.checks.values import check_ids
from decodekit.tokens.conventions import Conventions
from decodekit.tokens.vocabulary import Vocabulary

_MAX_CACHED = 256  # texts and chats
_REQUEST_FIELDS = ("tools", "add_generation_prompt", "continue_final_message", "chat_template")
_SEPARATOR = "\n"  # between special tokens whose names are asked for together


class _CachedRequests:
    """Sends each tokenizer request only once, so that a cached run needs none."""

    def __init__(self, client: Client, served: str) -> None:
        self.client, self.served = client, served
        self._answers: dict[str, Any] = {}

    def __call__(self, path: str, field: str, kind: type, **body: Any) -> Any:
        key = json.dumps([path, body], default=dict)
        if (answer := self._answers.get(key)) is None:
            reply = self.client.call(path, json.loads(key)[1] | {"model": self.served})
            with self.client.expecting(field):
                answer = reply[field]
                values.expect(answer, kind, field)
            if len(self._answers) >= _MAX_CACHED:
                self._answers.clear()
            self._answers[key] = answer
        return answer

    def chat(self, path: str, field: str, kind: type, **body: Any) -> Any:
        try:
            return self(path, field, kind, **body)
        except TypeError as error:
            raise ValueError(f"The messages cannot be sent to a server: {error}.") from error
        except ServerError as error:
            if error.status not in (400, 500):
                raise
            raise ValueError(f"The chat template refused the messages. {error}") from None


class LlamaVocabulary(Vocabulary):
    def __init__(self, client: Client, served: str, size: int, has_chat_template: bool) -> None:
        super().__init__(size)
        self.has_chat_template, self._ask = has_chat_template, _CachedRequests(client, served)

    def set_pieces(self, pieces: list[bytes]) -> None:
        """Take the pieces from a reply, in which special tokens are empty."""
        special = [token_id for token_id, piece in enumerate(pieces) if not piece]
        gap = self.encode(_SEPARATOR, special_tokens=False)[-1]
        spaced = [token_id for i in special for token_id in (i, gap)]
        names = self._detokenize(spaced).split(pieces[gap].decode())[:-1]
        if len(names) != len(special):  # some name holds the separator
            names = [self._detokenize([token_id]) for token_id in special]
        for token_id, name in zip(special, names, strict=True):
            pieces[token_id] = name.encode()
        self._table, self.special_ids = pieces, frozenset(special)

    def read_conventions(self, ends: Sequence[int]) -> None:
        """Fetch now what `diagnose` needs, so that a trace can be made when the server is gone."""

        def joins(text: str) -> bool:
            return all(self.piece(i).strip() for i in self.encode(text, False)[1:])

        self.special_ids |= set(ends)  # started with --special, it spells them like any other
        template = _Template(self, [self.piece(i).decode(errors="replace") for i in ends])
        self._conventions = Conventions(
            tokenizer_size=self.size,
            space_joins_words=joins("a the"),
            space_joins_digits=joins("a 1"),
            has_template=self.has_chat_template,
            chat=chat_format(template, self.special_ids) if self.has_chat_template else None,
        )

    def conventions(self, generation_config: Mapping[str, Any]) -> Conventions:
        model = super().conventions(generation_config)
        return replace(self._conventions, model_eos_ids=model.model_eos_ids, bos_id=model.bos_id)

    def special_id(self, name: Any) -> int | None:
        return next((i for i in self.special_ids if self.piece(i) == str(name).encode()), None)

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        values.text("the text", text)
        ids = self._ask("/tokenize", "tokens", list, content=text, add_special=special_tokens)
        with self._ask.client.expecting("token ids"):
            check_ids("the server's reply", ids, self.size)
        return list(ids)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any] | None = None
    ) -> list[int]:
        if not self.has_chat_template:
            return super().encode_chat(messages)
        if {"chat_template", "continue_final_message"} & set(options or {}):
            raise ValueError(
                "llama-server uses the chat template that it was started with, and continues a "
                "last assistant message by itself."
            )
        # As the server does: its templates leave out a BOS that its tokenizer adds.
        return self.encode(self.render(messages, options))

    def render(
        self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any] | None
    ) -> str:
        return str(
            self._ask.chat("/apply-template", "prompt", str, **_chat_request(messages, options))
        )

    def _detokenize(self, ids: list[int]) -> str:
        return str(self._ask("/detokenize", "content", str, tokens=ids))


class _Template:
    """As much of a transformers tokenizer as `chat_format` calls."""

    def __init__(self, vocabulary: LlamaVocabulary, ends: Sequence[str]) -> None:
        self.vocabulary, self.ends = vocabulary, "|".join(map(re.escape, ends))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self.vocabulary.encode(text, add_special_tokens)

    def get_added_vocab(self) -> dict[str, int]:
        piece = self.vocabulary.piece
        return {piece(i).decode(errors="replace"): i for i in self.vocabulary.special_ids}

    def apply_chat_template(self, chat: list[Any], add_generation_prompt: bool, **_: Any) -> str:
        options, last = {"add_generation_prompt": add_generation_prompt}, chat[-1]
        if last["role"] != "assistant":
            return self.vocabulary.render(chat, options)
        # The server would leave this turn open, so its end is read from a longer chat.
        text = self.vocabulary.render([*chat, chat[0]], options)
        return str(
            re.findall(rf"(?s)^.*{re.escape(last['content'])}.*?(?:{self.ends})\s*", text)[0]
        )


class VllmVocabulary(TokenizerVocabulary):
    """The pieces are the local tokenizer's. Prompts are encoded by the server."""

    def __init__(self, tokenizer: Any, size: int, client: Client, served: str) -> None:
        super().__init__(tokenizer, size)
        self.has_chat_template, self._ask = True, _CachedRequests(client, served)

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        if not special_tokens:
            return super().encode(text, special_tokens)
        return list(self._ask("/tokenize", "tokens", list, prompt=values.text("the text", text)))

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any] | None = None
    ) -> list[int]:
        body = _chat_request(messages, ending_options(messages, options or {}))
        return list(self._ask.chat("/tokenize", "tokens", list, **body))


def _chat_request(
    messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """A template's arguments as a request has them: a few beside the messages, the rest apart."""
    rest = dict(options or {})
    beside = {name: rest.pop(name) for name in _REQUEST_FIELDS if name in rest}
    return {"messages": list(messages), **beside, "chat_template_kwargs": rest}


def server_vocabulary(tokenizer: Any, size: int) -> TokenizerVocabulary:
    if len(tokenizer) > size:
        raise ValueError(
            f"The tokenizer has {len(tokenizer):,} tokens, but the server's model has {size:,}."
        )
    return TokenizerVocabulary(tokenizer, size)
