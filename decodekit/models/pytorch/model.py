"""A transformers model as a `Model`, with a KV state that follows the loop's rows."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import cache_utils as caches
from transformers.modeling_outputs import BaseModelOutput

from decodekit.models.alignment import Reuse, find_reuse, pad_left
from decodekit.models.base import Model
from decodekit.models.tokenizer import TokenizerVocabulary
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import Vocabulary

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # by version and architecture


@dataclass
class _HeldCache:
    prefixes: Sequence[Prefix]
    width: int = 0  # columns in the cache, padding included
    cache: Any = None
    encoded: tuple[Tensor, Tensor] | None = None  # the encoder's output and its mask


class TorchModel(Model):
    backend = "torch"

    def __init__(self, hf_model: Any, tokenizer: Any = None, name: str | None = None) -> None:
        kind, config = type(hf_model).__name__, hf_model.config
        if not hf_model.can_generate() or hf_model.main_input_name != "input_ids":
            raise ValueError(f"{kind} does not generate text from token ids.")
        text_config = config.get_text_config(decoder=True)
        size = getattr(hf_model.get_output_embeddings(), "out_features", text_config.vocab_size)
        generation = hf_model.generation_config.to_diff_dict()
        start = generation.get("decoder_start_token_id", generation.get("bos_token_id"))
        if config.is_encoder_decoder and start is None:
            raise ValueError(f"{kind} has no decoder_start_token_id to begin decoding with.")
        super().__init__(
            name or config.name_or_path or kind,
            Vocabulary(size) if tokenizer is None else TokenizerVocabulary(tokenizer, size),
            generation,
            getattr(text_config, "max_position_embeddings", None),
            start if config.is_encoder_decoder else None,
        )
        self.hf_model, self.tokenizer = hf_model, tokenizer
        self._accepts = set(inspect.signature(hf_model.forward).parameters)
        self._cache_name = next((n for n in _CACHE_ARGUMENTS if n in self._accepts), None)
        # Padding would leak into a recurrent state, or shift positions that cannot be set.
        self.batches_prompts = config.is_encoder_decoder or (
            "position_ids" in self._accepts and _attention_only(config)
        )
        self._state: _HeldCache | None = None

    def reset(self) -> None:
        self._state = None

    def forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        # The cache changes in place, so it is held again only after the pass has succeeded.
        state, self._state = self._state, None
        with _evaluating(self.hf_model):
            reuse = state and find_reuse(state.prefixes, prefixes, keep)
            if state and reuse and self._can_resume(state, reuse):
                self._resume(state, reuse)
                feed = reuse.feed
            else:
                state = _HeldCache(prefixes, encoded=self._encode(prefixes))
                feed = pad_left([prefix.ids() for prefix in prefixes])
            state.prefixes, state.width = prefixes, state.width + len(feed[0])
            output = self.hf_model(**self._inputs(state, feed, keep), return_dict=True)
        state.cache = output.get(self._cache_name)
        self._state = state if isinstance(state.cache, caches.Cache) else None
        return output.logits[:, -keep:]

    def _can_resume(self, state: _HeldCache, reuse: Reuse) -> bool:
        # Padding for a longer row that has ended can push the others past the context.
        cache, width = state.cache, state.width - reuse.crop + len(reuse.feed[0])
        if self.context_length and width > self.context_length:
            return False
        if reuse.crop == 0 and len(reuse.feed[0]) == 1:
            return True
        # Sliding windows and recurrent states have forgotten what rewinding would need.
        own = cache.self_attention_cache if isinstance(cache, caches.EncoderDecoderCache) else cache
        return all(type(layer) is caches.DynamicLayer for layer in own.layers)

    def _resume(self, state: _HeldCache, reuse: Reuse) -> None:
        if reuse.crop:
            state.cache.crop(-reuse.crop)
            state.width -= reuse.crop
        if reuse.rows != list(range(len(state.prefixes))):
            rows = torch.tensor(reuse.rows, device=self.hf_model.device)
            state.cache.reorder_cache(rows)
            if state.encoded:
                state.encoded = state.encoded[0][rows], state.encoded[1][rows]

    def _encode(self, prefixes: Sequence[Prefix]) -> tuple[Tensor, Tensor] | None:
        if self.decoder_start_id is None:
            return None
        sources = [torch.tensor(p.prompt.source, device=self.hf_model.device) for p in prefixes]
        mask = pad_sequence([torch.ones_like(source) for source in sources], batch_first=True)
        ids = pad_sequence(sources, batch_first=True)
        return self.hf_model.get_encoder()(input_ids=ids, attention_mask=mask)[0], mask

    def _inputs(self, state: _HeldCache, feed: list[tuple[int, ...]], keep: int) -> dict[str, Any]:
        ids = torch.tensor(feed, device=self.hf_model.device)
        inputs: dict[str, Any] = (
            {"logits_to_keep": keep} if "logits_to_keep" in self._accepts else {}
        )
        if self._cache_name:
            inputs |= {self._cache_name: state.cache, "use_cache": True}
        if state.encoded:
            hidden, mask = state.encoded
            encoder = {"encoder_outputs": BaseModelOutput(hidden), "attention_mask": mask}
            return inputs | encoder | {"decoder_input_ids": ids}
        padding = [[state.width - prefix.length] for prefix in state.prefixes]
        positions = torch.arange(state.width, device=ids.device) - ids.new_tensor(padding)
        if self.batches_prompts:  # even unpadded, or transformers warns on meeting its pad id
            inputs["attention_mask"] = (positions >= 0).long()
        if "position_ids" in self._accepts:
            inputs["position_ids"] = positions[:, -ids.shape[1] :].clamp(min=0)
        return inputs | {"input_ids": ids}


def _attention_only(config: Any) -> bool:
    layers = caches.DynamicCache(config=config).layers
    return all(
        type(layer) in (caches.DynamicLayer, caches.DynamicSlidingWindowLayer) for layer in layers
    )


@contextmanager
def _evaluating(hf_model: Any) -> Iterator[None]:
    """Dropout off for the pass, and a model in training mode put back as it was."""
    training = (
        [module for module in hf_model.modules() if module.training] if hf_model.training else []
    )
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
