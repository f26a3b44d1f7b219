"""Draws and masks. With TRITON_INTERPRET=1, the draws with replacement use the Triton kernel."""

import itertools
import math
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import decodekit as dk
from decodekit.checks import limits
from decodekit.draw import multinomial as module

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
WEIGHTS = torch.tensor([4.0, 0.0, 1.0, 2.0, 0.5])


def assert_follows(draws, weights):
    weights = torch.as_tensor(weights).double().flatten()
    counts = draws.flatten().bincount(minlength=len(weights)).double()
    possible = weights > 0
    assert counts[~possible].sum() == 0
    expected = weights[possible] / weights.sum() * counts.sum()
    assert stats.chisquare(counts[possible], expected).pvalue > 1e-3


class TestWithReplacement:
    @pytest.fixture(autouse=True)
    def kernel_if_interpreted(self, monkeypatch):
        if INTERPRETED:
            monkeypatch.setattr(module, "_has_kernel", lambda cdf: True)

    @pytest.mark.parametrize(
        "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
    )
    def test_draws_follow_unnormalised_weights(self, dtype):
        draws = dk.multinomial(WEIGHTS.to(dtype), 10_000, replacement=True, seed=0)
        assert (draws.shape, draws.dtype) == ((10_000,), torch.int64)
        assert_follows(draws, WEIGHTS)

    def test_each_row_follows_its_own_weights_in_any_memory_layout(self):
        weights = torch.stack([WEIGHTS, WEIGHTS.flip(0), WEIGHTS.roll(1)], 1).T
        draws = dk.multinomial(weights, 3_001, replacement=True, seed=1)
        for row, own in zip(draws, weights, strict=True):
            assert_follows(row, own)

    def test_rows_and_successive_draws_are_independent(self):
        a, b = dk.multinomial(WEIGHTS.expand(2, -1), 10_000, replacement=True, seed=2)
        assert_follows(a * 5 + b, WEIGHTS.outer(WEIGHTS))
        assert_follows(a[::2] * 5 + a[1::2], WEIGHTS.outer(WEIGHTS))

    def test_both_tails_are_drawn_as_often_as_they_should_be(self, monkeypatch):
        if INTERPRETED:  # the interpreter's cost is per block, and other tests span many
            monkeypatch.setattr("decodekit.draw.kernel.BLOCK", 2**16)
        weights = [8e-5, 1 - 16e-5, 8e-5]
        draws = dk.multinomial(weights, 400_000, replacement=True, seed=3)
        assert_follows(draws, weights)

    @pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 9, 33])
    def test_a_lone_weight_is_found_at_every_place(self, size):
        draws = dk.multinomial(torch.eye(size), 20, replacement=True, seed=4)
        assert (draws == torch.arange(size)[:, None]).all()

    def test_zero_weights_are_never_drawn_from_a_large_vocabulary(self):
        weights = torch.zeros(152_000, dtype=torch.float16)
        weights[1:-1:5_000] = 60_000  # their sum overflows float16
        assert_follows(dk.multinomial(weights, 8_000, replacement=True, seed=5), weights)

    @pytest.mark.parametrize("scale", [1e-300, 4e307])
    def test_the_scale_of_the_weights_does_not_matter(self, scale):
        weights = [scale * weight for weight in WEIGHTS.tolist()]
        assert_follows(dk.multinomial(weights, 5_000, replacement=True, seed=6), WEIGHTS)

    def test_a_seed_repeats_and_the_global_generator_is_untouched(self):
        before = torch.get_rng_state()
        a, b, c, d, e = (
            dk.multinomial(WEIGHTS, 100, True, seed).tolist()
            for seed in (2**64 - 1, 2**64 - 1, 0, None, None)
        )
        assert a == b != c
        assert d != e
        assert torch.equal(torch.get_rng_state(), before)

    @pytest.mark.skipif(not INTERPRETED, reason="the next test runs it under TRITON_INTERPRET=1")
    def test_the_kernel_inverts_the_cdf_at_philox_uniforms(self):
        def philox(key, counter):
            c, k = [counter, 0, 0, 0], [key % 2**32, key % 2**64 >> 32]
            for _ in range(10):
                a, b = divmod(0xD2511F53 * c[0], 2**32), divmod(0xCD9E8D57 * c[2], 2**32)
                c = [b[0] ^ c[1] ^ k[0], b[1], a[0] ^ c[3] ^ k[1], a[1]]
                k = [(k[0] + 0x9E3779B9) % 2**32, (k[1] + 0xBB67AE85) % 2**32]
            return (c[0] << 21 | c[1] >> 11) / 2**53

        uniforms = [philox(module.key(7), counter) for counter in range(50)]
        draws = dk.multinomial(torch.ones(2**16), 50, replacement=True, seed=7)
        assert draws.tolist() == [int(u * 2**16) for u in uniforms]
        # A weight of 2⁻⁵² that starts exactly at the uniform: no bit of it has been lost.
        sliver = torch.tensor([[uniforms[0], uniforms[0] + 2**-52, 1.0]], dtype=torch.float64)
        assert module._search(sliver, 1, 7).item() == 1


@pytest.mark.slow
def test_the_triton_kernel_passes_the_same_tests():
    pytest.importorskip("triton")
    # Triton reads the variable once, on import, so it takes a fresh process.
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"{__file__}::TestWithReplacement"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


@pytest.mark.slow
@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
def test_the_triton_kernel_compiles_for_an_nvidia_gpu(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from decodekit.draw.kernel import BLOCK, search_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"halvings": 16, "block": BLOCK}
    types = ["*fp64", "*i64", "i64", "i32", "i32", "i32", "constexpr", "constexpr"]
    signature = dict(zip(search_kernel.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(search_kernel, signature, constants)
    target = triton.backends.compiler.GPUTarget("cuda", 80, 32)
    compiled = triton.compile(source, target=target, options={"enable_fp_fusion": False})
    assert compiled.asm["cubin"].startswith(b"\x7fELF")


def ordered_pairs(weights):
    """The probability of each (first, second) draw without replacement."""
    p = weights / weights.sum()
    return (p.outer(p) / (1 - p[:, None])).fill_diagonal_(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda weights: dk.multinomial(weights, 2, seed=0),
        lambda weights: dk.gumbel_top_k(weights.log(), 2, seed=1),
    ],
    ids=["multinomial", "gumbel_top_k"],
)
def test_draws_without_replacement_follow_the_weights_that_remain(draw):
    first, second = draw(WEIGHTS.expand(20_000, -1)).T
    assert_follows(first * 5 + second, ordered_pairs(WEIGHTS))


def test_rare_entries_at_both_ends_are_drawn_without_replacement_too():
    weights = torch.tensor([8e-5, 1 - 16e-5, 8e-5])
    assert_follows(dk.multinomial(weights.expand(400_000, -1), 1, seed=0), weights)


def test_drawing_everything_takes_the_tiniest_weight_and_no_zero():
    for seed in range(20):
        assert dk.multinomial([0, 1e-300, 0, 1], 2, seed=seed).tolist() == [3, 1]


def test_noise_scale_zero_is_top_k():
    assert dk.gumbel_top_k(WEIGHTS.log(), 3, noise_scale=0).tolist() == [0, 3, 2]


def test_noise_scale_acts_as_a_temperature():
    draws = dk.gumbel_top_k(WEIGHTS.log().expand(20_000, -1), 1, noise_scale=2.0, seed=0)
    assert_follows(draws, WEIGHTS.sqrt())


@pytest.mark.parametrize("dim", [0, 1])
def test_a_tensor_gives_each_slice_its_own_noise_scale(dim):
    rows = WEIGHTS.log().expand(10_000, -1)
    scale = torch.tensor([0.0, 1.0]).repeat(5_000)
    draws = dk.gumbel_top_k(rows if dim else rows.T, 1, scale, seed=0, dim=dim)
    assert (draws[::2] == 0).all()
    assert_follows(draws[1::2], WEIGHTS)


def test_gumbel_top_k_draws_over_several_axes():
    weights = torch.tensor([[1.0, 2.0, 0.0], [3.0, 0.5, 4.0]])
    draws = dk.gumbel_top_k(weights.log().expand(10_000, -1, -1), 1, seed=0, dim=(1, 2))
    assert_follows(draws, weights)


def test_top_k_mask_keeps_ties_and_takes_any_k():
    masks = [dk.top_k_mask([1, 4, 4, 0], k).int().tolist() for k in (0, 1, 3, 9)]
    assert masks == [[0, 0, 0, 0], [0, 1, 1, 0], [1, 1, 1, 0], [1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("p", "one_more", "kept"),
    [(0.75, False, 2), (0.75, True, 3), (0.7, True, 2), (0, False, 0), (0, True, 1), (1, True, 4)],
)
def test_top_p_mask_keeps_the_mass_up_to_p_and_one_more_if_asked(p, one_more, kept):
    mask = dk.top_p_mask([0.125, 0.5, 0.125, 0.25], p, one_more)
    assert mask.nonzero().flatten().tolist() == sorted([1, 3, 0, 2][:kept])


def test_masks_take_a_value_per_slice_along_any_axis():
    probs = torch.tensor([[0.5, 0.125], [0.375, 0.25], [0.125, 0.625]])
    expected = [[True, False], [False, True], [False, True]]
    assert dk.top_k_mask(probs, torch.tensor([1, 2]), dim=0).tolist() == expected
    assert dk.top_p_mask(probs, torch.tensor([0.5, 0.875]), False, dim=0).tolist() == expected


@pytest.mark.slow
@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 8), min_size=1, max_size=8), st.integers(0, 64), st.booleans())
def test_masks_equal_their_definitions(counts, budget, one_more):
    k = budget % 10
    assert dk.top_k_mask(counts, k).tolist() == [sum(c > x for c in counts) < k for x in counts]
    order = sorted(range(len(counts)), key=lambda i: -counts[i])
    within = sum(mass <= budget for mass in itertools.accumulate(counts[i] for i in order))
    mask = dk.top_p_mask([count / 64 for count in counts], budget / 64, one_more)
    assert mask.nonzero().flatten().tolist() == sorted(order[: within + one_more])


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (dk.multinomial, ([1, -1], 1), "negative"),
        (dk.multinomial, ([1, math.nan], 1, True), "NaN"),
        (dk.multinomial, ([1, math.inf], 1), "infinite"),
        (dk.multinomial, ([[1, 1], [0, 0]], 1, True), "all zero"),
        (dk.multinomial, ([], 1), "non-empty"),
        (dk.multinomial, (torch.ones(2, 2, 2), 1), "1 or 2"),
        (dk.multinomial, ([[1, 2], [3]], 1), "rows of one length"),
        (dk.multinomial, ("abc", 1), "weights must be a tensor"),
        (dk.multinomial, (None, 1), "weights must be a tensor"),
        (dk.multinomial, ([1j], 1), "complex"),
        (dk.multinomial, ([1, 0, 1], 3), "only 2 entries"),
        (dk.multinomial, ([1], 0), "n must be"),
        (dk.multinomial, ([1], 1.5), "n must be"),
        (dk.multinomial, ([1], 1, "no"), "replacement must be"),
        (dk.multinomial, ([1], 1, True, -1), "seed must be"),
        (dk.multinomial, ([1], limits.DRAWS + 1, True), "the limit is"),
        (dk.gumbel_top_k, ([0, math.nan], 1), "NaN"),
        (dk.gumbel_top_k, ([0, -math.inf], 2), "only 1 entries"),
        (dk.gumbel_top_k, ([], 1), "no entries"),
        (dk.gumbel_top_k, (0.0, 1), "no entries"),
        (dk.gumbel_top_k, ([0, 0], 1, -1), "noise_scale must be"),
        (dk.gumbel_top_k, ([0, 0], 1, torch.ones(3)), "noise_scale is shaped"),
        (dk.gumbel_top_k, ([0, 0], 1, 1, 0, 1), "dim must be"),
        (dk.gumbel_top_k, ([[0, 0]], 1, 1, 0, (1, -1)), "different axes"),
        (dk.top_k_mask, ([1, math.nan], 1), "NaN"),
        (dk.top_k_mask, ([1, 2], -1), "k must be"),
        (dk.top_k_mask, ([1, 2], 1.5), "k must be"),
        (dk.top_k_mask, ([1, 2], 1, 1), "axis 1"),
        (dk.top_k_mask, (torch.ones(2, 4), torch.tensor([1, 2, 3])), "k is shaped"),
        (dk.top_p_mask, ([], 0.5), "no entries"),
        (dk.top_p_mask, ([-0.5, 1.5], 0.5), "negative"),
        (dk.top_p_mask, ([0.5, 0.5], 1.5), "p must be"),
        (dk.top_p_mask, ([0.5, 0.5], math.nan), "p must be"),
    ],
)
def test_bad_input_is_refused_with_its_cause(function, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        function(*arguments)


@pytest.mark.parametrize("mask", [dk.top_k_mask, dk.top_p_mask])
@pytest.mark.parametrize("arguments", [("ab", 1), ([0.5, 0.5], None), ([[1.0], []], 1)], ids=str)
def test_a_mask_refuses_what_is_not_numbers(mask, arguments):
    with pytest.raises(ValueError, match="must be a tensor or numbers"):
        mask(*arguments)
