"""A transformers model as a `Model`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from decodekit.backends.checkpoint import Checkpoint, read_dtype
from decodekit.backends.kv.store import Feed, KvStore
from decodekit.backends.kv.texts import Text, by_passes, by_tokens
from decodekit.backends.pytorch import casting, positions, weights, wrappers
from decodekit.backends.pytorch.facts import read_facts
from decodekit.backends.pytorch.passes import Passes
from decodekit.backends.pytorch.pooled import CacheLayout, UnsupportedCache
from decodekit.backends.pytorch.tuning import Tuning
from decodekit.backends.pytorch.twins import find_twins
from decodekit.backends.pytorch.unpooled import OwnCaches
from decodekit.backends.tokenizer import TokenizerVocabulary
from decodekit.models.base import Model
from decodekit.models.identity import Identity
from decodekit.tokens.prefix import Prefix, Prompt
from decodekit.tokens.vocabulary import Vocabulary

# Unsupported: their `generate` appends a mask token, or feeds all the ids along with the cache.
_OTHER_INPUTS = ("cpmant", "flaubert", "fsmt", "xlm", "xlnet")
_TRIAL_TOKENS, _TRIAL_ERROR = 12, 1e-4  # the error is a share of the largest logit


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
        if config.model_type in _OTHER_INPUTS:
            raise ValueError(f"{kind} is not supported: its `generate` builds inputs of its own.")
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
        self.is_private = source is not None  # whether only decodekit has ever held the module
        self._generator, self._peft = generator, wrappers.peft_in(hf_model)
        self._passes = Passes(generator, self._peft)
        self._ropes = self._passes.ropes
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
        """A private module cannot have changed, so its weights are not read again."""
        if not self.is_private:
            self._weights = weights.read_weights(self.module)
            self._facts = read_facts(self.module, self._generator)
        return self._identity()

    def _identity(self) -> Identity:
        """It also updates what depends on the weights: dtype, `precise`, context and tuning."""
        found, generator = self._weights, self._generator
        attributes = "" if self.is_private else weights.read_attributes(self.module)
        self._passes.device = weights.input_device(generator)
        lowered = weights.lowered(self._passes.device)
        self._tuning.follow(found.digest, attributes, bool(lowered))
        stored = str(generator.dtype).removeprefix("torch.")
        self.dtype = lowered if lowered in ("float16", "bfloat16") else stored
        # A varying RoPE encodes a whole pass by its last position, and a batch by its longest row.
        self.precise = not (found.low_precision or lowered or self._ropes)
        virtual = wrappers.virtual_tokens(self._peft)
        if self.context_length:
            self.context_length += self._virtual - virtual
        self._virtual = virtual
        pads = self._passes.has_encoder or self._passes.can_pad
        self.batches_prompts = pads and not (virtual or self._ropes)
        self._next_hook_id = RemovableHandle.next_id
        is_hooked = weights.runs_user_code(self.module)
        self.is_private &= not is_hooked  # a global hook is given every module
        digest = weights.digest((found.digest, lowered))
        return Identity(digest, self.dtype, None if is_hooked else attributes, self._facts)

    def can_run_in_background(self) -> bool:
        if self._next_hook_id != RemovableHandle.next_id and not self.is_private:
            return False  # a hook may have come and gone while a pass was running
        # A pass would switch off dropout, or set RoPE or adapters, while the owner uses the model.
        return not (self._is_training or self._ropes or wrappers.reads_whole_text(self._peft))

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
        copy.cache.max_bytes, copy.kv_bytes = self.cache.max_bytes, self.kv_bytes
        return copy

    def reset(self) -> None:
        super().reset()
        if not self.is_private:  # its config may have been given another window
            self._passes.layout = CacheLayout(self._generator)

    def lacks_past(self, prefix: Prefix) -> bool:
        return not self._is_prefill(prefix) and self._kv().lacks_past(self._text(prefix))

    def forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        texts = list(map(self._text, prefixes))
        if not self.precise and (keep > 1 or any(map(self.lacks_past, prefixes))):
            texts = [text.unshared() for text in texts]  # a run would round differently
        with _evaluating(self.module) if self._is_training else nullcontext():
            if isinstance(kv := self._kv(), OwnCaches):
                return self._on_own_cache(kv, texts, keep)
            try:
                return kv.read(texts, keep, self._pass, self.kv_bytes, self._can_chunk)
            except UnsupportedCache:
                self._passes.is_cache_supported = False
        return self.forward(prefixes, keep)

    @property
    def _is_training(self) -> bool:
        """Dropout can be on in some modules of a model that is itself in eval mode."""
        return bool(self.module.training or self._facts.dropout)

    def _kv(self) -> KvStore | OwnCaches:
        """The KV cache. Each kind of pass has its own layout, so a change of pass empties it."""
        pass_kind = self._tuning.decoder, self._passes.can_pool
        if self.kv_state is None or self.kv_state[0] != pass_kind:
            store = KvStore(self._passes.layout.is_recurrent, self._passes.has_encoder)
            self.kv_state = pass_kind, store if any(pass_kind) else OwnCaches()
        return self.kv_state[1]

    def _text(self, prefix: Prefix) -> Text:
        if self.precise:
            return by_tokens(prefix, self._passes.virtual)
        return by_passes(prefix, self._passes.virtual, self._is_prefill)

    def _is_prefill(self, prefix: Prefix) -> bool:
        """Whether `generate` feeds all of this prefix in one pass."""
        return prefix.position == 0 or prefix.length - 1 == self._rebuilds_after

    def _pass(self, feed: Feed) -> Tensor:
        if feed.is_later_chunk:
            self.cache.lock.yield_if_wanted()
        own = self._tuning.decoder
        return own(feed) if own and own.takes(feed) else self._passes.pooled(feed)

    def _on_own_cache(self, held: OwnCaches, texts: list[Text], keep: int) -> Tensor:
        own = held.take(texts) if keep == 1 else None
        past = max(len(text.ids) for text in texts) - 1 if own else 0
        logits, cache, encoded = self._passes.unpooled(Feed(texts, past, keep), own)
        held.keep(texts, cache, encoded)
        return logits

    def _can_chunk(self) -> bool:
        """Whether several tokens may follow cached ones. In 16 bits that changes the rounding."""
        return self.precise and (not self._passes.layout.is_recurrent or self._resumes_state)

    @cached_property
    def _resumes_state(self) -> bool:
        """Tested, because some recurrent layers use their state only when fed one token."""
        ids = tuple(self.vocab_size * n // (_TRIAL_TOKENS + 1) for n in range(1, _TRIAL_TOKENS + 1))
        text, half = self._text(Prefix.root(Prompt(ids))), _TRIAL_TOKENS // 2
        store, how = KvStore(is_recurrent=True), (self._passes.pooled, self.kv_bytes, lambda: True)
        whole = store.read([text.unshared()], half, *how)
        store.read([text.up_to(-half)], 1, *how)
        try:
            error = (store.read([text], half, *how) - whole).abs().max()
        except (RuntimeError, ValueError, IndexError):
            return False
        return bool(error <= _TRIAL_ERROR * whole.abs().max())


def vocabulary_of(generator: Any, tokenizer: Any) -> Vocabulary:
    stated = generator.config.get_text_config(decoder=True).vocab_size
    size = getattr(generator.get_output_embeddings(), "out_features", stated)
    if tokenizer is None:
        return Vocabulary(size)
    return TokenizerVocabulary(tokenizer, size, find_twins(generator, tokenizer))


@contextmanager
def _evaluating(hf_model: Any) -> Iterator[None]:
    """Dropout off for the pass, and a model in training mode put back as it was."""
    training = [module for module in hf_model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
