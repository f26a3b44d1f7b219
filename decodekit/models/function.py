"""A model made from a plain function, for lessons and tests."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from decodekit.checks import limits
from decodekit.checks.values import COUNT, Number, check_ids, logit_row, text, token_ids
from decodekit.models.base import Model
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import Vocabulary


class FunctionModel(Model):
    """`fn` maps a tuple of ids to the next token's logits, and must always give the same ones.

    `tokens` gives each id its text. Without it, token 7 reads " 7".
    """

    backend = "function"

    def __init__(
        self,
        fn: Callable[[tuple[int, ...]], Any],
        vocab_size: int,
        eos_token_id: int | Sequence[int] | None = None,
        *,
        bos_token_id: int | None = None,
        tokens: Sequence[str] | None = None,
        context_length: int | None = None,
        name: str | None = "function",
    ) -> None:
        if not callable(fn):
            raise ValueError(f"fn must be a function from ids to logits, not {type(fn).__name__}.")
        size = Number(1, limits.STEP_LOGITS, whole=True)("vocab_size", vocab_size)
        if tokens is not None and len(tokens) != size:
            raise ValueError(f"tokens has {len(tokens)} entries, but vocab_size is {size}.")
        if tokens is not None and not all(isinstance(token, str) for token in tokens):
            raise ValueError("tokens must hold one string for each id.")
        if bos_token_id is not None:
            bos_token_id = COUNT("bos_token_id", bos_token_id)
        if context_length is not None:
            context_length = Number(1, whole=True)("context_length", context_length)
        eos = () if eos_token_id is None else token_ids("eos_token_id", eos_token_id)
        special = eos if bos_token_id is None else (*eos, bos_token_id)
        check_ids("eos_token_id or bos_token_id", special, size)
        pieces = None if tokens is None else [text("tokens", token).encode() for token in tokens]
        config = {"eos_token_id": eos or None, "bos_token_id": bos_token_id}
        name = "function" if name is None else name
        super().__init__(name, Vocabulary(size, pieces, special), config, context_length)
        self.fn = fn

    def forward(self, prefixes: Sequence[Prefix], keep: int) -> Tensor:
        return torch.stack([self._along(prefix.ids(), keep) for prefix in prefixes])

    def _along(self, ids: tuple[int, ...], keep: int) -> Tensor:
        ends = range(len(ids) - keep + 1, len(ids) + 1)
        rows = [logit_row("The function's result", self.fn(ids[:end])) for end in ends]
        for row in rows:
            if row.shape != (self.vocab_size,):
                raise ValueError(
                    f"The function returned logits shaped {list(row.shape)}, but vocab_size is "
                    f"{self.vocab_size}."
                )
        return torch.stack(rows)
