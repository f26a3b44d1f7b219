"""Beam search against transformers, against brute force, and by hand."""

import itertools
import math
import random
from collections import Counter

import pytest
import torch
from helpers import DISTILGPT2, FLAN, reference, tiny, toy, tree
from scipy import stats

import decodekit as dk

# Token 0 is the prompt and 5 is EOS. Greedy takes 1 and then 3; the best text is 2, 4.
GARDEN = {
    (): {1: 0.45, 3: 0.3, 2: 0.25},
    (1,): {3: 0.4, 4: 0.35, 5: 0.25},
    (3,): {1: 0.7, 2: 0.3},
    (2,): {4: 1.0},
}


def garden(**settings):
    options = {"num_beams": 2, "length_penalty": 0, "max_new_tokens": 4} | settings
    return dk.generate(tree(GARDEN, 6, eos=5), [0], **options)


def assert_equals_transformers(trace, hf_model, settings, **extra):
    ids, output = reference(hf_model, trace.prompt_ids, do_sample=False, **settings, **extra)
    assert [sequence.token_ids for sequence in trace.sequences] == ids, settings
    scores = [sequence.score for sequence in trace.sequences]
    assert scores == pytest.approx(output.sequences_scores.tolist(), abs=1e-3), settings


def random_settings(rng):
    beams = rng.randint(2, 6)
    optional = {
        "repetition_penalty": rng.uniform(0.8, 1.6),
        "no_repeat_ngram_size": rng.randint(1, 3),
        "min_new_tokens": rng.randint(1, 3),
        "suppress_tokens": rng.sample(range(3, 40), 3),
        "bad_words_ids": [rng.sample(range(3, 40), n) for n in (1, 2)],
    }
    return {
        "num_beams": beams,
        "num_return_sequences": rng.randint(1, beams),
        "max_new_tokens": rng.randint(3, 10),
        "length_penalty": rng.choice([-1.0, 0.0, 0.6, 1.0, 2.0]),
        "early_stopping": rng.choice([True, False, "never"]),
        "eos_token_id": rng.sample(range(2, 40), rng.choice([1, 2, 5, 9])),
    } | {name: value for name, value in optional.items() if rng.random() < 0.3}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen", "gemma", "t5"])
def test_44_random_configurations_each_equal_transformers(kind):
    hf, rng, early = tiny(kind), random.Random(kind), 0
    model = dk.load(hf)
    for case in range(44):
        settings = random_settings(rng)
        prompts = [rng.choices(range(3, 40), k=rng.randint(2, 6)) for _ in range(1 + (case < 8))]
        for trace in dk.generate_batch(model, prompts, **settings):
            assert_equals_transformers(trace, hf, settings)
            early += len(trace.steps) < settings["max_new_tokens"]
    assert early >= 3


@pytest.mark.parametrize("name", [DISTILGPT2, FLAN])
@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 2},
        {"num_beams": 4, "num_return_sequences": 4, "no_repeat_ngram_size": 2},
        {"num_beams": 3, "length_penalty": 2.0, "early_stopping": "never", "min_new_tokens": 3},
        {"num_beams": 3, "length_penalty": 0.0, "early_stopping": True, "eos_token_id": [1, 5, 13]},
        {"num_beams": 3, "num_return_sequences": 2, "repetition_penalty": 1.4},
        {"num_beams": 3, "num_return_sequences": 3, "stop_strings": ["the", "river"]},
    ],
    ids=str,
)
def test_real_models_equal_transformers_in_a_batch(real, name, settings):
    model, settings = real(name), settings | {"max_new_tokens": 7}
    extra = {"tokenizer": model.tokenizer} if "stop_strings" in settings else {}
    for trace in dk.generate_batch(model, ["The boat is", "Where do fish live? In"], **settings):
        assert_equals_transformers(trace, model.hf_model, settings, **extra)


def every_text(model, tokens, steps):
    """Each complete output of a toy with EOS 2 -> its log-probability."""
    found = {}
    for length in range(1, steps + 1):
        for ids in itertools.product(tokens, repeat=length):
            if 2 not in ids[:-1] and (ids[-1] == 2 or length == steps):
                rows = torch.tensor([model.fn((1, *ids[:t])) for t in range(length)])
                found[ids] = float(rows.log_softmax(-1)[range(length), ids].sum())
    return found


def narrow(salt, size):
    """A toy that uses four tokens. The unused ones let the beam be wider than four."""
    inner = toy(4, salt=salt, scale=1).fn
    return dk.FunctionModel(lambda ids: inner(ids) + [-math.inf] * (size - 4), size, 2)


@pytest.mark.parametrize("alpha", [0, 0.7, 1, 2])
@pytest.mark.parametrize("salt", range(3))
def test_a_beam_wide_enough_to_hold_everything_equals_brute_force(salt, alpha):
    model = narrow(salt, 128)
    scores = {ids: s / len(ids) ** alpha for ids, s in every_text(model, range(4), 4).items()}
    trace = dk.generate(
        model, [1], num_beams=128, num_return_sequences=128, max_new_tokens=4, length_penalty=alpha
    )
    assert len(trace.sequences) == len(scores) == 121
    assert {tuple(s.token_ids): s.score for s in trace.sequences} == pytest.approx(scores, abs=1e-5)
    assert tuple(trace.token_ids) == max(scores, key=scores.get)


def test_a_beam_as_wide_as_the_vocabulary_is_exact_for_two_tokens():
    texts = every_text(toy(), range(12), 2)
    trace = dk.generate(toy(), [1], num_beams=12, max_new_tokens=2, length_penalty=0)
    assert tuple(trace.token_ids) == max(texts, key=texts.get)


def assert_pairs_are_drawn_without_replacement(probs, pairs):
    """Chi-squared over ordered pairs, which fixes every inclusion frequency too."""
    counts = Counter(pairs)
    expected = {
        (a, b): len(pairs) * probs[a] * probs[b] / (1 - probs[a])
        for a, b in itertools.permutations(probs, 2)
    }
    assert set(counts) <= set(expected)
    statistic = sum((counts[pair] - e) ** 2 / e for pair, e in expected.items())
    assert stats.chi2.sf(statistic, len(expected) - 1) > 1e-3


@pytest.mark.slow
def test_stochastic_beams_sample_whole_sequences_without_replacement():
    branches = {(): {1: 0.5, 2: 0.3, 3: 0.2}, (1,): {1: 0.6, 3: 0.4}, (2,): {1: 0.5, 2: 0.5}}
    probs = {(3,): 0.2, (1, 1): 0.3, (1, 3): 0.2, (2, 1): 0.15, (2, 2): 0.15}
    model = tree(branches, 4, eos=3)
    settings = dk.Settings(num_beams=2, num_return_sequences=2, stochastic_beams=True)
    traces = (dk.generate(model, [0], settings, max_new_tokens=2, seed=s) for s in range(1200))
    pairs = [tuple(tuple(s.token_ids) for s in trace.sequences) for trace in traces]
    assert_pairs_are_drawn_without_replacement(probs, pairs)
    for a, p in probs.items():
        included = p + sum(q * p / (1 - q) for b, q in probs.items() if b != a)
        assert sum(a in pair for pair in pairs) / 1200 == pytest.approx(included, abs=0.045)


def test_wide_stochastic_beams_return_every_text_once():
    trace = garden(num_beams=6, num_return_sequences=6, stochastic_beams=True, length_penalty=1)
    probs = sorted(math.exp(sequence.score) for sequence in trace.sequences)
    assert probs == pytest.approx([0.09, 0.1125, 0.1575, 0.18, 0.21, 0.25])


@pytest.mark.parametrize("search", [{}, {"do_sample": True}, {"stochastic_beams": True}], ids=str)
def test_a_beam_with_no_token_left_dies_and_the_others_go_on(search):
    trace = garden(num_beams=3, suppress_tokens=[4], length_penalty=1, seed=0, **search)
    assert trace.finish_reason == "eos"
    assert trace.token_ids[0] != 2


@pytest.mark.parametrize("search", [{}, {"do_sample": True}, {"stochastic_beams": True}], ids=str)
def test_when_every_beam_dies_the_finished_ones_are_returned(search, tmp_path):
    model = tree(
        {(): {1: 0.6, 2: 0.4}, (1,): {5: 0.5, 3: 0.5}, (2,): {3: 1.0}}
        | {(first, 3): {4: 1.0} for first in (1, 2)},
        6,
        eos=5,
    )
    trace = dk.generate(model, [0], num_beams=3, suppress_tokens=[4], seed=0, **search)
    assert (trace.token_ids, trace.finish_reason) == ([1, 5], "eos")
    assert "".join(step.text for step in trace.steps) == trace.text == " 1"
    last = trace.steps[-1]
    assert [(c.token, c.fate) for c in last.beams] == [(4, "pruned")] * 2
    assert last.distribution().removed_by(4) == "suppress_tokens"
    trace.save(tmp_path / "trace")
    assert dk.Trace.load(tmp_path / "trace").to_frame().equals(trace.to_frame())
    assert dk.stable_range(trace, "length_penalty", [0, 2]) == (0, 2)
    with pytest.raises(ValueError, match="No token is left at step 2"):
        trace.rerun(min_new_tokens=2)  # now none has finished


@pytest.mark.slow
def test_beam_sampling_draws_candidates_from_the_softmax_of_the_sums():
    probs = dict(enumerate([0.35, 0.25, 0.2, 0.12, 0.08]))
    model, left_out = tree({(): probs}, 5), Counter()
    for seed in range(800):
        trace = dk.generate(model, [0], num_beams=2, do_sample=True, max_new_tokens=1, seed=seed)
        drawn = [candidate.token_id for candidate in trace.steps[0].beams]
        assert drawn == sorted(set(drawn))  # four distinct tokens, ranked by their sums
        left_out.update(set(probs) - set(drawn))
    expected = Counter()
    for order in itertools.permutations(probs):
        chances = (probs[i] / sum(probs[j] for j in order[at:]) for at, i in enumerate(order))
        expected[order[-1]] += 800 * math.prod(chances)
    assert stats.chisquare([left_out[i] for i in probs], [expected[i] for i in probs]).pvalue > 1e-3


@pytest.mark.parametrize("temperature", [0.6, 1.5])
def test_beam_sampling_equals_transformers_when_the_filters_leave_no_choice(temperature):
    hf = tiny("llama")
    settings = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 6, "top_k": 2}
    settings |= {"do_sample": True, "temperature": temperature, "min_new_tokens": 5}
    # One ending per beam, because transformers 5.17 picks among more in the order of its draws.
    settings |= {"forced_eos_token_id": 2}
    trace = dk.generate(dk.load(hf), [1, 7], **settings)
    with torch.random.fork_rng():
        ids, output = reference(hf, [1, 7], **settings)
    assert [sequence.token_ids for sequence in trace.sequences] == ids
    scores = [sequence.score for sequence in trace.sequences]
    assert scores == pytest.approx(output.sequences_scores.tolist(), abs=1e-3)


def test_each_candidate_has_its_parent_sum_fate_and_margin():
    trace = garden()
    step = trace.steps[1]
    assert [(c.parent, c.token_id, c.fate) for c in step.beams] == [
        (1, 1, "kept"),
        (0, 3, "kept"),
        (0, 4, "pruned"),
        (0, 5, "pruned"),  # an ending outside the best two does not count
    ]
    sums = [0.21, 0.18, 0.1575, 0.1125]
    assert [math.exp(c.sum) for c in step.beams] == pytest.approx(sums)
    assert [math.exp(c.logprob) for c in step.beams] == pytest.approx([0.7, 0.4, 0.35, 0.25])
    assert math.exp(step.line) == pytest.approx(0.18)
    assert [math.exp(c.margin) for c in step.beams] == pytest.approx([s / 0.18 for s in sums])
    frame = trace.to_frame()
    assert frame["fate"].value_counts().to_dict() == {"kept": 4, "pruned": 3, "finished": 2}
    assert frame.query("step == 1")["margin"].tolist() == [c.margin for c in step.beams]
    assert (trace.token_ids, trace.sequences[0].rows) == ([3, 1, 5], [0, 1, 0])


def test_a_better_ending_evicts_the_worst_of_a_full_pool():
    branches = {(): {1: 0.8, 3: 0.2}, (1,): {1: 0.9, 3: 0.1}, (1, 1): {3: 1.0}}
    trace = dk.generate(tree(branches, 4, eos=3), [0], num_beams=2, length_penalty=0)
    assert [[s.token_ids for s in step.pool] for step in trace.steps] == [
        [[3]],
        [[3], [1, 3]],
        [[1, 1, 3], [3]],
    ]
    assert [[s.token_ids for s in step.evicted] for step in trace.steps] == [[], [], [[1, 3]]]


def test_the_three_early_stopping_modes():
    branches = {(): {3: 0.6, 1: 0.4}, (1,): {3: 0.6, 1: 0.4}}
    branches |= {(1,) * n: {1: 1.0} for n in range(2, 7)}
    model = tree(branches, 4, eos=3)

    def winner(mode, alpha):
        options = {"early_stopping": mode, "length_penalty": alpha, "max_new_tokens": 8}
        return dk.generate(model, [0], num_beams=2, **options).token_ids

    # After two steps the pool is full, and the live beam trails until its length pays off.
    assert winner(True, 1) == winner(False, 1) == [3]
    assert winner("never", 1) == [1] * 7 + [3]
    assert winner("never", 0) == [3]


def test_beams_stream_only_the_text_on_which_all_agree():
    steps = dk.stream(tree(GARDEN, 6, eos=5), [0], num_beams=2)
    assert [step.text for step in steps] == [" ", "", "3 1"]


def test_follow_tells_a_search_error_from_the_models_preference():
    trace = garden()
    lost = trace.follow([2, 4])
    assert (lost.verdict, lost.pruned_at, lost.completion) == ("search error", 0, " 2 4")
    assert lost.search_error
    numbers = [lost.margin, lost.score, lost.winner_score]
    assert numbers == pytest.approx([math.log(p) for p in (0.25 / 0.3, 0.25, 0.21)])
    assert garden(num_beams=3).token_ids == [2, 4, 5]
    worse = trace.follow(" 3 2")  # never among the recorded candidates
    assert (worse.verdict, worse.pruned_at) == ("model prefers winner", 1)
    assert worse.margin == pytest.approx(math.log(0.09 / 0.18))
    assert trace.follow([3]).verdict == "won"
    runner_up = trace.follow([1, 3, 5])
    assert (runner_up.verdict, runner_up.pruned_at) == ("model prefers winner", None)


def test_follow_measures_an_ending_against_the_line_for_endings():
    branches = {(): {5: 0.4, 1: 0.25, 2: 0.15, 3: 0.1, 0: 0.05, 6: 0.03, 4: 0.02}}
    trace = dk.generate(tree(branches, 7, eos=5), [0], num_beams=2, eos_token_id=[4, 5])
    assert trace.follow([4]).margin == pytest.approx(math.log(0.02 / 0.25))


def test_follow_names_what_rules_a_text_out_at_any_width():
    assert garden(suppress_tokens=[2]).follow([2]).removed_by == "suppress_tokens"
    assert garden(suppress_tokens=[2]).follow([4]).removed_by == "model"
    assert garden().fork(0, 1).follow([2]).removed_by == "forced_token_ids"
    late = dk.generate(toy(eos=None), [1], num_beams=2, no_repeat_ngram_size=1, max_new_tokens=4)
    unlikely = int(late.steps[0].logits[0, 2:].argmin()) + 2
    found = late.follow([unlikely, unlikely])
    assert (found.pruned_at, found.removed_by) == (0, "no_repeat_ngram_size")


def test_follow_refuses_what_it_cannot_answer():
    for wanted, message in [("", "empty"), ([6], "outside"), ([1] * 5, "allowed 4")]:
        with pytest.raises(ValueError, match=message):
            garden().follow(wanted)
    with pytest.raises(ValueError, match="needs a beam search"):
        garden(num_beams=1, length_penalty=1).follow([1])


def test_follow_can_ask_for_a_text_that_ends_and_names_the_winner():
    branches = {(): {1: 0.9, 2: 0.1}, (1,): {2: 0.8, 0: 0.2}, (1, 2): {0: 1.0}}
    trace = dk.generate(tree(branches, 3, eos=0), [1], num_beams=2, max_new_tokens=4)
    assert trace.follow(" 1").verdict == "won"
    found = trace.follow(" 1", ends=True)
    assert (found.verdict, found.token_ids, found.winner) == (
        "model prefers winner",
        [1, 0],
        " 1 2",
    )
    assert found.score == pytest.approx(math.log(0.18) / 2)
    assert "The winner is “ 1 2”. The text was read as ·1|·0; other tokens" in found.message
    assert trace.follow(" 1 2", ends=True).verdict == "won"
    with pytest.raises(ValueError, match="no eos_token_id"):
        trace.rerun(eos_token_id=None).follow(" 1", ends=True)


def test_follow_points_out_a_missing_space():
    model = dk.FunctionModel(lambda ids: [2.0, 0.0, 1.0], 3, tokens=[" a", "a", " b"])
    trace = dk.generate(model, " a", num_beams=2, max_new_tokens=2)
    assert "lacks the leading space" in trace.follow("a").message
    assert "lacks the leading space" not in trace.follow(" b").message


def test_text_that_becomes_the_unknown_token_draws_a_warning(real):
    trace = dk.generate(real(FLAN), "Say hello.", num_beams=2, max_new_tokens=4)
    with pytest.warns(UserWarning, match="read as <unk>"):
        assert "unknown token" in trace.follow("漢").message
    with pytest.warns(UserWarning, match="read as <unk>"):
        dk.score(trace.model, "Say hello.", "漢")
