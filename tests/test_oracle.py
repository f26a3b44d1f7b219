"""Sampling and greedy search against transformers, on real models."""

import random

import pytest
import torch
import transformers as tf
from helpers import DISTILGPT2, FLAN, GPT2, NEO, SMOL, reference

import decodekit as dk

TEXT = "The old keeper lit the lamp, and the keeper saw the sea. 1, 2, 3, 4, 5, the old keeper lit"
EOS = 50256

# In transformers' order. Each entry draws a value and builds the matching processor.
PROCESSORS = {
    "logit_bias": (
        lambda r: {r.choice([11, 13, 262, 290]): r.uniform(-4, 4)},
        lambda v, n: tf.SequenceBiasLogitsProcessor([[[i], bias] for i, bias in v.items()]),
    ),
    "repetition_penalty": (
        lambda r: r.uniform(0.9, 1.5),
        lambda v, n: tf.RepetitionPenaltyLogitsProcessor(v),
    ),
    "no_repeat_ngram_size": (
        lambda r: r.randint(1, 3),
        lambda v, n: tf.NoRepeatNGramLogitsProcessor(v),
    ),
    "bad_words_ids": (
        lambda r: [[262, 1468], [r.choice([11, 13])]],
        lambda v, n: tf.NoBadWordsLogitsProcessor(v, EOS),
    ),
    "min_new_tokens": (
        lambda r: r.randint(1, 20),
        lambda v, n: tf.MinNewTokensLengthLogitsProcessor(n, v, EOS),
    ),
    "suppress_tokens": (
        lambda r: r.sample([11, 13, 198, 262, 290], 2),
        lambda v, n: tf.SuppressTokensLogitsProcessor(v),
    ),
    "temperature": (lambda r: r.uniform(0.2, 1.8), lambda v, n: tf.TemperatureLogitsWarper(v)),
    "top_h": (lambda r: r.uniform(0.1, 0.99), lambda v, n: tf.TopHLogitsWarper(v)),
    "top_k": (lambda r: r.choice([1, 2, 7, 50, 2000]), lambda v, n: tf.TopKLogitsWarper(v)),
    "top_p": (lambda r: r.uniform(0, 0.995), lambda v, n: tf.TopPLogitsWarper(v)),
    "min_p": (lambda r: 10 ** r.uniform(-4, 0), lambda v, n: tf.MinPLogitsWarper(v)),
    "typical_p": (lambda r: r.uniform(0.05, 0.99), lambda v, n: tf.TypicalLogitsWarper(v)),
    "epsilon_cutoff": (lambda r: 10 ** r.uniform(-5, -1), lambda v, n: tf.EpsilonLogitsWarper(v)),
    "eta_cutoff": (lambda r: 10 ** r.uniform(-4, -1), lambda v, n: tf.EtaLogitsWarper(v)),
}


def differs_only_at_the_cut(ours, theirs):
    """Whether the disputed tokens are too few and too light to be anything but rounding."""
    disputed = (ours > -torch.inf) != (theirs > -torch.inf)
    mass = torch.maximum(ours.softmax(-1), theirs.softmax(-1))[disputed].sum()
    return disputed.sum() <= 0.002 * (theirs > -torch.inf).sum() + 1 and mass < 1e-4


@pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")
def test_500_random_settings_match_the_processors_of_transformers(real):
    model, rng, rounded = real(DISTILGPT2), random.Random(0), 0
    ids = model.vocabulary.encode(TEXT)
    with torch.no_grad():
        logits = model.hf_model(torch.tensor([ids])).logits[0]
    for _ in range(500):
        end = rng.randrange(2, len(ids))
        start, row = rng.randrange(1, end + 1), logits[end - 1]
        settings = {name: draw(rng) for name, (draw, _) in PROCESSORS.items() if rng.random() < 0.3}
        theirs = row[None]
        for name, value in settings.items():
            theirs = PROCESSORS[name][1](value, start)(torch.tensor([ids[:end]]), theirs)
        d = dk.distribution(row, ids[start:end], prompt=ids[:start], eos_token_id=EOS, **settings)
        assert [stage.name for stage in d.stages] == list(settings)
        if not torch.equal(d.final.keep, theirs[0] > -torch.inf):
            assert differs_only_at_the_cut(d.final.scores, theirs[0]), settings
            rounded += 1
        assert (d.probs - theirs[0].softmax(-1)).abs().max() < 1e-4, settings
    assert rounded <= 10


@pytest.mark.parametrize("name", [DISTILGPT2, SMOL, NEO, FLAN])
def test_greedy_ids_equal_generate_alone_and_in_a_batch_of_unequal_prompts(real, name):
    model, texts = real(name), ["Hi", "Translate to German: the house by the river is very old."]
    prompts = [[{"role": "user", "content": t}] for t in texts] if name == SMOL else texts
    settings, tokenizer, expected = {"do_sample": False, "max_new_tokens": 8}, model.tokenizer, []
    for prompt in prompts:
        encode = tokenizer.apply_chat_template if name == SMOL else tokenizer
        options = {"add_generation_prompt": True, "return_dict": True} if name == SMOL else {}
        ids = encode(prompt, **options)["input_ids"]
        expected.append((ids, reference(model.hf_model, ids, **settings)[0][0]))
    model.clear_cache()
    alone = [dk.generate(model, prompt, **settings) for prompt in prompts]
    model.clear_cache()
    for traces in (alone, dk.generate_batch(model, prompts, **settings)):
        assert [(trace.prompt_ids, trace.token_ids) for trace in traces] == expected
        for trace in traces:
            assert trace.text == tokenizer.decode(trace.token_ids, skip_special_tokens=True)


def test_gpt2_continues_today_is_with_the_published_log_probabilities(real):
    trace = dk.generate(real(GPT2), "Today is", temperature=0, max_new_tokens=5)
    assert trace.text == " the day when we can"
    expected = [-1.414, -2.609, -2.010, -1.859, -2.508]
    assert trace.sequences[0].logprobs == pytest.approx(expected, abs=1e-3)
    assert trace.to_frame()["logprob"].tolist() == pytest.approx(expected, abs=1e-3)
    assert trace.sequences[0].logprob == pytest.approx(sum(expected), abs=3e-3)


def test_gpt2_beam_search_takes_a_break_from_the_cute_dog(real):
    trace = dk.generate(
        real(GPT2),
        "I enjoy walking with my cute dog",
        max_new_tokens=43,
        num_beams=5,
        early_stopping=True,
        no_repeat_ngram_size=2,
    )
    assert trace.text.endswith("I think it's time for me to take a break")
