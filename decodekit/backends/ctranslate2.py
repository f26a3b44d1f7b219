"""A `ctranslate2.Generator` as a `Model`, so that its traces can be scored, compared and forked.

CTranslate2 keeps no state between calls, so each call reads its whole prefix again.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from decodekit.backends.tokenizer import TokenizerVocabulary
from decodekit.checks import limits
from decodekit.models.base import Model
from decodekit.tokens.prefix import Prefix

# generator -> {a checked tokenizer's size and three of its tokens: the model's vocabulary size}
_sizes: WeakKeyDictionary[Any, dict[tuple[Any, ...], int]] = WeakKeyDictionary()


def to_tensor(storage: Any) -> Tensor:
    """A float32 copy, on the CPU, of a `ctranslate2.StorageView`."""
    import ctranslate2

    on_host = storage.to(ctranslate2.DataType.float32).to_device(ctranslate2.Device.cpu)
    return torch.from_numpy(np.array(on_host))


class CTranslate2Model(Model):
    backend = "ctranslate2"

    def __init__(self, generator: Any, tokenizer: Any, check_free: Callable[[Any], None]) -> None:
        """`check_free` raises if a call to the generator would wait for ever."""
        self.generator, self.tokenizer, self._check_free = generator, tokenizer, check_free
        context = tokenizer.model_max_length  # huge where it is unknown
        super().__init__(
            tokenizer.name_or_path or "CTranslate2 model",
            TokenizerVocabulary(tokenizer, self._vocabulary_size()),
            {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id},
            context if context <= limits.PROMPT_TOKENS else None,
        )
        self.dtype = generator.compute_type
        self.precise = self.dtype == "float32"

    def forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        return torch.stack([self._logits(prefix.ids())[-keep:].clone() for prefix in prefixes])

    def tokens(self, ids: Sequence[int]) -> list[str]:
        """The tokens' strings, which is how CTranslate2 takes prompts and bans."""
        names = self.tokenizer.convert_ids_to_tokens(list(ids))
        if None in names:
            raise ValueError(f"The tokenizer has no token with id {ids[names.index(None)]}.")
        return list(names)

    def _logits(self, tokens: Sequence[int] | Sequence[str]) -> Tensor:
        """[length, vocabulary]"""
        self._check_free(self.generator)
        return to_tensor(self.generator.forward_batch([list(tokens)]))[0]

    def _vocabulary_size(self) -> int:
        """The width of the logits, which is the only place where CTranslate2 shows it.

        It takes a foreign token as unknown, so the tokenizer is checked too: the same tokens must
        give the same logits as strings and as ids.
        """
        count = len(self.tokenizer)
        ids = [count // 4, count // 2, 3 * count // 4]
        sample, sizes = (count, *self.tokens(ids)), _sizes.setdefault(self.generator, {})
        if sample not in sizes:
            by_name = self._logits(self.tokens(ids))
            size = by_name.shape[-1]
            if ids[-1] >= size or not torch.allclose(by_name, self._logits(ids), atol=1e-3):
                raise ValueError("The tokenizer is not the one that this model was converted with.")
            sizes[sample] = size
        return sizes[sample]
