"""Tiny random-weight models show faults in the KV state that a toy model cannot."""

import random

import pytest
import torch
import transformers as tf
from backend_helpers import uncached
from helpers import TINY, oracle_since, reference, tiny

import decodekit as dk
from decodekit.tokens.prefix import Prefix

pytestmark = pytest.mark.slow

PROMPT = [1, 7, 9, 11, 5, 30]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", TINY)
@pytest.mark.parametrize("beams", [1, 3])
def test_ids_equal_transformers(kind, dtype, beams, request):
    if kind == "mamba" and beams > 1:
        request.applymarker(oracle_since("5.13", "its beam search does not reorder Mamba's state"))
    hf = tiny(kind, dtype)
    settings = {"do_sample": False, "num_beams": beams, "max_new_tokens": 10}
    settings |= {"repetition_penalty": 1.3, "num_return_sequences": beams}
    trace = dk.generate(dk.load(hf), PROMPT, **settings)
    assert [s.token_ids for s in trace.sequences] == reference(hf, PROMPT, **settings)[0]


@pytest.mark.parametrize("kind", TINY)
def test_logits_equal_an_uncached_pass_through_rewinds_batches_and_beams(kind):
    hf, rng = tiny(kind), random.Random(0)
    model = dk.load(hf)
    for _ in range(10):
        prompts = rng.sample([PROMPT, PROMPT[:2], [4, 4, 8], [*PROMPT, 3]], rng.choice([1, 1, 3]))
        search = rng.choice([{}, {"num_return_sequences": 3}, {"num_beams": 3, "do_sample": True}])
        temperature = rng.uniform(0.8, 1.6)
        for trace in dk.generate_batch(
            model, prompts, max_new_tokens=7, temperature=temperature, seed=0, **search
        ):
            for step in trace.steps[::2]:
                expected = uncached(hf, step.prefixes[-1])
                torch.testing.assert_close(step.logits[-1], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", TINY)
def test_logits_along_a_text_take_one_pass(kind):
    hf = tiny(kind)
    model = dk.load(hf)
    prompt = dk.generate(model, PROMPT, max_new_tokens=3, seed=0).prompt
    last, calls = Prefix.root(prompt).extend_by([5, 6, 7, 8, 9]), model.forward_calls
    rows = [row.scores() for row in model.cache.rows_along(last)]
    assert model.forward_calls == calls + 1
    for node, row in zip(last.path(), rows, strict=True):
        torch.testing.assert_close(row, uncached(hf, node.parent), atol=1e-3, rtol=0)


def test_a_model_in_training_mode_decodes_without_dropout_and_is_left_so():
    hf = tiny("gpt2")
    expected = reference(hf, PROMPT, max_new_tokens=8)[0][0]
    hf.train()
    assert dk.generate(dk.load(hf), PROMPT, do_sample=False, max_new_tokens=8).token_ids == expected
    assert all(module.training for module in hf.modules())


def test_dropout_is_also_off_when_only_some_modules_are_in_training_mode():
    hf = tiny("gpt2")
    _, output = reference(hf, PROMPT, max_new_tokens=4, output_logits=True)
    model = dk.load(hf)
    hf.transformer.h[0].train()
    trace = dk.generate(model, PROMPT, do_sample=False, max_new_tokens=4)
    ours = torch.cat([step.logits for step in trace.steps])
    torch.testing.assert_close(ours, torch.cat(output.logits), atol=1e-5, rtol=0)
    assert (hf.training, hf.transformer.h[0].mlp.dropout.training) == (False, True)
    assert not model.can_run_in_background()


def test_a_model_with_no_language_head_is_refused_by_name():
    with pytest.raises(ValueError, match="GPT2Model does not generate"):
        dk.load(tf.GPT2Model(TINY["gpt2"]()))


def test_a_model_whose_logits_would_not_be_those_of_generate_is_refused():
    config = tf.XLNetConfig(vocab_size=40, d_model=32, n_layer=1, n_head=4, d_inner=32)
    with pytest.raises(ValueError, match="XLNetLMHeadModel is not supported"):
        dk.load(tf.XLNetLMHeadModel(config))


def test_an_encoder_decoder_with_experts_gives_the_ids_of_generate():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 4, "num_experts": 2}
    config = tf.SwitchTransformersConfig(vocab_size=40, decoder_start_token_id=0, **sizes)
    hf = tf.SwitchTransformersForConditionalGeneration(config).eval()
    settings = {"do_sample": False, "max_new_tokens": 4}
    assert [dk.generate(dk.load(hf), PROMPT, **settings).token_ids] == reference(
        hf, PROMPT, **settings
    )[0]


@pytest.mark.parametrize("failing_call", range(6))
def test_an_interrupt_inside_a_forward_pass_corrupts_nothing(failing_call):
    hf, calls = tiny("llama"), iter(range(1000))
    settings = {"num_beams": 3, "max_new_tokens": 6, "min_new_tokens": 6}
    expected = dk.generate(dk.load(hf), PROMPT, **settings)

    def interrupt(*_):
        if next(calls) == failing_call:
            raise KeyboardInterrupt

    hf.model.layers[0].register_forward_hook(interrupt)  # layer 0's cache has grown by now
    model = dk.load(hf)
    with pytest.raises(KeyboardInterrupt):
        dk.generate(model, PROMPT, **settings)
    trace = dk.generate(model, PROMPT, **settings)
    assert trace.token_ids == expected.token_ids
    torch.testing.assert_close(trace.steps[-1].logits, expected.steps[-1].logits, atol=1e-4, rtol=0)
