import math
import random
from dataclasses import replace

import numpy as np
import pytest
from helpers import constant, toy, tree

import decodekit as dk
from decodekit.analysis import stable
from decodekit.analysis.stable import stable_spans

pytestmark = pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")


def grid(low, high, count):
    return np.linspace(low, high, count).round(4).tolist()


GRIDS = {
    "temperature": grid(0, 2, 21),
    "top_k": list(range(14)),
    "top_p": grid(0, 1, 21),
    "min_p": grid(0, 0.5, 11),
    "typical_p": grid(0.1, 1, 10),
    "epsilon_cutoff": grid(0, 0.2, 11),
    "eta_cutoff": grid(0, 0.5, 11),
    "top_n_sigma": grid(0, 3, 13),
    "xtc_probability": grid(0, 1, 11),
    "repetition_penalty": grid(0.5, 2, 16),
    "frequency_penalty": grid(-1, 1, 11),
    "presence_penalty": grid(-1, 1, 11),
    "dry_multiplier": grid(0, 2, 9),
    "no_repeat_ngram_size": list(range(5)),
    "min_new_tokens": list(range(8)),
    "max_new_tokens": list(range(1, 8)),
    "mirostat_tau": grid(1, 6, 11),
    "min_keep": list(range(6)),
    "seed": list(range(6)),
}


def regenerated(trace, name, values):
    def same(value):
        try:
            return trace.rerun(**{name: value}).text == trace.text
        except ValueError:
            return False

    ends, current = [], getattr(trace.settings, name)
    for side in ([v for v in values[::-1] if v < current], [v for v in values if v > current]):
        end = current
        for value in side:
            if not same(value):
                break
            end = value
        ends.append(end)
    return tuple(ends)


def random_trace(case):
    rng = random.Random(case)
    preset = rng.choice([None, None, None, "llama.cpp", "vllm", "ctranslate2", "internlm"])
    names = [name for name in GRIDS if dk.Settings(preset).engine.has(name)]
    settings = {name: rng.choice(GRIDS[name][1:]) for name in rng.sample(names, 3)}
    settings |= {"max_new_tokens": 7, "preset": preset, "seed": case % 5}
    settings |= rng.choice(
        [
            {},
            {},
            {"order": ["top_p", "temperature", "top_k"]},
            {"forced_token_ids": [4]},
            {"num_return_sequences": 3},
            {"stop_strings": [" 1"]},
            {"stages": [lambda scores, history: scores.roll(1, -1)]},
            {"mirostat": 2} if "mirostat_tau" in names else {},
        ]
    )
    return dk.generate(toy(14, salt=case), [1, 3], **settings), names


@pytest.mark.slow
@pytest.mark.parametrize("case", range(14))
def test_every_range_agrees_with_really_regenerating(case):
    trace, names = random_trace(case)
    calls = trace.model.forward_calls
    trace.model.clear_cache()
    found = {name: dk.stable_range(trace, name, GRIDS[name]) for name in names}
    assert trace.model.forward_calls == calls
    assert found == {name: regenerated(trace, name, GRIDS[name]) for name in names}


def test_ranges_agree_with_regenerating_on_a_real_model(distil):
    trace = dk.generate(
        distil, "The keeper saw", max_new_tokens=6, temperature=0.8, top_k=40, top_p=0.9, seed=1
    )
    grids = {
        "temperature": grid(0.6, 1, 21),
        "top_k": list(range(0, 100, 5)),
        "top_p": grid(0.7, 1, 16),
        "repetition_penalty": grid(0.96, 1.1, 15),
    }
    for name, values in grids.items():
        low, high = dk.stable_range(trace, name, values)
        assert low < high
        assert (low, high) == regenerated(trace, name, values)


def test_the_range_of_a_cut_is_where_the_token_survives_and_no_rival_does():
    model = constant([math.log(p) for p in (0.4, 0.3, 0.2, 0.1)])
    picks = {
        seed: [dk.generate(model, [0], top_k=k, seed=seed, max_new_tokens=1) for k in (1, 2, 3, 4)]
        for seed in range(60)
    }
    runs = next(r for r in picks.values() if [t.token_ids[0] for t in r] == [0, 1, 1, 3])
    assert dk.stable_range(runs[1], "top_k", range(5)) == (2, 3)


def test_spans_grow_outwards_from_a_value_that_need_not_be_among_those_given():
    trace = dk.generate(constant([9.0, 0.0]), [0], temperature=0.55, seed=0, max_new_tokens=3)
    spans = list(stable_spans(trace, "temperature", np.array([0.7, 0.4, 0.5, 0.6, 0.5, 900])))
    assert spans == [(0.55, 0.55), (0.5, 0.55), (0.5, 0.6), (0.4, 0.6), (0.4, 0.7), (0.4, 0.7)]
    assert dk.stable_range(trace, "temperature", []) == (0.55, 0.55)


def test_a_wide_range_takes_a_few_replays_a_step_and_not_one_a_value(monkeypatch):
    trace = dk.generate(constant([12.0, 0, 0]), [0], top_p=0.5, seed=0, max_new_tokens=20)
    calls, real = [], stable.run_stages
    monkeypatch.setattr(stable, "run_stages", lambda *a: calls.append(1) or real(*a))
    assert dk.stable_range(trace, "top_p", grid(0.01, 0.99, 99)) == (0.01, 0.99)
    assert len(calls) <= 20 * 12


def test_another_token_that_ends_the_same_text_is_no_change():
    model = constant([0.0, -0.5, -9.0], tokens=["\n", "\n\n", "a"])
    traces = (dk.generate(model, [2], stop_strings="\n", seed=seed) for seed in range(20))
    trace = next(trace for trace in traces if trace.token_ids == [1])
    assert trace.rerun(top_k=1).token_ids == [0]
    assert dk.stable_range(trace, "top_k", [1, 2, 3]) == (0, 3)


def test_a_value_that_the_settings_refuse_ends_the_range():
    trace = dk.generate(constant([90.0, 0.0]), [0], preset="vllm", seed=0, max_new_tokens=2)
    assert dk.stable_range(trace, "temperature", [-1, 0, 1, 2, 3]) == (0, 2)


@pytest.mark.slow
@pytest.mark.parametrize("salt", range(6))
def test_a_range_for_beams_is_never_wider_than_the_truth(salt):
    trace = dk.generate(toy(6, salt=salt), [1], num_beams=3, max_new_tokens=6)
    grids = {"length_penalty": grid(-1, 3, 9), "num_beams": [1, 2, 3, 4]}
    for name, values in (grids | {"repetition_penalty": grid(0.8, 1.2, 9)}).items():
        low, high = dk.stable_range(trace, name, values)
        true_low, true_high = regenerated(trace, name, values)
        assert true_low <= low <= high <= true_high


@pytest.mark.slow
@pytest.mark.parametrize("early_stopping", [True, False, "never"])
def test_ranking_recorded_beams_again_equals_searching_again(early_stopping):
    outcomes = []
    for salt in range(8):
        trace = dk.generate(
            toy(4, salt=salt), [1], num_beams=3, early_stopping=early_stopping, max_new_tokens=8
        )
        for value in (-1, 0, 0.5, 1.5, 3):
            again = trace.rerun(length_penalty=value)
            same = again.text == trace.text and len(again.steps) <= len(trace.steps)
            assert (value in dk.stable_range(trace, "length_penalty", [value])) == same
            outcomes.append(same)
    assert set(outcomes) == {True, False}


def test_the_length_penalty_holds_until_another_finished_beam_wins():
    model = tree({(): {0: 0.6, 1: 0.4}, (1,): {1: 1.0}}, size=2, eos=0)
    trace = dk.generate(model, [1], num_beams=2, length_penalty=0, max_new_tokens=3)
    # log 0.6 against log 0.4 ÷ 3^penalty: they cross at 0.53.
    assert dk.stable_range(trace, "length_penalty", grid(-1, 1, 21)) == (-1, 0.5)


def test_a_cancelled_run_is_judged_on_its_text_so_far():
    steps = dk.stream(constant([9.0, 0.0]), [0], seed=0, mirostat=2)
    next(steps), next(steps), steps.close()
    assert dk.stable_range(steps.trace, "temperature", [0.5, 1.5]) == (0.5, 1.5)


@pytest.mark.parametrize("stop", [None, "x"])
def test_a_run_with_no_steps_is_stable_throughout(stop):
    trace = dk.stream(toy(), [1], seed=0, stop_strings=stop).trace
    assert dk.stable_range(trace, "temperature", [0.5, 1.5]) == (0.5, 1.5)


def test_another_engines_greedy_run_has_a_range_but_its_samples_do_not():
    model = constant([1.0, 0.0])
    greedy = replace(dk.generate(model, [1], do_sample=False, max_new_tokens=2), engine="other")
    assert dk.stable_range(greedy, "presence_penalty", [0.5, 0.9, 1.1]) == (0, 0.9)
    single = replace(greedy.rerun(do_sample=True, top_k=1), engine="other")
    assert dk.stable_range(single, "temperature", [0.5, 2]) == (0.5, 2)
    with pytest.raises(ValueError, match="random numbers of other"):
        stable_spans(replace(dk.generate(model, [1]), engine="other"), "top_k", [1])


def test_approximate_steps_are_refused():
    trace = dk.generate(toy(400), [1], max_new_tokens=2, max_trace_bytes=0, seed=0)
    with pytest.raises(ValueError, match="approximate"):
        stable_spans(trace, "temperature", [0.5])


def test_a_stage_known_only_by_its_effect_allows_later_changes_alone(tmp_path):
    model, stages = constant([9.0, 0.0]), [lambda scores, history: scores * 2]
    dk.generate(model, [0], stages=stages, seed=0, max_new_tokens=3).save(tmp_path / "t")
    trace = dk.Trace.load(tmp_path / "t")
    assert dk.stable_range(trace, "temperature", [0.5, 2]) == (0.5, 2)
    with pytest.raises(ValueError, match="recorded effect"):
        dk.stable_range(trace, "repetition_penalty", [1.1])


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("temprature", [1], "Did you mean 'temperature'"),
        ("stop_strings", [1], "is a number"),
        ("max_input_length", [1], "changes the prompt"),
        ("top_p", 0.5, "list of numbers"),
        ("top_p", ["0.5"], "must be a number"),
        ("top_p", [math.nan], "must be a number"),
    ],
)
def test_bad_input_is_refused_with_its_cause(name, values, message):
    with pytest.raises(ValueError, match=message):
        dk.stable_range(dk.generate(toy(), [1], seed=0), name, values)


@pytest.mark.parametrize("settings", [{"max_length": 3}, {"preset": "internlm"}])
def test_an_overridden_length_limit_spans_the_limit_in_effect(settings):
    trace = dk.generate(toy(eos=None), [1, 3], max_new_tokens=6, seed=0, **settings)
    assert dk.stable_range(trace, "max_length", range(3, 30)) == (8, 8)
    assert trace.rerun(max_length=8).text == trace.text


def seeded(scores, history):
    return scores.roll(history.seed % 2, -1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")
@pytest.mark.parametrize("preset", [None, "llama.cpp"])
def test_no_value_inside_a_stable_range_changes_the_text_of_a_rerun(preset):
    grids = {
        "seed": range(8),
        "temperature": [0, 0.2, 0.6, 1.0, 1.6],
        "top_k": range(8),
        "top_p": [0.2, 0.5, 0.7, 0.9, 1.0],
        "min_p": [0, 0.05, 0.2, 0.5],
        "typical_p": [0.3, 0.6, 0.9, 1.0],
        "top_n_sigma": [0, 0.5, 1.0, 2.0],
        "xtc_probability": [0, 0.3, 0.6, 1.0],
        "xtc_threshold": [0.02, 0.1, 0.3, 0.6],
        "min_keep": range(5),
        "repetition_penalty": [0.8, 1.0, 1.3, 2.0],
        "presence_penalty": [-1.0, 0, 0.5, 2.0],
    } | ({} if preset else {"top_h": [0.2, 0.4, 0.6, 0.8, 1.0], "min_new_tokens": range(4)})
    rng, widened = random.Random(0), 0
    for trial in range(60):
        names = ["xtc_probability", "seed", *rng.sample(list(grids), 3)]
        settings = {"temperature": 0} if trial % 2 else {}
        settings |= {name: rng.choice(grids[name]) for name in names}
        settings |= {"stages": [seeded]} if trial % 7 == 0 else {}
        trace = dk.generate(toy(salt=trial), [1], preset=preset, max_new_tokens=4, **settings)
        for name in {"temperature", *names}:
            low, high = dk.stable_range(trace, name, grids[name])
            widened += low < high
            for value in (v for v in grids[name] if low <= v <= high):
                assert trace.rerun(**{name: value}).text == trace.text, (settings, name, value)
    assert widened > 100
