import itertools
import math
import warnings
from collections import Counter

import pytest
import torch
from helpers import constant, tiny, toy

import decodekit as dk

PROBS = [0.5, 0.3, 0.15, 0.05]


def fixed(eos=None, **options):
    return constant([math.log(p) for p in PROBS], eos, **options)


def test_each_token_has_its_raw_and_final_probability_its_rank_and_its_remover():
    frame = dk.score(fixed(), [0], [1, 0, 2, 3], top_k=3, top_p=0.8)
    assert frame.token_id.tolist() == [1, 0, 2, 3]
    assert frame.token.tolist() == ["·1", "·0", "·2", "·3"]
    assert frame.raw_prob.tolist() == pytest.approx([0.3, 0.5, 0.15, 0.05])
    assert frame.prob.tolist() == pytest.approx([0.375, 0.625, 0, 0])
    assert frame["rank"].tolist() == [2, 1, 3, 4]
    assert frame.removed_by.tolist() == [None, None, "top_p", "top_k"]
    assert frame.removed_by.dtype == object
    assert frame.text_prob.tolist() == pytest.approx([0.375, 0.375 * 0.625, 0, 0])


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.3},
        {"mirostat": 2, "mirostat_tau": 2.0, "mirostat_eta": 0.8},
        {"preset": "llama.cpp", "dry_multiplier": 1.0},
        {"preset": "internlm", "top_k": 5},
        {"do_sample": False},
    ],
)
def test_a_generated_text_scores_as_its_run_did(settings):
    model = toy(eos=None)
    trace = dk.generate(model, [1], seed=3, max_new_tokens=12, **settings)
    frame = dk.score(model, [1], trace.token_ids, trace.settings)
    assert frame.prob.tolist() == pytest.approx([s.prob for s in trace.summaries()], rel=1e-4)
    assert frame.text_logprob.iloc[-1] == pytest.approx(trace.sequences[0].score, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"xtc_probability": 0.4, "xtc_threshold": 0.15},
        {"xtc_probability": 0.5, "mirostat": 2, "mirostat_tau": 1.2, "mirostat_eta": 1.0},
    ],
)
def test_text_prob_is_how_often_sampling_gives_the_text(settings):
    model, count = toy(4, eos=None, scale=0.8), 4000
    trace = dk.generate(
        model, [1], seed=0, max_new_tokens=3, num_return_sequences=count, **settings
    )
    seen = Counter(tuple(sequence.token_ids) for sequence in trace.sequences)
    chances = {
        ids: dk.score(model, [1], ids, **settings).text_prob.iloc[-1]
        for ids in itertools.product(range(4), repeat=3)
    }
    assert sum(chances.values()) == pytest.approx(1)
    for ids, p in chances.items():
        assert abs(seen[ids] - count * p) <= 4.5 * math.sqrt(count * p * (1 - p))


def test_xtc_is_averaged_over_its_coin_whatever_the_seed():
    for seed in range(4):
        frame = dk.score(fixed(), [0], [0, 2], xtc_probability=0.25, seed=seed)
        assert frame.prob.tolist() == pytest.approx([0.75 * 0.5, 0.75 * 0.15 + 0.25 * 0.75])
        assert frame.removed_by.tolist() == [None, None]
    assert dk.score(fixed(), [0], [0], xtc_probability=1).removed_by[0] == "xtc_probability"


@pytest.mark.parametrize(
    ("settings", "remover"),
    [
        ({"eos_token_id": 1}, "eos_token_id"),
        ({"stop_strings": "0 1"}, "stop_strings"),
        ({"max_new_tokens": 2}, "max_new_tokens"),
        ({"max_length": 3}, "max_length"),
    ],
)
def test_no_token_can_follow_the_end_of_the_run(settings, remover):
    frame = dk.score(fixed(), [0], [0, 1, 0, 0], **settings)
    assert frame.removed_by.tolist() == [None, None, remover, remover]
    assert frame.prob.tolist() == pytest.approx([0.5, 0.3, 0, 0])
    assert frame.raw_prob.tolist() == pytest.approx([0.5, 0.3, 0.5, 0.5])


def test_the_default_length_does_not_rule_out_a_long_text():
    frame = dk.score(fixed(), [0], [3] * 300)
    assert frame.removed_by.isna().all()
    assert frame.text_logprob.iloc[-1] == pytest.approx(300 * math.log(0.05))


def test_forced_tokens_are_certain_and_the_only_ones():
    frame = dk.score(fixed(), [0], [3, 0, 1], forced_token_ids=[3, 2], top_k=2)
    assert frame.prob.tolist() == pytest.approx([1, 0, 0.375])
    assert frame.removed_by.tolist() == [None, "forced_token_ids", None]


def test_a_token_too_rare_for_float32_is_still_possible():
    frame = dk.score(constant([0.0, -200.0, -math.inf]), [0], [1, 2])
    assert frame.text_logprob[0] == pytest.approx(-200)
    assert frame.removed_by.tolist() == [None, "model"]


def test_beam_search_has_no_frequency_unless_the_text_is_impossible():
    frame = dk.score(fixed(), [0], [0, 1], num_beams=2, suppress_tokens=[1])
    assert math.isnan(frame.text_prob[0])
    assert frame.text_prob[1] == 0


def test_a_step_with_no_token_left_is_an_answer_and_not_an_error():
    frame = dk.score(fixed(), [0], [1, 1], allowed_token_ids=[1], no_repeat_ngram_size=1)
    assert frame.removed_by.tolist() == [None, "no_repeat_ngram_size"]


def test_scoring_never_warns():
    with warnings.catch_warnings(action="error"):
        frame = dk.score(fixed(), [0], [0, 1], do_sample=False, temperature=0.5)
    assert frame.removed_by.tolist() == [None, "greedy"]


@pytest.mark.parametrize(
    ("model", "continuation", "message"),
    [
        (fixed(), [], "empty"),
        (fixed(), [4], "outside the vocabulary"),
        (fixed(), 1.5, "Expected token ids"),
        (fixed(context_length=3), [0] * 4, "room for 3"),
        (constant([0.0, math.nan]), [0], "NaN at step 0"),
        ("gpt2", [0], "Expected a model"),
    ],
)
def test_bad_input_is_refused_with_its_cause(model, continuation, message):
    with pytest.raises(ValueError, match=message):
        dk.score(model, [0], continuation)


def test_a_real_text_takes_one_pass_and_matches_transformers(distil):
    calls = distil.forward_calls
    frame = dk.score(distil, "The capital of France is", " Paris, of course.", top_k=5)
    assert distil.forward_calls == calls + 1
    ids = distil.tokenizer.encode("The capital of France is Paris, of course.")
    with torch.inference_mode():
        probs = distil.hf_model(torch.tensor([ids])).logits[0, 4:-1].softmax(-1)
    assert frame.raw_prob.tolist() == pytest.approx(probs[range(5), ids[5:]].tolist(), rel=1e-3)
    assert (frame.removed_by == "top_k").tolist() == (frame["rank"] > 5).tolist()


def test_an_encoder_decoder_text_scores_as_its_run_did():
    model = dk.load(tiny("t5"))
    trace = dk.generate(model, [5, 6, 7], seed=0, max_new_tokens=6)
    model.clear_cache()
    frame = dk.score(model, [5, 6, 7], trace.token_ids)
    assert frame.text_logprob.iloc[-1] == pytest.approx(trace.sequences[0].logprob, abs=1e-3)
