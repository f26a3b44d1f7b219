"""What must hold for any valid settings."""

import math

import pytest
import torch
from helpers import toy
from hypothesis import given, settings
from hypothesis import strategies as st

import decodekit as dk
from decodekit.config.presets import PRESETS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")]
quick = settings(derandomize=True, deadline=None, database=None, max_examples=100)

FRACTION, MASS = st.floats(0, 1), st.floats(0, 1, exclude_min=True)
# Bans are left out or kept few, because banning every token is rightly an error.
SHAPING = {
    "temperature": st.floats(0, 2),
    "top_k": st.integers(0, 12),
    "top_p": MASS,
    "min_p": FRACTION,
    "typical_p": MASS,
    "epsilon_cutoff": FRACTION,
    "eta_cutoff": FRACTION,
    "top_h": MASS,
    "top_n_sigma": st.floats(0, 4),
    "xtc_probability": FRACTION,
    "xtc_threshold": FRACTION,
    "min_keep": st.integers(0, 20),
    "repetition_penalty": st.floats(0.01, 100),
    "frequency_penalty": st.floats(-2, 2),
    "presence_penalty": st.floats(-2, 2),
    "repeat_last_n": st.integers(-1, 5),
    "penalize_prompt": st.booleans(),
    "dry_multiplier": st.floats(0, 10),
    "logit_bias": st.dictionaries(st.integers(0, 11), st.floats(-100, 100), max_size=2),
    "order": st.permutations(["temperature", "top_k", "top_p", "typical_p", "presence_penalty"]),
}
SEARCHES = [
    {"do_sample": True},
    {"do_sample": False},
    {"mirostat": 2, "mirostat_tau": 1.5},
    {"do_sample": True, "num_return_sequences": 3, "temperature": 0.9},
    {"num_beams": 3, "num_return_sequences": 2},
    {"num_beams": 3, "do_sample": True},
    {"num_beams": 3, "stochastic_beams": True, "temperature": 1.1},
]
LOGITS = st.lists(
    st.floats(-1e4, 1e4, width=32) | st.sampled_from([0.0, 1.0, -math.inf]),
    min_size=11,
    max_size=11,
)
TOKENS = ["a", "b", "</s>", "ab", "ba", " ", "aa", "b b", "\n", "é", "abab", "c"]


@st.composite
def valid_settings(draw):
    preset = draw(st.sampled_from([None, None, *PRESETS]))
    values = draw(st.fixed_dictionaries({}, optional=SHAPING))
    engine = PRESETS[preset]
    values = {name: value for name, value in values.items() if engine.has(name)}
    search = draw(st.sampled_from([s for s in SEARCHES if all(map(engine.has, s))]))
    return dk.Settings(preset, seed=draw(st.integers(0, 99)), max_new_tokens=6, **values | search)


@settings(quick, max_examples=300)
@given(valid_settings(), LOGITS, st.lists(st.integers(0, 11), max_size=8))
def test_the_distribution_is_normalised_and_has_a_survivor(chosen, logits, history):
    row = torch.tensor([*logits, 0.0])
    d = dk.distribution(row, history, chosen, prompt=[1])
    assert d.final.survivors >= 1
    assert d.probs.sum().item() == pytest.approx(1, abs=1e-5)
    assert not d.probs[~d.final.keep].any()
    for before, after in zip((d.raw, *d.stages), d.stages, strict=False):
        assert not (after.keep & ~before.keep).any()
    assert torch.equal(d.raw.scores, row)


@quick
@given(valid_settings())
def test_a_replay_equals_the_live_run(chosen):
    trace = dk.generate(toy(), [1, 4], chosen)
    adds_scores = chosen.num_beams > 1 and not chosen.stochastic_beams
    for step in trace.steps:
        for candidate in step.candidates:
            final = step.distribution(candidate.parent).final.scores
            logprobs = final if adds_scores else final.log_softmax(-1)
            assert logprobs[candidate.token_id].item() == pytest.approx(candidate.logprob, rel=1e-6)


WARM = toy()


@quick
@given(valid_settings())
def test_a_cached_and_batched_run_equals_an_uncached_one(chosen):
    cold = toy()
    cold.cache.max_bytes = 0
    ours = dk.generate_batch(WARM, [[3], [1, 4]], chosen)[1]
    assert ours.sequences == dk.generate(cold, [1, 4], chosen).sequences


@quick
@given(valid_settings(), st.lists(st.text("ab \n", min_size=1, max_size=3), max_size=2))
def test_streamed_pieces_join_to_the_text_before_the_first_stop_string(chosen, stops):
    steps = dk.stream(toy(tokens=TOKENS), [1, 4], chosen, stop_strings=stops)
    joined, trace = "".join(step.text for step in steps), steps.trace
    whole = trace.vocabulary.decode(trace.token_ids)
    hits = [whole.find(stop) for stop in stops if stop in whole]
    assert joined == trace.text == whole[: min(hits, default=None)]
    assert (trace.finish_reason == "stop") == bool(hits)
    assert not any(stop in trace.vocabulary.decode(trace.token_ids[:-1]) for stop in stops)
