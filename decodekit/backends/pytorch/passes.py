"""Run one `Feed` through a transformers model."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as caches
from transformers.modeling_outputs import BaseModelOutput

from decodekit.backends.kv.store import Feed
from decodekit.backends.pytorch import encoder, positions, wrappers
from decodekit.backends.pytorch.pooled import CacheLayout, UnsupportedCache
from decodekit.backends.pytorch.unpooled import OwnCache

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # by version and architecture


class Passes:
    def __init__(self, generator: Any, peft: Any) -> None:
        self._generator, self._peft, self.layout = generator, peft, CacheLayout(generator)
        self._accepts = set(inspect.signature(generator.forward).parameters)
        self._cache_name = next((n for n in _CACHE_ARGUMENTS if n in self._accepts), None)
        self.has_encoder = bool(generator.config.is_encoder_decoder)
        self.ropes = positions.varying_ropes(generator)
        # Padding would leak into a recurrent state, or shift positions that cannot be set.
        self.can_pad = "position_ids" in self._accepts and self.layout.attends_only
        self.device = torch.device("cpu")  # of the inputs
        self.is_cache_supported = bool(self._cache_name)  # until a pass raises `UnsupportedCache`

    @property
    def can_pool(self) -> bool:
        has_more_state = self.layout.is_recurrent or wrappers.virtual_tokens(self._peft)
        needs_own = (self.has_encoder and has_more_state) or wrappers.reads_whole_text(self._peft)
        return self.is_cache_supported and self.layout.is_stock and not needs_own

    @property
    def virtual(self) -> int:
        """The number of PEFT's virtual tokens before a text's first token."""
        return 0 if self.has_encoder else wrappers.virtual_tokens(self._peft)

    def pooled(self, feed: Feed) -> Tensor:
        """A pass on the store's KV state."""
        cache = given = self.layout.cache_for(feed)
        rows, encoded = len(feed.texts), None
        if not feed.past and (learned := wrappers.learned_cache(self._peft, rows)):
            for at, layer in enumerate(learned.layers):
                cache.update(layer.keys, layer.values, at)
        if self.has_encoder:
            encoded, cross = (
                encoder.resume(feed.resumed)
                if len(feed.resumed) == rows
                else (self._encode(feed), caches.DynamicCache())
            )
            given = caches.EncoderDecoderCache(cache, cross)
        logits, returned = self._run(feed, given, encoded)
        if returned is not given:
            raise UnsupportedCache
        self.layout.check(cache, feed)
        if encoded and len(feed.resumed) < rows:
            feed.saved = encoder.checkpoints(encoded, given.cross_attention_cache)
        else:
            feed.saved = self.layout.checkpoints(cache, rows)
        return logits

    def unpooled(self, feed: Feed, own: OwnCache | None) -> tuple[Tensor, Any, Any]:
        """A pass on the model's own cache. Returns that too, and the encoder's output."""
        if own:
            cache, encoded = own.cache, own.encoded
        else:
            cache = wrappers.learned_cache(self._peft, len(feed.texts))
            encoded = self._encode(feed) if self.has_encoder else None
        return *self._run(feed, cache, encoded), encoded

    def _encode(self, feed: Feed) -> encoder.Encoded:
        sources = [text.prefix.prompt.source for text in feed.texts]
        return encoder.encode(self._generator, self._peft, sources, self.device)

    def _run(self, feed: Feed, cache: Any, encoded: encoder.Encoded | None) -> tuple[Tensor, Any]:
        inputs = self._inputs(feed, encoded)
        if self._cache_name:
            inputs |= {self._cache_name: cache, "use_cache": True}
        if "logits_to_keep" in self._accepts:
            inputs["logits_to_keep"] = feed.keep
        uncached = wrappers.reads_whole_text(self._peft)
        if uncached:
            inputs |= wrappers.alora_inputs(self._peft, [text.prefix for text in feed.texts])
        positions.rewind_ropes(self.ropes, self.device)
        output = (self._peft if uncached else self._generator)(**inputs, return_dict=True)
        positions.rewind_ropes(self.ropes, self.device)
        return output.logits[:, -feed.keep :], None if uncached else output.get(self._cache_name)

    def _inputs(self, feed: Feed, encoded: encoder.Encoded | None) -> dict[str, Any]:
        ids = torch.tensor(feed.ids, device=self.device)
        if encoded:
            output = BaseModelOutput(encoded.hidden)
            output.router_logits = None  # a mixture of experts passes its encoder's on
            return {
                "encoder_outputs": output,
                "attention_mask": encoded.mask,
                "decoder_input_ids": ids,
            }
        inputs = {"input_ids": ids}
        if not feed.past:
            ids = ids[:, self.virtual :]
            inputs = wrappers.first_inputs(self._peft, ids)
        new = inputs.get("inputs_embeds", ids).shape[1]
        token_positions = torch.from_numpy(feed.positions).to(self.device)
        if self.can_pad:  # even unpadded, or transformers warns on meeting its pad id
            inputs["attention_mask"] = (token_positions >= 0).long()
        if feed.texts[0].prefix.prompt.zero_token_types:
            inputs["token_type_ids"] = torch.zeros_like(ids)
        # Always given, or M-RoPE would add the offset of the last image that the model saw.
        if "position_ids" in self._accepts:
            inputs["position_ids"] = token_positions[:, -new:].clamp(min=0)
        return inputs
