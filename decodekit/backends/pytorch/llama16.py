"""A Llama-style decoder's 16-bit decode step, equal to transformers' bit for bit.

Every rounding shows in 16 bits, so no operations are fused. These are the same kernels on the
same weights, without the modules, masks and hooks around them, which take a third of the time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from decodekit.backends.kv.pool import Columns
from decodekit.backends.kv.store import Feed


class DecodeStep16:
    def __init__(self, generator: Any) -> None:
        model = generator.model
        self._embed, self._rope = model.embed_tokens, model.rotary_emb
        self._norm, self._head = _norm(model.norm), _linear(generator.lm_head)
        self._layers = [_Layer16(layer, index) for index, layer in enumerate(model.layers)]

    def takes(self, feed: Feed) -> bool:
        """One token of one row. For prompts and batches, the matmuls take most of the time."""
        return feed.columns.slots.shape == (1, feed.past + 1)

    def __call__(self, feed: Feed) -> Tensor:
        x = self._embed(torch.tensor(feed.ids[0]))  # [1, hidden]
        cos, sin = self._rope(x, torch.tensor([[feed.past]]))
        sin[..., : sin.shape[-1] // 2].neg_()  # the sign of transformers' rotate_half
        for layer in self._layers:
            x += layer.attend(x, cos, sin, feed.columns)
            x += layer.feed_forward(x)
        return self._head(self._norm(x))[None]


class _Layer16:
    def __init__(self, layer: Any, index: int) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._attention, self._names = attention, ((index, "keys"), (index, "values"))
        self._q, self._k, self._v, self._out = (
            _linear(getattr(attention, f"{name}_proj")) for name in "qkvo"
        )
        self._gate, self._up, self._down = map(_linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        self._attention_norm = _norm(layer.input_layernorm)
        self._mlp_norm = _norm(layer.post_attention_layernorm)
        self._head_norms = None
        if hasattr(attention, "q_norm"):
            self._head_norms = _norm(attention.q_norm), _norm(attention.k_norm)

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor, columns: Columns) -> Tensor:
        x, size, (keys, values) = self._attention_norm(x), self._attention.head_dim, self._names
        q, k = self._q(x).view(1, 1, -1, size), self._k(x).view(1, 1, -1, size)
        if self._head_norms:
            q, k = self._head_norms[0](q), self._head_norms[1](k)
        both = torch.cat([q, k], 2)
        both = both.roll(size // 2, -1).mul_(sin).add_(both.mul_(cos))
        q, k = both.split_with_sizes([q.shape[2], k.shape[2]], 2)
        columns.write(keys, k, columns.past)
        columns.write(values, self._v(x).view(k.shape), columns.past)
        held = (columns.by_head(name, 0, columns.width) for name in self._names)
        mixed, _ = sdpa_attention_forward(
            self._attention, q.view(1, -1, 1, size), *held, None, scaling=self._attention.scaling
        )
        return self._out(mixed.view(1, -1))

    def feed_forward(self, x: Tensor) -> Tensor:
        x = self._mlp_norm(x)
        return self._down(functional.silu(self._gate(x)).mul_(self._up(x)))


def _linear(layer: Any) -> Callable[[Tensor], Tensor]:
    weight, bias = layer.weight.T, layer.bias
    return (lambda x: x.mm(weight)) if bias is None else (lambda x: bias.addmm(x, weight))


def _norm(layer: Any) -> Callable[[Tensor], Tensor]:
    """In float32, because torch 2.6 would round epsilon to the input's 16 bits."""
    gains, epsilon = layer.weight, layer.variance_epsilon
    return lambda x: torch.rms_norm(x.float(), gains.shape, None, epsilon).to(x.dtype).mul_(gains)
