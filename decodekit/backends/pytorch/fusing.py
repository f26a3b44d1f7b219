"""Decide when decodekit's own forward pass may replace a transformers model's."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_modules

from decodekit.backends.kv.store import Feed, KvStore, Pass
from decodekit.backends.kv.texts import by_tokens
from decodekit.backends.pytorch import positions, products
from decodekit.backends.pytorch.llama import Decoder
from decodekit.backends.pytorch.llama16 import DecodeStep16
from decodekit.backends.pytorch.passes import Passes
from decodekit.backends.pytorch.pooled import UnsupportedCache
from decodekit.models.base import KV_BYTES
from decodekit.tokens.prefix import Prefix, Prompt

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_PLAIN = ("Linear", "Embedding", "ModuleList", "SiLU", "SiLUActivation")
_LIBRARIES = ("torch.nn.", "transformers.", "kernels.")
_TOLERANCE = 1e-3  # between our float32 logits and transformers'
_16_BITS = (torch.bfloat16, torch.float16)

OwnPass = Decoder | DecodeStep16


class Fusion:
    """Holds our own pass, and builds it again after the user trains, edits or moves the model."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._stamp: object = None  # the model's weights and code; None while it cannot be fused
        self._built: tuple[object, OwnPass | None] = None, None  # a stamp, and its pass

    def follow(self, weights: object, lowered: bool) -> None:
        """`weights` changes whenever their values do. `lowered` is true under autocast or TF32."""
        self._stamp = None
        if not lowered and fits(self._generator):
            parts = self._generator.modules()
            code = [(id(p), type(p).forward, vars(p).get("variance_epsilon")) for p in parts]
            # An equal stamp is reused, so that each step can compare by identity.
            self._stamp = self._built[0] if self._built[0] == (weights, code) else (weights, code)

    @property
    def decoder(self) -> OwnPass | None:
        if self._stamp is None:
            return None
        if self._stamp is not self._built[0]:
            self._built = None, None  # frees the old copies of the weights first
            self._built = self._stamp, self._build()
        return self._built[1]

    @torch.inference_mode()
    def _build(self) -> OwnPass | None:
        """None unless it gives transformers' logits, which a new release may change."""
        generator, stock = self._generator, Passes(self._generator, None).pooled
        is_16_bit = generator.dtype in _16_BITS
        try:
            own = DecodeStep16(generator) if is_16_bit else Decoder(generator, self._packing)

            def run(feed: Feed) -> Tensor:
                return own(feed) if own.takes(feed) else stock(feed)

            ours, theirs = self._test_logits(run), self._test_logits(stock)
        except (AttributeError, RuntimeError, TypeError, UnsupportedCache):  # its layers differ
            return None
        tolerance = 0 if is_16_bit else _TOLERANCE
        return (
            own if ours.shape == theirs.shape and (ours - theirs).abs().max() <= tolerance else None
        )

    def _test_logits(self, run: Pass) -> Tensor:
        """The logits after a prompt of three tokens and two steps."""
        size = self._generator.model.embed_tokens.num_embeddings
        text = by_tokens(Prefix.root(Prompt(tuple(size * n // 6 for n in range(1, 6)))))
        store = KvStore()
        rows = [store.read([text.up_to(end)], 1, run, KV_BYTES, lambda: True) for end in (3, 4, 5)]
        return torch.cat(rows)

    @cached_property
    def _packing(self) -> products.Packing:
        nbytes = sum(weight.nbytes for weight in self._generator.parameters())
        return products.best_packing(_weights(self._generator), nbytes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stamp": None, "_built": (None, None)}  # a copy packs its own weights


def fits(hf_model: Any) -> bool:
    """Whether it is a stock Llama-style model, on the CPU, with nothing attached."""
    config, modules = hf_model.config, list(hf_model.modules())
    source = f"transformers.models.{config.model_type}.modeling_{config.model_type}"
    weights = list({p: None for m in modules for p in m._parameters.values() if p is not None})
    return (
        config.model_type in _MODEL_TYPES
        and not (torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)
        and all(_is_stock(module, source) for module in modules)
        and config._attn_implementation in ("sdpa", "eager")
        and not getattr(config, "sliding_window", None)
        and getattr(config, "is_causal", True)
        and config.num_hidden_layers == len(hf_model.model.layers)
        and not positions.varying_ropes(hf_model.model.rotary_emb)
        and (
            products.can_copy(weights)
            or (products.stored_as(weights) in _16_BITS and config._attn_implementation == "sdpa")
        )
    )


def _is_stock(module: Any, source: str) -> bool:
    kind = type(module)
    # transformers leaves its own hooks in place once hidden states have been asked for.
    code = [kind, kind.forward, *module._forward_hooks.values()]
    return (
        (kind.__name__ in _PLAIN or kind.__module__ == source)
        and all(getattr(part, "__module__", "").startswith(_LIBRARIES) for part in code)
        and not (module._forward_pre_hooks or "forward" in vars(module))
    )


def _weights(generator: Any) -> Iterator[Tensor]:
    """Each layer's matrices, concatenated as the fused decoder uses them."""
    for layer in generator.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for parts in (
            (attention.q_proj, attention.k_proj, attention.v_proj),
            (attention.o_proj,),
            (mlp.gate_proj, mlp.up_proj),
            (mlp.down_proj,),
        ):
            yield torch.cat([part.weight for part in parts])
