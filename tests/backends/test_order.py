"""An answer does not depend on what was asked before, even in 16 bits."""

from itertools import zip_longest

import pytest
import torch
from backend_helpers import logits
from helpers import DISTILGPT2, reference, tiny

import decodekit as dk

pytestmark = pytest.mark.slow

PROMPT = [1, 5, 6, 7, 8, 9]
LENGTH = {"max_new_tokens": 12, "min_new_tokens": 12, "seed": 0}


def half(kind="llama"):
    return dk.load(tiny(kind, torch.bfloat16))


EARLIER = {
    "score": lambda m, ids: dk.score(m, PROMPT, ids),
    "compare": lambda m, ids: dk.compare(dk.generate(dk.load(tiny("llama")), PROMPT, **LENGTH), m),
    "a longer prompt": lambda m, ids: dk.generate(m, PROMPT + ids[:5], **LENGTH),
    "a shorter prompt": lambda m, ids: dk.generate(m, PROMPT[:4], **LENGTH),
    "a fork": lambda m, ids: dk.generate(m, PROMPT, forced_token_ids=[*ids[:6], 3], **LENGTH),
    "samples": lambda m, ids: dk.generate(m, PROMPT, num_return_sequences=5, **LENGTH),
    "beams": lambda m, ids: dk.generate(m, PROMPT, num_beams=4, **LENGTH),
    "a sweep": lambda m, ids: dk.sweep(m, [PROMPT, [1, 3]], [{}], 2, progress=False),
    "its start, then another": lambda m, ids: [
        dk.generate(m, prompt, forced_token_ids=ids[:5], max_new_tokens=5)
        for prompt in (PROMPT, [1, 3])
    ],
}


@pytest.mark.parametrize("kind", ["llama", "gemma", "t5"])
@pytest.mark.parametrize("search", [{}, {"num_beams": 3}, {"num_return_sequences": 2}], ids=str)
def test_logits_are_the_same_bits_whatever_came_before(kind, search):
    model = half(kind)
    cold = dk.generate(model, PROMPT, **LENGTH, **search)
    for name, earlier in EARLIER.items():
        model.clear_cache()
        if (name, kind) != ("compare", "t5"):
            earlier(model, cold.token_ids)
        assert torch.equal(logits(cold.rerun()), logits(cold)), name


def test_a_batch_and_streams_that_take_turns_come_out_as_alone_in_as_many_passes():
    model, prompts = half(), [PROMPT, PROMPT[:2]]
    alone = [logits(dk.generate(half(), prompt, **LENGTH)) for prompt in prompts]
    streams = [dk.stream(model, prompt, **LENGTH) for prompt in prompts]
    list(zip_longest(*streams))
    assert model.forward_calls == 24
    for traces in ([s.trace for s in streams], dk.generate_batch(half(), prompts, **LENGTH)):
        assert all(map(torch.equal, map(logits, traces), alone))


def test_a_rerun_is_cached_and_a_fork_rewinds():
    model = half()
    trace = dk.generate(model, PROMPT, **LENGTH)
    trace.rerun()
    assert model.forward_calls == 12
    fork = trace.fork(8, 3 + (trace.token_ids[8] == 3))
    assert model.forward_calls == 12 + 3
    assert torch.equal(logits(fork), logits(fork.with_model(half()).rerun()))


def test_score_gives_the_probabilities_of_a_real_run():
    trace = dk.generate(half(), PROMPT, **LENGTH)
    scored = dk.score(half(), PROMPT, trace.token_ids)
    assert scored.raw_prob.tolist() == pytest.approx(trace.to_frame().raw_prob.tolist(), rel=1e-5)


@pytest.mark.parametrize("prompt", ["Scientists have found", "The keeper saw", "Once upon a time"])
def test_the_flip_between_precisions_is_that_of_two_real_runs(distil, prompt):
    low = dk.load(DISTILGPT2, dtype="bfloat16")
    a = dk.generate(distil, prompt, do_sample=False, max_new_tokens=24)
    [real], _ = reference(low.hf_model, a.prompt_ids, max_new_tokens=24, pad_token_id=0)
    flip = next(
        (t for t, (x, y) in enumerate(zip(a.token_ids, real, strict=False)) if x != y), None
    )
    comparison = dk.compare(a, low)
    assert (comparison.first_flip, comparison.name_b) == (flip, f"{DISTILGPT2} (bfloat16)")
    assert comparison.rounding_tie == (flip is not None)
    assert dk.generate(low, prompt, do_sample=False, max_new_tokens=24).token_ids == real


def test_a_rounding_tie_is_told_from_a_real_difference():
    def side(row):
        return dk.FunctionModel(lambda ids: row, 2)

    a = dk.generate(side([5.0002, 5.0]), [0], do_sample=False, max_new_tokens=1)
    tie, real = dk.compare(a, side([5.0, 5.0003])), dk.compare(a, side([5.0, 6.0]))
    assert (tie.rounding_tie, real.rounding_tie) == (True, False)
    assert (real.steps[0].gap, real.steps[0].gap_b) == pytest.approx((2e-4, -1.0), abs=1e-6)
    assert "a tie that rounding decides" in repr(tie)
    assert "logit gap there: +0.0002 in a, −1 in b\n" in repr(real)
    assert "largest raw divergence 0.23, at step 0" in repr(real)
    assert not dk.compare(a, {"suppress_tokens": 0}).rounding_tie
