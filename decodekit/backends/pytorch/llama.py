"""A Llama-style decoder's float32 pass, in four matmuls and a few small operations per layer.

transformers takes seven matmuls and some sixty operations, each on CPU caches that the last matmul
has just flushed. On a small model they cost more than reading the weights does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from decodekit.backends.kv.store import Feed
from decodekit.backends.pytorch.attention import Attention
from decodekit.backends.pytorch.products import Packing, product


class Decoder:
    """It copies most weights, so it is valid only while they are unchanged."""

    def __init__(self, generator: Any, packing: Packing) -> None:
        model, head = generator.model, generator.lm_head
        self._embed, self._rope, self._norm = model.embed_tokens, model.rotary_emb, model.norm
        self._layers = [_Layer(layer, packing) for layer in model.layers]
        self._head = product(head.weight, head.bias, packing)

    def takes(self, feed: Feed) -> bool:
        return True

    def __call__(self, feed: Feed) -> Tensor:
        ids, positions = torch.tensor(feed.ids), torch.from_numpy(feed.positions)
        x = self._embed(ids).flatten(0, 1)  # [rows × new, hidden]
        cos, sin = self._rope(x, positions[:, feed.past :].clamp(min=0))
        half = self._layers[0].size // 2
        rotation = torch.complex(cos, sin)[:, :, None, :half]  # [rows, new, 1, size / 2]
        attention = Attention(feed.columns, positions)
        for layer in self._layers:
            x += layer.attend(x, rotation, attention)
            x += layer.feed_forward(x)
        return self._head(self._norm(x.view(*ids.shape, -1)[:, -feed.keep :]))


class _Layer:
    def __init__(self, layer: Any, packing: Packing) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        q, k, v, o = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
        self._attention, self.size = attention, attention.head_dim
        self.heads, self.kv_heads = len(q.weight) // self.size, len(k.weight) // self.size
        # RoPE rotates entry i of a head with entry i + size / 2. Side by side they are one complex
        # number, and queries and keys that are permuted alike keep their dot products.
        pairs = torch.arange(self.size).view(2, -1).T.flatten()
        order = torch.arange(len(q.weight) + 2 * len(k.weight)).view(-1, self.size)
        order[: -self.kv_heads] = order[: -self.kv_heads, pairs]
        self._qkv = _after_norm(layer.input_layernorm, [q, k, v], packing, order.flatten())
        self._out = product(o.weight, o.bias, packing)
        self._up = _after_norm(
            layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj], packing
        )
        self._down = product(mlp.down_proj.weight, mlp.down_proj.bias, packing)
        self._gains = None
        if hasattr(attention, "q_norm"):  # Qwen3 normalises each head's query and key
            norms = [attention.q_norm] * self.heads + [attention.k_norm] * self.kv_heads
            self._gains = torch.stack([norm.weight[pairs] for norm in norms]) * self.size**0.5
            self._root_epsilons = torch.stack([_root_epsilon(norm) for norm in norms])

    def attend(self, x: Tensor, rotation: Tensor, attention: Attention) -> Tensor:
        rows, new = rotation.shape[:2]
        qkv = self._qkv(x).view(rows, new, -1, self.size)
        qk = qkv.narrow(2, 0, self.heads + self.kv_heads)
        if self._gains is not None:
            qk.copy_(_normalised(qk, self._root_epsilons) * self._gains)
        qk.view(torch.complex64).mul_(rotation)
        queries, kv = qkv.split_with_sizes([self.heads, 2 * self.kv_heads], 2)
        mixed = attention(id(self), queries, kv, self._attention.scaling)
        return self._out(mixed.reshape(rows * new, -1))

    def feed_forward(self, x: Tensor) -> Tensor:
        gate, up = self._up(x).chunk(2, -1)
        return self._down(functional.silu(gate).mul_(up))


def _after_norm(
    norm: Any, layers: list[Any], packing: Packing, order: Tensor | slice = slice(None)
) -> Callable[[Tensor], Tensor]:
    """An RMS norm and then several linear layers, with its gains folded into their weights."""
    gains, root_epsilon = norm.weight * len(norm.weight) ** 0.5, _root_epsilon(norm)
    weight = torch.cat([layer.weight for layer in layers])[order].mul_(gains)
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])[order]
    multiply = product(weight, bias, packing)
    return lambda x: multiply(_normalised(x, root_epsilon))


def _root_epsilon(norm: Any) -> Tensor:
    """√(nε)"""
    return norm.weight.new_tensor([len(norm.weight) * norm.variance_epsilon]).sqrt()


def _normalised(x: Tensor, root_epsilon: Tensor) -> Tensor:
    """x ÷ √(Σx² + nε), which is an RMS norm but for its gains and a factor of √n."""
    return x / torch.linalg.vector_norm(x, 2, -1, True).hypot_(root_epsilon)
