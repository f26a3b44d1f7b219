import math
import warnings
from dataclasses import replace

import pytest
import torch
from helpers import constant, tiny, toy

import decodekit as dk


def fixed(probs=(0.1, 0.4, 0.2, 0.3), **options):
    return constant([math.log(p) for p in probs], **options)


def first_difference(a, b):
    pairs = enumerate(zip(a.token_ids, b.token_ids, strict=False))
    return next((t for t, (x, y) in pairs if x != y), None)


def reloaded(trace, tmp_path):
    trace.save(tmp_path / "trace")
    return dk.Trace.load(tmp_path / "trace")


def test_divergence_and_the_tokens_one_side_keeps_are_as_computed_by_hand():
    a = dk.generate(fixed(), [0], suppress_tokens=[3], max_new_tokens=2, seed=0)
    comparison = dk.compare(a, dk.Settings(top_k=2))
    step = comparison.steps[0]
    assert step.divergence == pytest.approx(3 / 7)
    assert (step.raw_divergence, step.only_a, step.only_b) == (0, 2, 1)
    assert comparison.only(0) == ([2, 0], [3])
    own, other = comparison.distributions(1)
    assert own.probs.tolist() == pytest.approx([1 / 7, 4 / 7, 2 / 7, 0])
    assert other.probs.tolist() == pytest.approx([0, 4 / 7, 0, 3 / 7])
    assert comparison.to_frame().only_a.to_dict() == {0: 2, 1: 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"temperature": 0.7},
        {"top_p": 0.8, "repetition_penalty": 1.2},
        {"mirostat": 2, "mirostat_tau": 2.5, "mirostat_eta": 1.0},
        {"xtc_probability": 0.3},
        {"preset": "llama.cpp"},
        {"do_sample": False},
        {"seed": 99},
    ],
)
def test_the_first_flip_is_where_a_real_rerun_parts_and_costs_no_model_call(changes):
    for seed in range(6):
        model = toy(eos=None)
        a = dk.generate(model, [1], max_new_tokens=12, seed=seed)
        model.clear_cache()
        calls, comparison = model.forward_calls, dk.compare(a, changes)
        assert model.forward_calls == calls
        b, flip = a.rerun(**changes), comparison.first_flip
        assert flip == first_difference(a, b)
        assert flip is None or comparison.steps[flip].pick_b == b.token_ids[flip]


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.8, "num_return_sequences": 3},
        {"mirostat": 2, "mirostat_tau": 2.0, "mirostat_eta": 1.0},
        {"forced_token_ids": [5, 5], "top_k": 2},
        {"num_beams": 3},
        {"num_beams": 3, "stochastic_beams": True},
        {"num_beams": 3, "do_sample": True, "top_k": 4},
        {"stages": [lambda scores, history: scores + torch.rand_like(scores)]},
    ],
)
def test_a_trace_does_not_differ_from_itself(settings):
    a = dk.generate(toy(eos=None), [1], max_new_tokens=8, seed=2, **settings)
    for b in (a, {}, a.settings, a.model):
        comparison = dk.compare(a, b)
        assert (comparison.first_flip, comparison.notes) == (None, ())
        assert [step.divergence for step in comparison.steps] == [0] * 8


def test_beams_flip_where_their_winner_leaves_the_greedy_path():
    model = toy(eos=None)
    beams = dk.generate(model, [1], num_beams=4, max_new_tokens=6)
    greedy = dk.generate(model, [1], do_sample=False, max_new_tokens=6)
    flip = first_difference(beams, greedy)
    assert flip is not None
    assert dk.compare(beams, greedy).first_flip == dk.compare(greedy, beams).first_flip == flip
    assert "not the winning beam's" in dk.compare(greedy, {"num_beams": 4}).notes[0]


def test_a_preset_keeps_the_arguments_that_it_has_and_names_the_others():
    a = dk.generate(toy(), [1] * 30, temperature=0.5, typical_p=0.9, seed=0)
    comparison = dk.compare(a, "internlm")
    b = comparison.settings_b
    assert (b.preset, b.temperature, b.typical_p, b.top_k) == ("internlm", 0.5, 1.0, 50)
    assert "has no typical_p" in comparison.notes[0]


def test_a_precise_model_takes_one_pass_and_a_16_bit_one_a_pass_a_step():
    single, half = dk.load(tiny("llama")), dk.load(tiny("llama").to(torch.bfloat16))
    a = dk.generate(single, [1, 5, 6], max_new_tokens=10, min_new_tokens=10, seed=0)
    calls, comparison = half.forward_calls, dk.compare(a, half)
    assert half.forward_calls == calls + 10
    other = dk.load(tiny("llama", seed=1))
    assert (len(dk.compare(a, other).steps), other.forward_calls) == (10, 1)
    assert [0 < step.raw_divergence < 0.2 for step in comparison.steps] == [True] * 10


def test_another_models_trace_is_followed_past_its_own_text():
    a, b = (dk.generate(toy(eos=None, salt=s), [1], max_new_tokens=6, seed=0) for s in (0, 1))
    comparison = dk.compare(a, b)
    assert comparison.first_flip == first_difference(a, b)
    scored = dk.score(b.model, [1], a.token_ids)
    assert [step.prob_b for step in comparison.steps] == pytest.approx(scored.prob.tolist())


def test_without_a_model_the_comparison_goes_as_far_as_the_record(tmp_path):
    a, b = (dk.generate(toy(eos=None, salt=s), [1], max_new_tokens=6, seed=0) for s in (0, 1))
    comparison = dk.compare(a, reloaded(b, tmp_path))
    assert len(comparison.steps) == first_difference(a, b) + 1 < 6
    assert "b has no model" in comparison.notes[0]


def test_two_loaded_traces_of_one_model_are_compared_to_the_end(tmp_path):
    a = dk.generate(toy(eos=None), [1], max_new_tokens=6, seed=0)
    b = a.rerun(top_k=1)
    loaded = dk.compare(reloaded(a, tmp_path), reloaded(b, tmp_path))
    assert loaded.steps == dk.compare(a, {"top_k": 1}).steps


def test_traces_with_different_seeds_are_compared_under_the_first_ones():
    model = toy(eos=None)
    comparison = dk.compare(*(dk.generate(model, [1], seed=seed) for seed in (0, 1)))
    assert comparison.first_flip is None
    assert "a's seed" in comparison.notes[0]


def test_each_side_keeps_its_own_prompt():
    model = toy(eos=None)
    a, b = (dk.generate(model, prompt, seed=0, max_new_tokens=4) for prompt in ([1], [3, 4]))
    comparison = dk.compare(a, b)
    scored = dk.score(model, [3, 4], a.token_ids)
    assert [step.prob_b for step in comparison.steps] == pytest.approx(scored.prob.tolist())
    assert "prompts differ" in comparison.notes[0]


def test_another_engines_draws_do_not_count_as_flips():
    drawn = dk.generate(toy(eos=None), [1], seed=0)
    plan = replace(drawn.plan, settings=drawn.settings.replace(seed=1))
    comparison = dk.compare(replace(drawn, engine="other", plan=plan), {})
    assert comparison.first_flip is None
    assert any(step.pick_a != step.token_id for step in comparison.steps)


def test_a_side_that_would_end_sooner_or_runs_out_of_context_says_so():
    a = dk.generate(fixed(), [0], max_new_tokens=5, seed=0)
    assert "before step 2, because of max_new_tokens" in repr(dk.compare(a, {"max_new_tokens": 2}))
    assert "Only 3 of 5 steps" in repr(dk.compare(a, fixed(context_length=3)))


def padded_by(count, probs=(0.1, 0.4, 0.2, 0.3)):
    return fixed((*probs, *[1e-9] * count), tokens=[*"wxyz", *[""] * count])


@pytest.mark.parametrize(("own", "other"), [(0, 2), (2, 0), (1, 3)])
def test_padding_of_another_size_is_ignored(own, other, tmp_path):
    settings = {"do_sample": False, "max_new_tokens": 2, "stages": [lambda scores: scores + 1]}
    a = dk.generate(padded_by(own), [0], **settings)
    b = dk.generate(padded_by(other, (0.4, 0.1, 0.2, 0.3)), [0], **settings)
    for side in (b.model, b, reloaded(b, tmp_path)):
        comparison = dk.compare(a, side)
        step = comparison.steps[0]
        assert (step.pick_a, step.pick_b, comparison.cause) == (1, 0, "weights")
        assert (step.kl, step.raw_divergence) == pytest.approx((0.3 * math.log(4), 0.3))
        assert comparison.only(0) == ([1], [0])


def test_a_constraint_is_applied_to_a_model_with_other_padding():
    pytest.importorskip("llguidance")
    tokens = [*"wxy", "</s>"]
    own, other = (
        constant([0.0, 1, 2] + [-9] * n, 3, tokens=tokens + [""] * (n - 1)) for n in (1, 3)
    )
    a = dk.generate(own, [0], regex="[wx]{2}", do_sample=False)
    assert [step.pick_b for step in dk.compare(a, other).steps] == [1, 1, 3]


def test_a_side_that_uses_its_padding_is_refused():
    a = dk.generate(padded_by(0), [0], max_new_tokens=2)
    forced = dk.generate(padded_by(1), [0], forced_token_ids=[4], max_new_tokens=2)
    for sides in ((a, forced), (forced, a)):
        with pytest.raises(ValueError, match="only one of them has the id 4"):
            dk.compare(*sides)
    with pytest.raises(ValueError, match="suppress_tokens"):
        dk.compare(a, forced.rerun(forced_token_ids=[], suppress_tokens=[4]))


def test_the_repr_names_the_flip_and_nothing_warns():
    a = dk.generate(fixed(tokens=list("wxyz")), [0], do_sample=False, max_new_tokens=2)
    with warnings.catch_warnings(action="error"):
        text = repr(dk.compare(a, {"suppress_tokens": [1], "temperature": 0.5}))
    assert "first flip at step 0: “x” → “z”" in text


def test_a_run_with_no_steps_gives_an_empty_comparison():
    comparison = dk.compare(dk.stream(toy(), [1]).trace, toy(salt=1))
    assert (comparison.steps, comparison.first_flip, len(comparison.to_frame())) == ((), None, 0)
    with pytest.raises(ValueError, match="step"):
        comparison.only(0)


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (toy(5), "4 tokens against 5"),
        (fixed(tokens=list("abcd")), "id 0 is “w” against “a”"),
        ("lama.cpp", "Did you mean 'llama.cpp'"),
        ({"topk": 1}, "Did you mean 'top_k'"),
        (3, "not int"),
    ],
)
def test_bad_input_is_refused_with_its_cause(b, message):
    with pytest.raises(ValueError, match=message):
        dk.compare(dk.generate(fixed(tokens=list("wxyz")), [0], max_new_tokens=2), b)
