"""Draws follow the distribution, and the noise belongs to (seed, sample, position, token)."""

import random

import numpy as np
import pytest
import torch
from helpers import constant, toy
from scipy import stats

import decodekit as dk
from decodekit.draw.noise import coin, gumbel, to_gumbel

LOGITS = [2.0, 1.5, 0.3, 1.0, -1.0, 0.0]
LEVEL = 1e-3


def drawn(samples, steps, seed=0, **settings):
    """[samples, steps] ids from a model whose logits never change."""
    trace = dk.generate(
        constant(LOGITS),
        [0],
        num_return_sequences=samples,
        max_new_tokens=steps,
        seed=seed,
        **settings,
    )
    return np.array([sequence.token_ids for sequence in trace.sequences])


def independent(a, b):
    return stats.chi2_contingency(stats.contingency.crosstab(a, b).count).pvalue > LEVEL


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.6}, {"top_k": 3}, {"top_p": 0.8, "temperature": 1.4}, {"min_p": 0.2}],
    ids=str,
)
def test_draws_follow_the_final_probabilities(settings):
    probs = dk.distribution(LOGITS, **settings).probs.double().numpy()
    counts = np.bincount(drawn(4000, 1, **settings)[:, 0], minlength=len(LOGITS))
    assert not counts[probs == 0].any()
    expected = probs[probs > 0] / probs.sum() * 4000
    assert stats.chisquare(counts[probs > 0], expected).pvalue > LEVEL


def test_draws_from_real_logits_follow_the_final_probabilities(distil):
    settings = {"top_k": 12, "temperature": 1.2, "max_new_tokens": 1, "num_return_sequences": 200}
    steps = [dk.generate(distil, "The", seed=seed, **settings).steps[0] for seed in range(3)]
    probs = steps[0].distribution().probs.double().numpy()
    counts = np.bincount([i for step in steps for i in step.token_ids], minlength=len(probs))
    assert counts[probs > 0].sum() == 600
    assert stats.chisquare(counts[probs > 0], probs[probs > 0] / probs.sum() * 600).pvalue > LEVEL


def test_positions_samples_and_seeds_are_independent():
    ids = drawn(3000, 3, top_k=4)
    assert independent(ids[:, 0], ids[:, 1])
    assert independent(ids[:, 0], ids[:, 2])
    assert independent(ids[::2].ravel(), ids[1::2].ravel())
    assert independent(ids[1:, 0], ids[:-1, 1])  # the next sample against the next position
    assert independent(ids[:, 0], drawn(3000, 1, seed=1, top_k=4)[:, 0])


def test_the_noise_is_standard_gumbel_and_uncorrelated_between_tokens():
    noise = gumbel(0, [0, 1], 0, torch.arange(50_000)).numpy()
    assert stats.kstest(noise.ravel(), "gumbel_r").pvalue > LEVEL
    assert stats.pearsonr(noise[0, 1:], noise[0, :-1]).pvalue > LEVEL
    assert stats.pearsonr(noise[0], noise[1]).pvalue > LEVEL
    assert stats.kstest([coin(0, 0, t) for t in range(3000)], "uniform").pvalue > LEVEL


def test_the_noise_is_finite_at_both_ends():
    assert to_gumbel(torch.tensor([0, 1, 2**63 - 1])).isfinite().all()


def test_a_filter_that_spares_the_drawn_token_does_not_change_the_draw():
    free, cut = drawn(500, 1)[:, 0], drawn(500, 1, top_k=3)[:, 0]
    spared = np.isin(free, [0, 1, 3])
    assert 0 < spared.sum() < 500
    assert (free[spared] == cut[spared]).all()


def test_a_sample_is_the_same_however_many_are_drawn_and_whenever_they_end():
    few, many = (dk.generate(toy(), [1], num_return_sequences=n, seed=5) for n in (2, 9))
    assert len({len(sequence.token_ids) for sequence in many.sequences}) > 1
    assert [s.token_ids for s in few.sequences] == [s.token_ids for s in many.sequences[:2]]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"xtc_probability": 0.5},
        {"num_beams": 3, "do_sample": True},
        {"num_beams": 3, "stochastic_beams": True},
    ],
    ids=str,
)
def test_the_global_generators_are_neither_read_nor_advanced(settings):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = states()
    trace = dk.generate(toy(), [1], **settings)
    assert states() == before
    with torch.random.fork_rng():
        torch.manual_seed(123)
        again = dk.generate(toy(), [1], seed=trace.settings.seed, **settings)
    assert again.token_ids == trace.token_ids
