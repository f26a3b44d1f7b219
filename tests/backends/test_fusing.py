"""The fused decoder gives transformers' logits, and stands aside wherever it might not."""

import pickle
import random
from copy import deepcopy

import pytest
import torch
import transformers as tf
from helpers import SMOL, TINY, reference, tiny

import decodekit as dk
from decodekit.backends.pytorch import fusing, pooled, products
from decodekit.tokens.prefix import Prefix, Prompt

pytestmark = pytest.mark.slow

SHAPE = {
    "vocab_size": 40,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_STRETCH = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
FUSED = {
    "llama": (tf.LlamaConfig, {}),
    "biases": (tf.LlamaConfig, {"attention_bias": True, "mlp_bias": True}),
    "tied, a key for each head": (
        tf.LlamaConfig,
        {"tie_word_embeddings": True, "num_key_value_heads": 4},
    ),
    "wide heads, one key": (tf.LlamaConfig, {"head_dim": 12, "num_key_value_heads": 1}),
    "large epsilon": (tf.Qwen3Config, {"rms_norm_eps": 0.5, "head_dim": 8}),
    "llama 3": (tf.LlamaConfig, {"rope_parameters": {"rope_type": "llama3"} | _STRETCH | _BANDS}),
    "yarn": (tf.Qwen2Config, {"rope_parameters": {"rope_type": "yarn"} | _STRETCH}),
    "mistral": (tf.MistralConfig, {"sliding_window": None}),
    "qwen3": (tf.Qwen3Config, {"head_dim": 16}),
}
PACKINGS = {"never": products.UNPACKED, "panels": products.Packing(products.panels, products.plain)}
if torch.backends.mkldnn.is_available():
    PACKINGS["always"] = products.Packing(products.onednn, products.onednn)
NOT_FUSED = {
    "window": (tf.MistralConfig, {"sliding_window": 6}),
    "later layers' window": (
        tf.Qwen2Config,
        {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    ),
    "gelu": (tf.LlamaConfig, {"hidden_act": "gelu"}),
    "dynamic": (
        tf.LlamaConfig,
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
    ),
}


def saved(folder, config=tf.LlamaConfig, changes=None):
    """Every weight is random, the norms' gains and the biases too."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        hf = tf.AutoModelForCausalLM.from_config(config(**deepcopy(SHAPE | (changes or {})))).eval()
        for name, weight in hf.named_parameters():
            torch.nn.init.normal_(weight, 1.0 if "norm" in name else 0.0, 0.3)
    hf.save_pretrained(folder)
    return hf


def is_fused(model):
    model.cache.refresh()
    return bool(model._tuning.decoder)


def assert_follows(model, hf, ids=(1, 7, 9, 11)):
    trace = dk.generate(model, list(ids), seed=0, max_new_tokens=8, eos_token_id=None)
    with torch.no_grad():
        wanted = hf(torch.tensor([[*ids, *trace.token_ids[:-1]]])).logits[0, -8:]
    got = torch.cat([step.logits for step in trace.steps])
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("kind", FUSED)
def test_any_order_of_batches_gives_the_logits_of_one_pass(kind, packing, tmp_path, monkeypatch):
    monkeypatch.setattr(products, "best_packing", lambda *_: PACKINGS[packing])
    hf = saved(tmp_path, *FUSED[kind])
    model, rng = dk.load(tmp_path), random.Random(kind)
    assert is_fused(model)
    roots = [Prefix.root(Prompt(tuple(rng.choices(range(40), k=n)))) for n in (1, 5, 9)]
    batch = roots[-1:]
    for _ in range(70):
        match rng.choices(["step", "trade", "branch", "back", "jump", "start"], [4, 4, 2, 2, 1, 1]):
            case ["trade"]:
                batch = rng.choices(batch, k=len(batch))
            case ["branch"]:
                batch = rng.choices(batch, k=rng.randint(1, 5))
            case ["back"]:
                batch = [(p.parent and p.parent.parent) or p for p in batch]
            case ["jump"]:  # past the room that the state has
                batch = [p.extend_by(rng.choices(range(40), k=66)) for p in batch]
            case ["start"]:
                batch = rng.sample(roots, rng.randint(1, 3))
        batch, keep = [p.extend(rng.randrange(40)) for p in batch], rng.choice([1, 1, 1, 2])
        with torch.inference_mode():
            wanted = [hf(torch.tensor([p.ids()])).logits[0, -keep:] for p in batch]
            got = model.forward(batch, keep)
        torch.testing.assert_close(got, torch.stack(wanted), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", NOT_FUSED)
def test_other_variants_go_through_transformers(kind, tmp_path):
    hf = saved(tmp_path, *NOT_FUSED[kind])
    model = dk.load(tmp_path)
    assert not is_fused(model)
    assert_follows(model, hf)


@pytest.mark.parametrize("kind", TINY)
def test_only_llamas_kind_fits(kind):
    assert fusing.fits(tiny(kind)) == (kind in ("llama", "qwen"))


def test_it_is_for_models_that_were_loaded_by_name(tmp_path):
    hf = saved(tmp_path)
    others = dk.load(hf), dk.load(tmp_path, tune=False), dk.load(tmp_path, dtype="float64")
    assert not any(map(is_fused, others))
    model = dk.load(tmp_path)
    with torch.autocast("cpu"):
        assert not is_fused(model)
    assert is_fused(model)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", FUSED)
def test_a_16_bit_step_has_the_bits_of_generate(kind, dtype, tmp_path):
    saved(tmp_path, *FUSED[kind])
    model, ids = dk.load(tmp_path, dtype=dtype), [1, 7, 9, 11]
    settings = {"do_sample": False, "max_new_tokens": 40}
    trace = dk.generate(model, ids, **settings)
    assert is_fused(model)
    _, output = reference(model.hf_model, ids, output_logits=True, **settings)
    assert torch.equal(torch.cat([step.logits for step in trace.steps]), torch.cat(output.logits))


def steer(hf):
    return hf.model.layers[0].register_forward_hook(lambda module, inputs, output: output + 1)


def steer_input(hf):
    hf.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)


def own_forward(hf):
    hf.model.layers[0].mlp.forward = torch.zeros_like


def other_module(hf):
    hf.model.layers[0].mlp.act_fn = torch.nn.Tanh()


def fewer_layers(hf):
    hf.config.num_hidden_layers = 1
    del hf.model.layers[1]


def edit_gains(hf):
    hf.model.layers[0].input_layernorm.weight.data *= 2


def edit_one_value(hf):
    with torch.no_grad():
        hf.model.layers[1].mlp.up_proj.weight[0, 1] = 50.0


def swap_rows(hf):
    hf.lm_head.weight.data[[3, 4]] = hf.lm_head.weight.data[[4, 3]]


def swap_columns(hf):
    weight = hf.model.layers[0].mlp.up_proj.weight.data
    weight[:, [3, 4]] = weight[:, [4, 3]]


def other_epsilon(hf):
    hf.model.layers[0].input_layernorm.variance_epsilon = 0.5


def hidden_states(hf):
    hf(torch.tensor([[1]]), output_hidden_states=True)


def new_head(hf):
    hf.lm_head = torch.nn.Linear(32, 40)
    torch.nn.init.constant_(hf.lm_head.bias, 1.0)
    hf.lm_head.weight = hf.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("change", "stays_fused"),
    [(change, False) for change in (steer, steer_input, own_forward, other_module)]
    + [(change, True) for change in (fewer_layers, edit_gains, edit_one_value, new_head)]
    + [(change, True) for change in (swap_rows, swap_columns, other_epsilon, hidden_states)],
)
def test_it_follows_what_is_done_to_the_model_after_loading(tmp_path, change, stays_fused):
    hf, model = saved(tmp_path), dk.load(tmp_path)
    assert_follows(model, hf)
    change(hf)
    change(model.hf_model)
    assert is_fused(model) == stays_fused
    assert_follows(model, hf)


def test_it_comes_back_once_a_hook_is_gone(tmp_path):
    hf, model = saved(tmp_path), dk.load(tmp_path)
    with steer(model.hf_model):
        dk.generate(model, [1, 7, 9, 11], max_new_tokens=2)
    model.clear_cache()
    assert is_fused(model)
    assert_follows(model, hf)


def test_it_stands_aside_if_transformers_computes_something_else(tmp_path, monkeypatch):
    hf = saved(tmp_path)
    monkeypatch.setattr(tf.models.llama.modeling_llama, "rotate_half", torch.zeros_like)
    model = dk.load(tmp_path)
    assert not is_fused(model)
    assert_follows(model, hf)


def test_it_stands_aside_if_transformers_uses_its_cache_in_another_way(tmp_path, monkeypatch):
    def refuse(*_):
        raise pooled.UnsupportedCache

    hf = saved(tmp_path)
    monkeypatch.setattr(pooled.CacheLayout, "check", refuse)
    model = dk.load(tmp_path)
    assert not is_fused(model)
    assert_follows(model, hf)


def test_a_patched_class_or_attention_in_both_directions_does_not_fit(monkeypatch):
    hf, attention = tiny("llama"), tf.models.llama.modeling_llama.LlamaAttention
    with monkeypatch.context() as patch:
        stock = attention.forward
        patch.setattr(attention, "forward", lambda *args, **named: stock(*args, **named))
        assert not fusing.fits(hf)
    assert fusing.fits(hf)
    hf.config.is_causal = False
    assert not fusing.fits(hf)


@pytest.mark.parametrize("copy", [deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights(tmp_path, copy):
    hf, model = saved(tmp_path), dk.load(tmp_path)
    assert_follows(model, hf)
    other = copy(model)
    edit_gains(model.hf_model)
    assert is_fused(other)
    assert_follows(other, hf)


@pytest.mark.parametrize("search", [{"do_sample": False, "num_beams": 4}, {"temperature": 0.8}])
def test_smollm2_keeps_its_tokens_and_logits_after_a_long_chat(real, search):
    chat = [{"role": "user", "content": "The tide rose and fell. " * 60 + "What did it do?"}]
    fused = dk.load(SMOL)
    assert is_fused(fused)
    a, b = (dk.generate(m, chat, seed=0, max_new_tokens=12, **search) for m in (fused, real(SMOL)))
    assert a.token_ids == b.token_ids
    for step, other in zip(a.steps, b.steps, strict=True):
        torch.testing.assert_close(step.logits, other.logits, atol=1e-3, rtol=0)
