"""A server with OpenAI's /v1/completions, such as vLLM."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from decodekit.backends.server.client import Client, ServerError
from decodekit.backends.server.entries import Entry, Position, ids_by_piece, positions
from decodekit.backends.server.model import ServerModel
from decodekit.backends.server.vocabulary import VllmVocabulary, server_vocabulary
from decodekit.checks.values import Number
from decodekit.config.presets import PRESETS
from decodekit.results.partial_row import PartialRow

# Some servers report the distribution that they draw from, so nothing may change it.
_NEUTRAL = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
_VLLM = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "return_tokens_as_token_ids": True}
_USUAL_LIMITS = (20, 5)  # the most `logprobs` that servers commonly allow


class CompletionsModel(ServerModel):
    def __init__(self, client: Client, card: Mapping[str, Any], tokenizer: Any) -> None:
        vllm = "max_model_len" in card and card.get("owned_by") != "sglang"
        with client.expecting("the model's sizes"):
            meta = card.get("meta") or {}
            context = card.get("max_model_len") or meta.get("n_ctx")
            context = context and Number(2, whole=True)("The context length", context)
        size, files = _read_configs(tokenizer)
        size = meta.get("n_vocab") or size
        vocabulary = server_vocabulary(tokenizer, size)  # which also checks the size
        if vllm:
            vocabulary = VllmVocabulary(tokenizer, size, client, card["id"])
        config = {key: files[key] for key in PRESETS["vllm"].config_keys if vllm and key in files}
        for name in ("bos_token_id", "eos_token_id"):
            config[name] = files.get(name, getattr(tokenizer, name))
        super().__init__(client, card["id"], vocabulary, config, context)
        self._body: dict[str, Any] = (
            _NEUTRAL | (_VLLM if vllm else {}) | {"model": card["id"], "max_tokens": 1}
        )
        if card.get("owned_by") == "llamacpp":
            # It fails if it draws part of a character, so a bias makes it draw a letter.
            # The log-probabilities that it reports are from before the bias.
            letter = vocabulary.encode("a", special_tokens=False)[-1]
            self._body["logit_bias"] = {str(letter): 100}
        self._by_piece: dict[bytes | None, int | None] = {}

    def top(self, ids: Sequence[int], entries: int, afresh: bool = False) -> PartialRow:
        found = self._positions(ids, entries)
        with self.client.expecting("log-probabilities"):
            position = found[0]
            entries = min(entries, self.most_entries)
            ranked = sorted(e.logprob for e in position.top if not math.isnan(e.logprob))
            ceiling = ranked[-entries] if len(ranked) >= entries else position.ceiling
            # The token that it drew is left out, so that the row does not depend on the draw.
            top = [entry for entry in position.top if entry.logprob >= ceiling]
            self._check_pieces(top[:8])
            return Position(top[0], top, ceiling).row(self.vocab_size, self._id)

    def _positions(self, ids: Sequence[int], entries: int) -> list[Position]:
        while True:
            entries = min(entries, self.most_entries)
            body = self._body | {"prompt": list(ids), "logprobs": entries}
            try:
                reply = self.client.call("/v1/completions", body)
                break
            except ServerError as error:
                stated = re.findall(r"max allowed: (\d+)", str(error))
                lower = [n for n in (*map(int, stated), *_USUAL_LIMITS) if 0 < n < entries]
                if not (error.status in (400, 422) and "logprobs" in str(error) and lower):
                    raise
                self.most_entries = lower[0]
        with self.client.expecting("log-probabilities"):
            return positions(reply["choices"][0].get("logprobs"))

    def _check_pieces(self, entries: Sequence[Entry]) -> None:
        for token_id, piece, _ in entries:
            named = piece and token_id is not None and token_id < self.vocab_size
            if named and self.vocabulary.piece(token_id or 0) != piece:
                raise self.client.error(f"has another token {token_id} than the tokenizer given.")

    def _id(self, entry: Entry) -> int | None:
        if entry.token_id is not None:
            return entry.token_id if entry.token_id < self.vocab_size else None
        if not self._by_piece:
            self._by_piece = ids_by_piece(self.vocabulary)
        return self._by_piece.get(entry.piece)


def _read_configs(tokenizer: Any) -> tuple[int, dict[str, Any]]:
    """The output layer's size and the generation config, from the files beside the tokenizer's."""
    from transformers import AutoConfig, GenerationConfig

    size, config, name = len(tokenizer), {}, tokenizer.name_or_path
    with suppress(OSError, ValueError, AttributeError):
        found = AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False)
        size = max(size, found.get_text_config().vocab_size)
    with suppress(OSError, ValueError):
        config = GenerationConfig.from_pretrained(name, local_files_only=True).to_diff_dict()
    return size, config
