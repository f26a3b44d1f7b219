"""What a torch model knows of its weights: their precision, their digest, and copies of them."""

from copy import deepcopy

import pytest
import torch
import transformers as tf
from helpers import TINY, reference, tiny

import decodekit as dk
from decodekit.backends.pytorch import products

pytestmark = pytest.mark.slow

PROMPT = [1, 7, 9, 11, 5]


def logits(model, steps=6):
    trace = dk.generate(model, PROMPT, do_sample=False, max_new_tokens=steps)
    return torch.stack([step.logits[0] for step in trace.steps])


@pytest.fixture
def always_tune(monkeypatch):
    monkeypatch.setattr(
        products, "best_packing", lambda *_: products.Packing(products.panels, products.onednn)
    )


@pytest.mark.parametrize("kind", TINY)
def test_bfloat16_logits_are_those_of_generate_bit_for_bit(kind):
    hf = tiny(kind, torch.bfloat16)
    model = dk.load(hf)
    assert (model.dtype, model.precise) == ("bfloat16", False)
    assert torch.equal(logits(model), torch.cat(reference(hf, PROMPT, max_new_tokens=6)[1].scores))


def test_precision_follows_the_weights_and_autocast():
    model = dk.load(tiny("llama"))
    plain = model.cache.refresh().weights
    assert (model.dtype, model.precise) == ("float32", True)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.cache.refresh().weights != plain
        assert (model.dtype, model.precise) == ("bfloat16", False)
    assert (model.cache.refresh().weights, model.precise) == (plain, True)
    model.hf_model.half()
    assert model.cache.refresh().weights != plain
    assert (model.dtype, model.precise) == ("float16", False)


def test_a_quantised_weight_makes_a_model_imprecise_and_cannot_be_cast():
    hf = tiny("llama")
    hf.lm_head.weight = torch.nn.Parameter(hf.lm_head.weight.to(torch.int8), requires_grad=False)
    assert not dk.load(hf).precise
    with pytest.raises(ValueError, match="quantised"):
        dk.load(hf).in_dtype("bfloat16")


def test_the_digest_is_that_of_the_weights_however_they_came(tmp_path, always_tune):
    tiny("gpt2").save_pretrained(tmp_path)
    models = dk.load(tiny("gpt2")), dk.load(tmp_path), dk.load(tmp_path, tune=False)
    assert len({model.cache.refresh().weights for model in models}) == 1
    assert (
        dk.load(tiny("gpt2", seed=1)).cache.refresh().weights != models[0].cache.refresh().weights
    )


def edit_data(hf):
    hf.transformer.h[0].mlp.c_fc.weight.data *= 2


def edit_one_value(hf):
    with torch.no_grad():
        hf.transformer.h[0].mlp.c_fc.weight[0, 1] = 50.0


def train(hf):
    hf(torch.tensor([PROMPT]), labels=torch.tensor([PROMPT])).loss.backward()
    torch.optim.SGD(hf.parameters(), lr=0.1).step()


@pytest.mark.parametrize("change", [edit_data, edit_one_value, train, torch.nn.Module.bfloat16])
def test_a_tuned_model_follows_changes_to_its_weights(tmp_path, always_tune, change):
    plain = tiny("gpt2")
    plain.save_pretrained(tmp_path)
    model = dk.load(tmp_path)
    before = logits(model, 1)
    change(model.hf_model)
    change(plain)
    model.cache.refresh()
    torch.testing.assert_close(logits(model, 1), logits(dk.load(plain), 1), atol=1e-4, rtol=0)
    assert not torch.allclose(logits(model, 1), before, atol=1e-3)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_an_edit_of_one_value_through_data_is_noticed(tmp_path, always_tune, kind):
    plain = tiny(kind)
    plain.save_pretrained(tmp_path)
    model = dk.load(tmp_path)
    before, digest = logits(model, 1), model.cache.identity.weights
    for hf in (plain, model.hf_model):
        name = "transformer.h.0.mlp.c_fc" if kind == "gpt2" else "model.layers.0.mlp.up_proj"
        hf.get_submodule(name).weight.data[0, 1] = 50.0
    torch.testing.assert_close(logits(model, 1), logits(dk.load(plain), 1), atol=1e-4, rtol=0)
    assert model.cache.identity.weights != digest
    assert not torch.allclose(logits(model, 1), before, atol=1e-3)


def test_a_deep_copy_of_a_tuned_model_runs_on_its_own_weights(tmp_path, always_tune):
    plain = tiny("gpt2")
    plain.save_pretrained(tmp_path)
    copy = deepcopy(dk.load(tmp_path).hf_model)
    edit_data(copy)
    edit_data(plain)
    torch.testing.assert_close(logits(dk.load(copy)), logits(dk.load(plain)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", TINY)
@pytest.mark.parametrize(
    ("stored", "wanted"), [("float32", "bfloat16"), ("float32", "float16"), ("bfloat16", "float32")]
)
def test_a_copy_in_another_dtype_equals_a_load_in_it(tmp_path, always_tune, kind, stored, wanted):
    tiny(kind).to(getattr(torch, stored)).save_pretrained(tmp_path)
    model = dk.load(tmp_path, dtype=stored)
    before, loaded = logits(model), dk.load(tmp_path, dtype=wanted)
    digest, copy = model.cache.identity.weights, model.in_dtype(wanted)
    assert (copy.dtype, copy.name, copy.cache.identity.weights) == (
        wanted,
        model.name,
        loaded.cache.identity.weights,
    )
    assert torch.equal(logits(copy), logits(loaded))
    model.clear_cache()
    assert (model.cache.refresh().weights, model.dtype) == (digest, stored)
    assert torch.equal(logits(model), before)


def test_a_copy_does_not_run_the_originals_compiled_forward():
    hf = tiny("llama")
    hf.forward = torch.compile(hf.forward, backend="eager")
    copy, plain = (dk.load(model).in_dtype("bfloat16") for model in (hf, tiny("llama")))
    assert torch.equal(logits(copy), logits(plain))


@pytest.mark.parametrize(("compute_type", "precise"), [("float32", True), ("int8_float32", False)])
def test_ctranslate2_tells_its_compute_type(tmp_path, compute_type, precise):
    ctranslate2 = pytest.importorskip("ctranslate2")
    tokenizer = tf.GPT2Tokenizer(vocab={chr(65 + i): i for i in range(39)}, merges=[])
    for part in (tiny("gpt2"), tokenizer):
        part.save_pretrained(tmp_path)
    folder = ctranslate2.converters.TransformersConverter(str(tmp_path)).convert(f"{tmp_path}/ct2")
    generator = ctranslate2.Generator(folder, compute_type=compute_type)
    model = dk.record_ctranslate2(generator, tokenizer, PROMPT, max_new_tokens=1).model
    assert (model.dtype, model.precise) == (compute_type, precise)
