"""A transformers model as a `Model`, with a KV state that follows the loop's rows."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.hooks import RemovableHandle
from transformers import cache_utils as caches
from transformers.modeling_outputs import BaseModelOutput

from decodekit.backends.alignment import Reuse, find_reuse, pad_left
from decodekit.backends.checkpoint import Checkpoint, read_dtype
from decodekit.backends.pytorch import casting, positions, weights, wrappers
from decodekit.backends.pytorch.facts import read_facts
from decodekit.backends.pytorch.past import Past
from decodekit.backends.pytorch.tuning import Tuning
from decodekit.backends.pytorch.twins import find_twins
from decodekit.backends.tokenizer import TokenizerVocabulary
from decodekit.models.base import Model
from decodekit.models.identity import Identity
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import Vocabulary

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # by version and architecture


@dataclass
class _HeldCache:
    prefixes: Sequence[Prefix]
    stepwise: bool  # whether it is one row, fed exactly as `generate` would have fed it
    width: int = 0  # columns in the cache, padding included, virtual tokens not
    cache: Any = None
    encoded: tuple[Tensor, Tensor] | None = None  # the encoder's output and its mask


class TorchModel(Model):
    backend = "torch"

    def __init__(
        self,
        hf_model: Any,
        tokenizer: Any = None,
        name: str | None = None,
        source: Checkpoint | None = None,  # if decodekit loaded it
    ) -> None:
        generator = wrappers.generator_in(hf_model)
        kind, config = type(generator).__name__, generator.config
        if not generator.can_generate() or generator.main_input_name != "input_ids":
            raise ValueError(f"{kind} does not generate text from token ids.")
        generation = hf_model.generation_config.to_diff_dict()
        start = generation.get("decoder_start_token_id", generation.get("bos_token_id"))
        if config.is_encoder_decoder and start is None:
            raise ValueError(f"{kind} has no decoder_start_token_id to begin decoding with.")
        super().__init__(
            name or config.name_or_path or kind,
            vocabulary_of(generator, tokenizer),
            generation,
            positions.context_length(config),
            start if config.is_encoder_decoder else None,
        )
        # decodekit's own code reads `module`. Users get it as `hf_model`, and may then change it.
        self.module, self.tokenizer, self.source = hf_model, tokenizer, source
        self.is_private = source is not None
        self._generator, self._peft = generator, wrappers.peft_in(hf_model)
        self._accepts = set(inspect.signature(generator.forward).parameters)
        self._cache_name = next((n for n in _CACHE_ARGUMENTS if n in self._accepts), None)
        # Padding would leak into a recurrent state, or shift positions that cannot be set.
        self._masks = "position_ids" in self._accepts and _attention_only(config)
        self._ropes = positions.varying_ropes(generator)
        self._rebuilds_after = positions.rebuilds_after(generator) if self._ropes else None
        self._virtual = 0
        self._tuning = Tuning(hf_model, allowed=bool(source and source.tune))
        self._weights, self._facts = weights.read_weights(hf_model), read_facts(hf_model, generator)
        self.cache.identity = self._identity()
        self._tuning.prepare()

    @property
    def hf_model(self) -> Any:
        self.is_private = False
        return self.module

    def identity(self) -> Identity:
        """Nobody can have changed a module that never left decodekit, so that is not read again."""
        if not self.is_private:
            self._weights = weights.read_weights(self.module)
            self._facts = read_facts(self.module, self._generator)
        return self._identity()

    def _identity(self) -> Identity:
        """This is also where the facts that follow from the weights are kept true."""
        found, generator = self._weights, self._generator
        attributes = "" if self.is_private else weights.read_attributes(self.module)
        self._device = weights.input_device(generator)
        lowered = weights.lowered(self._device)
        self._tuning.follow(found.digest, attributes, bool(lowered))
        stored = str(generator.dtype).removeprefix("torch.")
        self.dtype = lowered if lowered in ("float16", "bfloat16") else stored
        # A varying RoPE encodes a whole pass by its last position, and a batch by its longest row.
        self.precise = not (found.narrow or lowered or self._ropes)
        virtual = wrappers.virtual_tokens(self._peft)
        if self.context_length:
            self.context_length += self._virtual - virtual
        self._virtual = virtual
        pads = self.decoder_start_id is not None or self._masks
        self.batches_prompts = pads and not (virtual or self._ropes)
        self._hooks_made = RemovableHandle.next_id
        is_hooked = weights.runs_user_code(self.module)
        self.is_private &= not is_hooked  # a global hook is given every module
        digest = weights.digest((found.digest, lowered))
        return Identity(digest, self.dtype, None if is_hooked else attributes, self._facts)

    def can_run_in_background(self) -> bool:
        if self._hooks_made != RemovableHandle.next_id and not self.is_private:
            return False  # a hook may have come and gone while a pass was running
        # A pass switches off dropout, and sets RoPE or adapters, also under the model's owner.
        return not (self.module.training or self._ropes or wrappers.reads_whole_text(self._peft))

    def in_dtype(self, dtype: str) -> Model:
        precision = read_dtype(dtype)
        with self.cache.lock.claim():
            self.cache.refresh()
            found = self._weights
            if isinstance(precision, str):
                raise ValueError("A copy needs a definite dtype, not 'auto'.")
            if found.quantised or found.offloaded:
                kind = "quantised" if found.quantised else "offloaded"
                raise ValueError(f"The weights are {kind}, so they cannot be copied to {dtype}.")
            hf_model = casting.cast_copy(self.module, precision)
        copy = TorchModel(hf_model, self.tokenizer, self.name, self.source)
        copy.generation_config = dict(self.generation_config)
        copy.cache.max_bytes = self.cache.max_bytes
        return copy

    def can_rewind(self, prefix: Prefix) -> bool:
        state = self.kv_state
        reuse = self._reuse(state, [prefix], 1)
        return bool(state and reuse and self._is_next_step(state, [prefix], reuse))

    def forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        # The cache changes in place, so it is held again only after the pass has succeeded.
        state, self.kv_state = self.kv_state, None
        with _evaluating(self.module):
            decoder = self._tuning.decoder
            if state and isinstance(state.cache, Past) != bool(decoder):
                state = None
            if state and (reuse := self._reuse(state, prefixes, keep)):
                state.stepwise = self._is_next_step(state, prefixes, reuse)
                self._resume(state, reuse)
                feed = reuse.feed
            else:
                state = _HeldCache(
                    prefixes,
                    stepwise=len(prefixes) == 1 and self._starts_afresh(prefixes[0]),
                    cache=wrappers.learned_cache(self._peft, len(prefixes)),
                    encoded=self._encode(prefixes),
                )
                feed = pad_left([prefix.ids() for prefix in prefixes])
            state.prefixes, state.width = prefixes, state.width + len(feed[0])
            ids = torch.tensor(feed, device=self._device)
            if decoder:
                logits, state.cache = decoder(ids, self._places(state), state.cache, keep)
            else:
                logits, state.cache = self._pass(state, ids, keep)
        self.kv_state = state if isinstance(state.cache, caches.Cache | Past) else None
        return logits

    def _pass(self, state: _HeldCache, ids: Tensor, keep: int) -> tuple[Tensor, Any]:
        uncached = wrappers.reads_whole_text(self._peft)
        positions.rewind_ropes(self._ropes, self._device)
        module = self._peft if uncached else self._generator
        output = module(**self._inputs(state, ids, keep), return_dict=True)
        positions.rewind_ropes(self._ropes, self._device)
        return output.logits[:, -keep:], None if uncached else output.get(self._cache_name)

    def _starts_afresh(self, prefix: Prefix) -> bool:
        """Whether `generate` reads all of this prefix in one pass."""
        return prefix.position == 0 or prefix.length - 1 == self._rebuilds_after

    def _is_next_step(self, state: _HeldCache, prefixes: Sequence[Prefix], reuse: Reuse) -> bool:
        return (
            state.stepwise
            and len(prefixes) == len(reuse.feed[0]) == 1
            and prefixes[0].prompt.ids == state.prefixes[0].prompt.ids
            and not self._starts_afresh(prefixes[0])
        )

    def _reuse(
        self, state: _HeldCache | None, prefixes: Sequence[Prefix], keep: int
    ) -> Reuse | None:
        reuse = state and find_reuse(state.prefixes, prefixes, keep)
        return reuse if state and reuse and self._can_resume(state, prefixes, reuse) else None

    def _can_resume(self, state: _HeldCache, prefixes: Sequence[Prefix], reuse: Reuse) -> bool:
        if self._ropes and self._starts_afresh(prefixes[0]):
            return False
        # Keys from one side of a long RoPE's switch are of no use on the other.
        switch = self._rebuilds_after
        if switch and (state.prefixes[0].length > switch) != (prefixes[0].length > switch):
            return False
        # Padding for a longer row that has ended can push the others past the context.
        cache, width = state.cache, state.width - reuse.crop + len(reuse.feed[0])
        if self.context_length and width > self.context_length:
            return False
        if isinstance(cache, Past):
            return True
        if reuse.crop == 0 and len(reuse.feed[0]) == 1:
            is_reordered = reuse.rows != list(range(len(state.prefixes)))
            return not is_reordered or _is_stock(cache)
        # Sliding windows and recurrent states have forgotten what rewinding would need.
        own = cache.self_attention_cache if isinstance(cache, caches.EncoderDecoderCache) else cache
        return _is_plain(own)

    def _resume(self, state: _HeldCache, reuse: Reuse) -> None:
        if reuse.crop:
            state.cache.crop(-reuse.crop)
            state.width -= reuse.crop
        if reuse.rows != list(range(len(state.prefixes))):
            rows = torch.tensor(reuse.rows, device=self._device)
            state.cache.reorder_cache(rows)
            if state.encoded:
                state.encoded = state.encoded[0][rows], state.encoded[1][rows]

    def _encode(self, prefixes: Sequence[Prefix]) -> tuple[Tensor, Tensor] | None:
        if self.decoder_start_id is None:
            return None
        sources = [torch.tensor(p.prompt.source, device=self._device) for p in prefixes]
        mask = pad_sequence([torch.ones_like(source) for source in sources], batch_first=True)
        inputs = wrappers.first_inputs(self._peft, pad_sequence(sources, batch_first=True))
        if "inputs_embeds" in inputs:
            mask = torch.nn.functional.pad(mask, (self._virtual, 0), value=1)
        return self._generator.get_encoder()(**inputs, attention_mask=mask)[0], mask

    def _inputs(self, state: _HeldCache, ids: Tensor, keep: int) -> dict[str, Any]:
        inputs: dict[str, Any] = (
            {"logits_to_keep": keep} if "logits_to_keep" in self._accepts else {}
        )
        if self._cache_name:
            inputs |= {self._cache_name: state.cache, "use_cache": True}
        if state.encoded:
            hidden, mask = state.encoded
            encoder = {"encoder_outputs": BaseModelOutput(hidden), "attention_mask": mask}
            return inputs | encoder | {"decoder_input_ids": ids}
        is_first = state.width == ids.shape[1]
        inputs |= wrappers.first_inputs(self._peft if is_first else None, ids)
        new = inputs.get("inputs_embeds", ids).shape[1]
        places = self._places(state)
        if self._masks:  # even unpadded, or transformers warns on meeting its pad id
            inputs["attention_mask"] = (places >= 0).long()
        if state.prefixes[0].prompt.zero_token_types:
            inputs["token_type_ids"] = torch.zeros_like(ids)
        # Always given, or M-RoPE would add the offset of the last image that the model saw.
        if "position_ids" in self._accepts:
            inputs["position_ids"] = places[:, -new:].clamp(min=0)
        return inputs

    def _places(self, state: _HeldCache) -> Tensor:
        """[rows, columns]: each column's position in its row. Padding is negative."""
        padding = [[state.width - prefix.length] for prefix in state.prefixes]
        columns = torch.arange(self._virtual + state.width, device=self._device)
        return columns - columns.new_tensor(padding)


def vocabulary_of(generator: Any, tokenizer: Any) -> Vocabulary:
    stated = generator.config.get_text_config(decoder=True).vocab_size
    size = getattr(generator.get_output_embeddings(), "out_features", stated)
    if tokenizer is None:
        return Vocabulary(size)
    return TokenizerVocabulary(tokenizer, size, find_twins(generator, tokenizer))


def _is_stock(cache: Any) -> bool:
    """A model's own subclass may hold more state, which its base's methods would leave as it is."""
    return type(cache).__module__ == caches.__name__ or "reorder_cache" in vars(type(cache))


def _is_plain(cache: Any) -> bool:
    """Whether it holds just the keys and values of every position, and so can be cut short."""
    is_stock = type(cache).__module__ == caches.__name__
    return is_stock and all(type(layer) is caches.DynamicLayer for layer in cache.layers)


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
