"""Models that the tests share."""

import json
import math
import random
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers as tf
from packaging.version import Version

import decodekit as dk

DATA = Path(__file__).parent / "data"
DISTILGPT2 = "distilbert/distilgpt2"
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEO = "EleutherAI/gpt-neo-125m"
FLAN = "google/flan-t5-small"

_IDS = {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SHAPE = _IDS | {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
_LLAMA = _SHAPE | {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY = {
    "gpt2": lambda: tf.GPT2Config(num_attention_heads=4, **_SHAPE),
    "neo": lambda: tf.GPTNeoConfig(
        **_IDS,
        hidden_size=32,
        num_layers=2,
        num_heads=4,
        attention_types=[[["global", "local"], 1]],
        window_size=4,
        initializer_range=0.3,
    ),
    "llama": lambda: tf.LlamaConfig(**_LLAMA),
    "qwen": lambda: tf.Qwen3Config(head_dim=8, **_LLAMA),
    "gemma": lambda: tf.Gemma2Config(head_dim=8, sliding_window=4, **_LLAMA),
    "mamba": lambda: tf.MambaConfig(state_size=4, **_SHAPE),
    "hybrid": lambda: tf.Lfm2Config(layer_types=["conv", "full_attention"], **_LLAMA),
    "t5": lambda: tf.T5Config(
        d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, decoder_start_token_id=0, **_IDS
    ),
}


def tiny(kind, dtype=torch.float32, seed=0):
    """A random-weight transformers model with 40 tokens: pad 0, BOS 1, EOS 2."""
    config = TINY[kind]()
    auto = tf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else tf.AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return auto.from_config(config, dtype=dtype).eval()


def is_older_than(version):
    return Version(tf.__version__) < Version(version)


def oracle_since(version, fault):
    """Marks a comparison with a `generate` that is wrong before this version of transformers."""
    reason = f"Before transformers {version}, {fault}."
    return pytest.mark.xfail(
        is_older_than(version), reason=reason, raises=AssertionError, strict=True
    )


needs_ensemble = pytest.mark.skipif(
    not hasattr(tf.GenerationConfig(), "assistant_ensemble_weight"),
    reason="This version of transformers has no assistant_ensemble_weight.",
)


def reference(hf_model, ids, **settings):
    """transformers' own output for one prompt: (new ids of each sequence, the whole output)."""
    inputs = torch.tensor([ids])
    output = hf_model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )
    rows = output.sequences[:, 1 if hf_model.config.is_encoder_decoder else len(ids) :].tolist()
    if "beam_indices" in output:
        lengths = (output.beam_indices >= 0).sum(1).tolist()
        rows = [row[:length] for row, length in zip(rows, lengths, strict=True)]
    return rows, output


def toy(size=12, eos=2, scale=1.5, salt=0, **options):
    """A model whose logits are random, but fixed for each prefix."""

    def logits(ids):
        rng = random.Random(repr((salt, ids)))
        return [rng.gauss(0, scale) for _ in range(size)]

    return dk.FunctionModel(logits, size, eos, **options)


def constant(logits, eos=None, **options):
    return dk.FunctionModel(lambda ids: logits, len(logits), eos, **options)


def tree(branches, size, eos=None):
    """A model given as {output so far: {token: probability}}, after a one-token prompt."""

    def logits(ids):
        probs = branches.get(ids[1:], {eos: 1.0})
        return [math.log(probs[i]) if i in probs else -math.inf for i in range(size)]

    return dk.FunctionModel(logits, size, eos)


def vectors(name):
    return json.loads((DATA / name).read_text())


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def pages_with_examples(pages):
    """As parameters. A page whose code names one of the hub models above needs a download."""
    params = []
    for page in filter(examples, pages):
        code = "".join(examples(page))
        downloads = any(name in code for name in (DISTILGPT2, GPT2, SMOL, NEO, FLAN))
        marks = [pytest.mark.download] if downloads else []
        params.append(pytest.param(page, id=page.name, marks=marks))
    return params


def run_examples(page):
    """Run a Markdown page's Python blocks in order, in one namespace."""
    from decodekit_widgets import Viewer

    needs = {"backends.md": ["onnxscript", "ctranslate2"], "constraints.md": ["llguidance"]}
    if missing := [module for module in needs.get(page.name, ()) if not find_spec(module)]:
        pytest.skip(f"It needs {' and '.join(missing)}.")
    names = {"__name__": "__main__"}
    for code in examples(page):
        exec(compile(code, page.name, "exec"), names)
    for value in names.values():
        if isinstance(value, Viewer):
            value.close()
