"""A copied request, read back, gives the distributions of the trace."""

import json
import math

import pytest
import torch
from copied import arguments, body, notes
from helpers import toy
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import decodekit as dk
from decodekit.config.presets import PRESETS
from decodekit.engines.reading import import_settings
from decodekit.engines.snippets import snippet

pytestmark = pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")
IDS = st.integers(3, 11)
VALUES = {
    "do_sample": st.booleans(),
    "temperature": st.sampled_from([0, 0.3, 1, 1.7]),
    "top_k": st.integers(0, 8),
    "top_p": st.floats(0.2, 1),
    "min_p": st.floats(0, 0.4),
    "typical_p": st.floats(0.2, 1),
    "top_n_sigma": st.floats(0, 2),
    "epsilon_cutoff": st.floats(0, 0.1),
    "xtc_probability": st.sampled_from([0, 0.5, 1]),
    "xtc_threshold": st.floats(0.05, 0.3),
    "mirostat": st.sampled_from([0, 0, 2]),
    "mirostat_tau": st.floats(0.5, 3),
    "min_keep": st.integers(0, 3),
    "repetition_penalty": st.floats(0.7, 2),
    "frequency_penalty": st.floats(-1, 1),
    "presence_penalty": st.floats(-1, 1),
    "repeat_last_n": st.integers(-1, 4),
    "penalize_prompt": st.booleans(),
    "dry_multiplier": st.floats(0, 2),
    "dry_allowed_length": st.integers(1, 2),
    "dry_penalty_last_n": st.integers(-1, 6),
    "dry_sequence_breakers": st.sampled_from([[], ["4"]]),
    "no_repeat_ngram_size": st.integers(0, 3),
    "logit_bias": st.dictionaries(IDS, st.floats(-3, 3) | st.just(-math.inf), max_size=2),
    "suppress_tokens": st.lists(IDS, max_size=2),
    "min_new_tokens": st.sampled_from([0, 2, 5]),
    "min_length": st.sampled_from([0, 7]),
    "eos_token_id": st.sampled_from([[], [2], [2, 6], [6]]),
    "order": st.permutations(["temperature", "top_k", "min_p", "repetition_penalty"]),
}


@st.composite
def runs(draw, engine):
    preset = draw(st.sampled_from([engine, engine, None, "llama.cpp", "vllm"]))
    names = [name for name in VALUES if PRESETS[preset].has(name)]
    chosen = draw(st.lists(st.sampled_from(names), max_size=7, unique=True))
    config = draw(st.sampled_from([{}, {"top_k": 3, "top_p": 0.6, "repetition_penalty": 1.5}]))
    return dk.Settings(preset, **{name: draw(VALUES[name]) for name in chosen}), config


def request(trace, engine):
    if engine in ("llama.cpp", "ollama"):
        return json.dumps(body(trace, engine), allow_nan=False)
    code = snippet(trace, engine)
    assume("suppress_sequences" not in code)  # only the tokenizer can read its tokens
    if "generate_batch" in code:  # its lengths count the prompt, which a reader does not have
        assume(not trace.settings.min_new_tokens and not trace.settings.min_length)
    calls = (
        "SamplingParams",
        "model.generate",
        "generator.generate_tokens",
        "generator.generate_batch",
    )
    written = arguments(code, next(call for call in calls if f"{call}(" in code))
    # As a keyword None switches a list off, but in a file it leaves the list to the model.
    return {name: [] if value is None else value for name, value in written.items()}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["llama.cpp", "ollama", "vllm", "transformers", "ctranslate2"])
@settings(max_examples=60, deadline=None, derandomize=True)
@given(data=st.data())
def test_a_copied_request_reads_back_the_same_unless_a_note_says_otherwise(engine, data):
    chosen, config = data.draw(runs(engine))
    model, prompt = toy(), [1, 4, 5, 4, 5]
    model.generation_config |= config
    prompt = model.vocabulary.decode(prompt) if engine == "ollama" else prompt  # it takes no ids
    trace = dk.generate(model, prompt, chosen, max_new_tokens=5, seed=1)
    assume(not notes(snippet(trace, engine)))
    found = import_settings(request(trace, engine), engine)
    assert not found.left_out
    again = dk.generate(
        model, prompt, found.settings, seed=1, forced_token_ids=trace.token_ids, max_new_tokens=5
    )
    assert (again.token_ids, again.finish_reason) == (trace.token_ids, trace.finish_reason)
    for a, b in zip(trace.steps, again.steps, strict=True):
        torch.testing.assert_close(a.distribution().probs, b.distribution().probs)
