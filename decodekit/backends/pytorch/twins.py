"""Whether a model was trained with a tokenizer, read from its embeddings with no forward pass.

"Twins" are tokens that differ only in a capital, such as " water" and " Water". Training gives them
similar embeddings. With the wrong tokenizer, their two ids have unrelated ones.
"""

from typing import Any

import torch
from torch.nn.functional import normalize

from decodekit.tokens.conventions import Twins

_SAMPLED_TOKENS, _MAX_PAIRS, _MIN_PAIRS = 600, 40, 20
# Random rows have a mean squared cosine of 1 ÷ width. Trained ones have this many times more.
_TRAINED = 1.5


def find_twins(generator: Any, tokenizer: Any) -> Twins | None:
    """None if the tokenizer has too few twins, or the weights are unreadable or untrained."""
    weight = getattr(generator.get_output_embeddings(), "weight", None)
    plain = type(weight) in (torch.Tensor, torch.nn.Parameter)
    if weight is None or not plain or weight.is_meta or not weight.is_floating_point():
        return None
    pairs = _pairs(tokenizer, min(len(weight), tokenizer.vocab_size)) if weight.ndim == 2 else []
    if len(pairs) < _MIN_PAIRS:
        return None
    rows = weight.detach()[torch.tensor(pairs, device=weight.device).T].cpu().double()
    a, b = normalize(rows, dim=-1)  # [pairs, width] each
    unrelated = (a @ b.T)[~torch.eye(len(pairs), dtype=torch.bool)]
    if not unrelated.square().mean() * weight.shape[1] > _TRAINED:
        return None
    a, b = normalize(rows - rows.mean(1, keepdim=True), dim=-1)
    return Twins(len(pairs), int(((a @ b.T).argmax(-1) == torch.arange(len(pairs))).sum()))


def _pairs(tokenizer: Any, size: int) -> list[tuple[int, int]]:
    # From all but the first tenth, where two tokenizers often agree on bytes and short pieces.
    ids = list(range(size // 10, size, max(size // _SAMPLED_TOKENS, 1)))
    pairs = []
    for token_id, token in zip(ids, tokenizer.convert_ids_to_tokens(ids), strict=True):
        word = (token or "").lstrip("Ġ▁")
        if len(word) > 3 and word.isalpha() and word.istitle():
            twin = tokenizer.convert_tokens_to_ids(token.removesuffix(word) + word.lower())
            if twin not in (None, tokenizer.unk_token_id) and twin < size:
                pairs.append((token_id, twin))
    return pairs[:_MAX_PAIRS]
