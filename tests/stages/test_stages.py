"""Every stage against values worked out by hand."""

import math
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import transformers as tf
from helpers import constant, toy

import decodekit as dk
from decodekit.stages.ranking import top
from decodekit.tokens.vocabulary import Vocabulary

INF = math.inf
HALVES = [math.log(p) for p in (0.5, 0.25, 0.125, 0.125)]
TENTHS = [math.log(p) for p in (0.4, 0.3, 0.2, 0.1)]  # entropy 1.280


def kept(logits, history=(), **settings):
    return dk.distribution(logits, history, **settings).final.keep.nonzero().flatten().tolist()


def scores(logits, history=(), **settings):
    return dk.distribution(logits, history, **settings).final.scores.tolist()


def test_with_no_settings_there_is_no_stage():
    d = dk.distribution(HALVES)
    assert d.stages == ()
    assert d.probs.tolist() == pytest.approx([0.5, 0.25, 0.125, 0.125])


def test_temperature_raises_probabilities_to_a_power():
    probs = dk.distribution(TENTHS, temperature=0.5).probs
    assert probs.tolist() == pytest.approx([16 / 30, 9 / 30, 4 / 30, 1 / 30])


def test_temperature_zero_takes_the_lowest_of_tied_ids():
    assert kept([1, 4, 4], temperature=0) == [1]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"top_k": 2}, [0, 1]),
        ({"top_p": 0}, [0]),
        ({"top_p": 0.69}, [0, 1]),
        ({"top_p": 0.71}, [0, 1, 2]),
        ({"top_k": 2, "top_p": 0.55}, [0]),  # 0.4 is 0.57 of what top-k leaves
        ({"min_p": 0.49}, [0, 1, 2]),
        ({"min_p": 1}, [0]),
        # Surprises are 0.92, 1.20, 1.61 and 2.30, so ids 1, 2, 0, 3 are nearest the entropy.
        ({"typical_p": 0.25}, [1]),
        ({"typical_p": 0.45}, [1, 2]),
        ({"typical_p": 0.55}, [0, 1, 2]),
        ({"epsilon_cutoff": 0.25}, [0, 1]),
        ({"epsilon_cutoff": 0.9}, [0]),
        ({"eta_cutoff": 0.25}, [0, 1, 2]),  # the cut is √0.25 · e^-1.28 = 0.139
        ({"eta_cutoff": 0.64}, [0, 1]),  # 0.222
        ({"top_h": 0.6}, [0, 1]),  # shares of the entropy add up to 0.29, 0.57, 0.82, 1
        ({"top_h": 0.55}, [0]),
        ({"top_h": 0.01}, [0]),
        ({"top_p": 0.1, "min_keep": 3}, [0, 1, 2]),
        ({"min_p": 0.9, "min_keep": 2}, [0, 1]),
        ({"top_k": 1, "min_keep": 9}, [0, 1, 2, 3]),
    ],
    ids=str,
)
def test_filters_keep_what_their_definitions_say(settings, expected):
    assert kept(TENTHS, **settings) == expected


def test_top_n_sigma_uses_the_population_deviation_of_the_survivors():
    logits = [2, 4, 4, 4, 5, 5, 7, 9, -INF]  # σ = 2; the sample deviation would be 2.14
    assert kept(logits, top_n_sigma=1) == [6, 7]
    assert kept(logits, top_n_sigma=1.95) == [6, 7]
    assert kept(logits, top_n_sigma=2) == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"xtc_threshold": 0.15}, [2, 3]),
        ({"xtc_threshold": 0.25}, [1, 2, 3]),
        ({"xtc_threshold": 0.35}, [0, 1, 2, 3]),
        ({"xtc_threshold": 0.15, "min_keep": 3}, [0, 1, 2, 3]),
    ],
    ids=str,
)
def test_xtc_leaves_only_the_weakest_of_the_top_choices(settings, expected):
    assert kept(TENTHS, xtc_probability=1, **settings) == expected


def test_xtc_acts_as_often_as_asked_and_replays_the_same_coin():
    trace = dk.generate(
        constant(TENTHS), [0], xtc_probability=0.3, xtc_threshold=0.15, max_new_tokens=400, seed=0
    )
    acted = [step for step in trace.steps if step.distribution().final.survivors == 2]
    assert len(acted) == pytest.approx(120, abs=3 * math.sqrt(400 * 0.3 * 0.7))
    assert {step.token_id for step in acted} == {2, 3}


def test_mirostat_follows_its_update_rule():
    probs, tau, eta = [0.4, 0.25, 0.15, 0.1, 0.06, 0.04], 1.5, 0.4
    model = constant([math.log(p) for p in probs])
    trace = dk.generate(
        model, [0], mirostat=2, mirostat_tau=tau, mirostat_eta=eta, max_new_tokens=60, seed=1
    )
    mu, sizes = 2 * tau, set()
    for step in trace.steps:
        alive = [p for p in probs if -math.log2(p) <= mu] or probs[:1]
        assert step.distribution().final.survivors == len(alive)
        mu -= eta * (-math.log2(probs[step.token_id] / sum(alive)) - tau)
        sizes.add(len(alive))
    assert len(sizes) > 2


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"repetition_penalty": 2}, [2, -8, 2, 4]),
        ({"repetition_penalty": 2, "penalize_prompt": False}, [4, -8, 2, 4]),
        ({"repetition_penalty": 2, "repeat_last_n": 1}, [4, -4, 2, 4]),
        ({"frequency_penalty": 0.5}, [4, -5, 3.5, 4]),
        ({"frequency_penalty": 0.5, "repeat_last_n": 2}, [4, -4.5, 3.5, 4]),
        ({"frequency_penalty": 0.5, "penalize_prompt": True}, [3.5, -5, 3.5, 4]),
        ({"frequency_penalty": 0.5, "repeat_last_n": 99}, [4, -5, 3.5, 4]),
        ({"presence_penalty": 0.5}, [4, -4.5, 3.5, 4]),
        ({"presence_penalty": -1, "penalize_prompt": True}, [5, -3, 5, 4]),
        ({"repetition_penalty": 2, "frequency_penalty": 1, "presence_penalty": 1}, [2, -11, 0, 4]),
    ],
    ids=str,
)
def test_penalties_see_their_window_of_the_history(settings, expected):
    assert scores([4, -4, 4, 4], [1, 1, 2], prompt=[0], **settings) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {3: -2, 4: -1}),  # 3 followed "0 1 2", and 4 followed "1 2"
        ({"dry_allowed_length": 3}, {3: -1}),
        ({"dry_allowed_length": 1}, {3: -4, 4: -2}),
        ({"dry_penalty_last_n": 9}, {3: -1, 4: -1}),  # the first 0 is out of sight
        ({"penalize_prompt": False}, {4: -1}),
        ({"dry_sequence_breakers": "a"}, {3: -1, 4: -1}),  # a phrase cannot reach past id 0
        ({"dry_sequence_breakers": "d"}, {4: -1}),  # a breaker is never penalised
        ({"dry_sequence_breakers": "b"}, {}),
    ],
    ids=str,
)
def test_dry_penalises_by_the_longest_repeated_phrase(settings, expected):
    vocabulary = Vocabulary(5, [b"a", b"b", b"c", b"d", b"e"])
    options = {"prompt": [0, 1, 2, 3], "vocabulary": vocabulary, "dry_multiplier": 1, "dry_base": 2}
    result = scores([0] * 5, [1, 2, 4, 0, 1, 2], **options | settings)
    assert result == pytest.approx([expected.get(i, 0) for i in range(5)])


def test_dry_stays_finite_on_an_endless_repeat():
    d = dk.distribution([0, 0], [0] * 900, dry_multiplier=5, dry_penalty_last_n=-1)
    assert d.final.keep.all()
    assert d.probs.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"no_repeat_ngram_size": 1}, [3, 4]),
        ({"no_repeat_ngram_size": 2}, [0, 1, 3, 4]),
        ({"no_repeat_ngram_size": 3}, [0, 1, 3, 4]),
        ({"no_repeat_ngram_size": 4}, [0, 1, 2, 3, 4]),
        ({"no_repeat_ngram_size": 99}, [0, 1, 2, 3, 4]),
        ({"no_repeat_ngram_size": 2, "penalize_prompt": False}, [0, 1, 2, 3, 4]),
        ({"suppress_tokens": [1, 3]}, [0, 2, 4]),
        ({"allowed_token_ids": [1, 3]}, [1, 3]),
        ({"logit_bias": {2: -INF, 3: -50}}, [0, 1, 3, 4]),
        ({"bad_words_ids": [[3], [2, 0, 1, 4], [2, 0]]}, [0, 1, 2]),
        ({"min_new_tokens": 3, "eos_token_id": [3, 4]}, [0, 1, 2]),
        ({"min_new_tokens": 2, "eos_token_id": [3, 4]}, [0, 1, 2, 3, 4]),
        ({"min_length": 6, "eos_token_id": 4}, [0, 1, 2, 3]),
        ({"min_length": 5, "eos_token_id": 4}, [0, 1, 2, 3, 4]),
        ({"forced_eos_token_id": 4, "max_new_tokens": 3}, [4]),
        ({"forced_eos_token_id": 4, "max_new_tokens": 4}, [0, 1, 2, 3, 4]),
    ],
    ids=str,
)
def test_bans(settings, expected):
    assert kept([0] * 5, [0, 1], prompt=[0, 1, 2], **settings) == expected


def test_first_token_rules_act_once():
    greedy = partial(dk.generate, constant([3.0, 2, 1]), [0], temperature=0, max_new_tokens=3)
    assert greedy(begin_suppress_tokens=[0]).token_ids == [1, 0, 0]
    assert greedy(begin_suppress_tokens=[0], forced_bos_token_id=2).token_ids == [2, 1, 0]


def test_order_moves_only_the_named_stages():
    settings = {"temperature": 0.5, "top_k": 3, "top_p": 0.5}
    d = dk.distribution(TENTHS, order=["top_p", "temperature"], **settings)
    assert [stage.name for stage in d.stages] == ["top_p", "top_k", "temperature"]
    assert d.probs.tolist() == pytest.approx([16 / 25, 9 / 25, 0, 0])
    assert kept(TENTHS, **settings) == [0]
    with pytest.raises(ValueError, match="Did you mean 'top_p'"):
        dk.distribution(TENTHS, order=["topp"])


def test_a_distribution_says_which_stage_removed_each_token():
    d = dk.distribution([*TENTHS, -INF], suppress_tokens=[0], top_k=2, top_p=0.5)
    assert list(map(d.removed_by, range(5))) == ["suppress_tokens", None, "top_p", "top_k", "model"]
    assert [d.rank(i) for i in range(5)] == [1, 2, 3, 4, 5]
    assert d.to_frame(2)["top_k"].tolist() == pytest.approx([0, 0.6])
    assert repr(d) == "Distribution(raw 4 → suppress_tokens 3 → top_k 2 → top_p 1)"


def test_a_token_that_came_back_is_blamed_on_the_stage_that_removed_it_again():
    d = dk.distribution([1, 2, 3], suppress_tokens=[0], stages=lambda s: s.clamp(min=0), top_k=2)
    assert d.removed_by(0) == "top_k"


def no_echo(scores, history):
    return scores.scatter_(-1, history.ids[:, -1:], -INF)


@dataclass(frozen=True)
class Late(dk.Stage):
    name = "late"

    def __call__(self, scores, history):
        return no_echo(scores, history)


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return x * self.weight


def test_a_custom_stage_runs_before_temperature_and_can_be_moved():
    settings = {"stages": [no_echo], "temperature": 0.5, "top_k": 2, "repetition_penalty": 1.1}
    names = [stage.name for stage in dk.distribution(TENTHS, [0], **settings).stages]
    assert names == ["repetition_penalty", "no_echo", "temperature", "top_k"]
    assert kept(TENTHS, [0], **settings) == [1, 2]
    assert kept(TENTHS, [0], order=["top_k", "no_echo"], **settings) == [1]


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (no_echo, [1, -INF, 3]),
        (Late(), [1, -INF, 3]),
        (Late(from_step=2), [1, -2, 3]),
        (lambda *arguments: no_echo(*arguments), [1, -INF, 3]),
        (lambda scores, history=None: no_echo(scores, history), [1, -INF, 3]),
        (lambda logits, history: no_echo(logits, history), [1, -INF, 3]),
        (lambda scores, gain=2: scores * gain, [2, -4, 6]),
        (partial(lambda scores, gain: scores * gain, gain=2), [2, -4, 6]),
        (Scale(), [2, -4, 6]),
        (torch.nn.ReLU(inplace=True), [1, 0, 3]),
        (torch.abs, [1, 2, 3]),
        (lambda ids, logits: logits.half() + ids, [2, -1, 4]),
        (tf.RepetitionPenaltyLogitsProcessor(2.0), [1, -4, 3]),
        (tf.LogitsProcessorList([tf.TopKLogitsWarper(2), tf.TopKLogitsWarper(1)]), [-INF, -INF, 3]),
    ],
)
def test_functions_modules_and_transformers_processors_are_stages(stage, expected):
    d = dk.distribution([1, -2, 3], [1], stages=stage)
    assert d.final.scores.tolist() == expected
    assert d.final.scores.dtype == torch.float32
    assert not d.final.scores.requires_grad
    assert d.raw.scores.tolist() == [1, -2, 3]


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (lambda scores: None, "must return scores shaped .1, 3., not NoneType"),
        (lambda scores: scores[0], r"shaped \[1, 3\], not \[3\]"),
        (lambda scores: scores > 0, "not torch.bool"),
        (lambda scores: scores.log(), "scores from lambda contain NaN at step 0"),
        (lambda scores: scores / 0, r"scores from lambda contain \+inf"),
        (lambda scores: scores - INF, "lambda removed them all"),
        (Scale, "is a class"),
        ("top_k", "stages must be a list of callables"),
    ],
)
def test_a_faulty_stage_is_named(stage, message):
    with pytest.raises(ValueError, match=message):
        dk.distribution([1, -2, 3], stages=[stage])


def test_a_stage_with_state_is_called_once_a_step_and_replayed_from_its_record():
    calls = []

    def rotate(scores, history):
        calls.append(history.position)
        scores[:, len(calls) + 2] += 100
        history.ids.zero_()
        return scores

    trace = dk.generate(toy(), [1], stages=[rotate], max_new_tokens=4, seed=0)
    assert trace.token_ids == [3, 4, 5, 6]
    assert [int(step.distribution().probs.argmax()) for step in trace.steps] == [3, 4, 5, 6]
    assert calls == [0, 1, 2, 3]


@pytest.mark.parametrize("size", [7, 600, 50_257])
@pytest.mark.parametrize("n", [1, 51, 128, 20_000])
def test_the_fast_ranking_equals_topk(size, n):
    keys = torch.randn(3, size, generator=torch.Generator().manual_seed(n))
    keys[0, -1] = 9  # past the last whole fold
    keys[1] = keys[1].round()
    keys[2, 5:] = -math.inf
    values, ids = top(keys, n)
    assert torch.equal(values, keys.topk(min(n, size)).values)
    assert torch.equal(keys.gather(-1, ids), values)
    assert all(len(set(row)) == len(row) for row in ids.tolist())


@pytest.mark.parametrize("setting", [{"min_p": 0.9}, {"typical_p": 0.1}])
def test_min_keep_splits_ties_as_transformers_does(setting):
    assert dk.distribution([5, 1, 1, 1], min_keep=2, **setting).final.survivors == 2


@pytest.mark.parametrize("k", [2, 50, 5_000])
def test_a_nan_from_a_stage_is_not_hidden_by_top_k(k):
    def broken(scores):
        return scores.index_fill(-1, torch.tensor(7), math.nan)

    with pytest.raises(ValueError, match="broken contain NaN"):
        dk.distribution(torch.arange(9_000.0), stages=[broken], top_k=k)
