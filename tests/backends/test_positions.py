"""Context lengths, RoPE that varies with the length, and vision-language models on text."""

import pytest
import torch
import transformers as tf
from helpers import TINY, oracle_since, reference

import decodekit as dk
from decodekit.backends.pytorch.positions import context_length
from decodekit.tokens.prefix import Prefix, Prompt

pytestmark = pytest.mark.slow

PROMPT = [1, 7, 9, 11, 5]
TEXT = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 4.0, 5.0]}
VARYING = {
    "phi3": lambda: tf.Phi3Config(
        **TEXT,
        max_position_embeddings=32,
        original_max_position_embeddings=8,
        rope_parameters=dict(LONG),
    ),
    "long llama": lambda: tf.LlamaConfig(
        **TEXT,
        max_position_embeddings=32,
        rope_parameters=LONG | {"original_max_position_embeddings": 8, "factor": 4.0},
    ),
    "dynamic": lambda: tf.LlamaConfig(
        **TEXT, max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "factor": 4.0}
    ),
}
VISION_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION_TOWER |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
M_ROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "num_heads": 2}
VISION = {
    "mistral3": lambda: tf.Mistral3Config(
        text_config=TEXT | {"model_type": "mistral", "head_dim": 8},
        vision_config=VISION_TOWER | {"model_type": "pixtral"},
    ),
    "gemma3": lambda: tf.Gemma3Config(
        text_config=TEXT | {"head_dim": 8, "sliding_window": 4},
        vision_config=dict(VISION_TOWER),
        mm_tokens_per_image=4,
    ),
    "qwen2_vl": lambda: tf.Qwen2VLConfig(
        text_config=TEXT | M_ROPE, vision_config=QWEN_TOWER | {"embed_dim": 16}
    ),
    "qwen3_vl": lambda: tf.Qwen3VLConfig(
        text_config=TEXT | M_ROPE | {"head_dim": 8},
        vision_config=QWEN_TOWER | {"intermediate_size": 16, "out_hidden_size": 32},
    ),
}


def built(config, auto=tf.AutoModelForCausalLM):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return auto.from_config(config).eval()


def lengths(count):
    return {"do_sample": False, "max_new_tokens": count, "min_new_tokens": count}


def assert_same(trace, hf, count, atol=0.0, **settings):
    ids, output = reference(hf, trace.prompt_ids, output_logits=True, **lengths(count), **settings)
    assert trace.token_ids == ids[0]
    if not settings:
        ours = torch.stack([step.logits[0] for step in trace.steps])
        torch.testing.assert_close(ours, torch.cat(output.logits), atol=atol, rtol=0)


@pytest.mark.parametrize("kind", VARYING)
def test_a_varying_rope_gives_a_fresh_generates_logits_whatever_ran_before(kind, request):
    if kind == "phi3":
        request.applymarker(oracle_since("5.20", "it forgets the text at Phi-3's switch"))
    model = dk.load(built(VARYING[kind]()))
    assert (model.precise, model.context_length) == (False, 32)
    for prompt, count in [(PROMPT, 12), (PROMPT * 2, 4), (PROMPT[:3], 4), (PROMPT[1:] * 2, 3)]:
        assert_same(dk.generate(model, prompt, **lengths(count)), built(VARYING[kind]()), count)
    for trace in dk.generate_batch(model, [[4, 8], [3, *PROMPT * 2]], **lengths(4)):
        assert_same(trace, built(VARYING[kind]()), 4)
    beams = dk.generate(model, [6, *PROMPT], num_beams=3, **lengths(8))
    assert_same(beams, built(VARYING[kind]()), 8, num_beams=3)


def test_long_rope_goes_back_below_its_switch():
    hf = built(VARYING["phi3"]())
    model, root = dk.load(hf), Prefix.root(Prompt(tuple(PROMPT)))
    path = root.extend_by(range(10, 17)).path()  # 6 to 12 tokens
    rows = [model.forward([prefix], 1) for prefix in (root, *path)][1:]
    assert not any(map(model.lacks_past, path))
    for place in (4, 3, 1):
        assert torch.equal(model.forward([path[place]], 1), rows[place])


def llama(length, **rope):
    return tf.LlamaConfig(max_position_embeddings=length, rope_parameters=rope)


def yarn(length, factor, original):
    return llama(length, rope_type="yarn", factor=factor, original_max_position_embeddings=original)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (lambda: yarn(32768, 4.0, 32768), 131072),  # as Qwen's instructions have it
        (lambda: yarn(163840, 40.0, 4096), 163840),  # already scaled, as DeepSeek's is
        (lambda: llama(4096, rope_type="linear", factor=4.0), 16384),
        (VARYING["phi3"], 32),
        (lambda: tf.MptConfig(max_seq_len=77), 77),
        (lambda: tf.LEDConfig(max_decoder_position_embeddings=99), 99),
        (lambda: tf.Gemma3Config(text_config={"max_position_embeddings": 55}), 55),
        (tf.XLNetConfig, None),
        (TINY["mamba"], None),
    ],
)
def test_context_lengths(config, expected):
    assert context_length(config()) == expected


def test_yarn_generates_past_its_original_length_and_mpt_stops_at_its_own():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
    hf = built(tf.LlamaConfig(**TEXT, max_position_embeddings=8, rope_parameters=rope))
    assert_same(dk.generate(dk.load(hf), PROMPT, **lengths(12)), hf, 12)
    mpt = built(tf.MptConfig(vocab_size=40, d_model=32, n_heads=4, n_layers=1, max_seq_len=9))
    assert dk.load(mpt).context_length == 9
    assert_same(dk.generate(dk.load(mpt), PROMPT, **lengths(4)), mpt, 4, atol=1e-5)


@pytest.mark.parametrize("kind", VISION)
def test_a_vision_language_model_generates_text(kind, tmp_path):
    hf = built(VISION[kind](), tf.AutoModelForImageTextToText)
    hf.save_pretrained(tmp_path)
    for model in (dk.load(tmp_path), dk.load(hf)):
        model.hf_model.model.rope_deltas = torch.tensor([[-3]])  # as a call with an image leaves it
        assert_same(dk.generate(model, PROMPT, **lengths(6)), model.hf_model, 6)
        for trace in dk.generate_batch(model, [[4, 8], PROMPT[1:]], **lengths(4)):
            assert_same(trace, hf, 4, atol=1e-4)
        assert_same(dk.generate(model, [6, 3], num_beams=3, **lengths(4)), hf, 4, num_beams=3)
    narrow = dk.generate(model.in_dtype("bfloat16"), PROMPT, **lengths(4))
    assert_same(narrow, dk.load(tmp_path, dtype="bfloat16").hf_model, 4)
