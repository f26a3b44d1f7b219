"""Settings, their origins and their warnings, and the input that a newcomer would try."""

import copy
import itertools
import math
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import constant, reference, tiny, toy

import decodekit as dk
from decodekit.checks import limits
from decodekit.config.options import OPTIONS
from decodekit.config.presets import PRESETS

pytestmark = pytest.mark.filterwarnings("error::decodekit.InertSettingWarning")
DOCS = Path(__file__).parents[2] / "docs" / "reference"


def test_settings_are_frozen_comparable_values():
    settings = dk.Settings("vllm", top_k=5, stop_strings="x")
    assert settings == dk.Settings("vllm", top_k=5.0, stop_strings=["x"], typical_p=1)
    assert len({settings, copy.deepcopy(settings), pickle.loads(pickle.dumps(settings))}) == 1
    assert settings.replace(top_k=6).top_k == 6
    assert repr(settings) == "Settings(preset='vllm', stop_strings=('x',), top_k=5)"
    assert "min_p" in dir(settings)
    with pytest.raises(AttributeError, match="frozen"):
        settings.top_k = 6


@pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")
@pytest.mark.parametrize(
    ("preset", "neutral"),
    [
        ("transformers", {"temperature": 1.0}),
        ("transformers", {"do_sample": False}),
        ("transformers", {"top_k": 50}),
        (None, {"eos_token_id": None}),
    ],
)
def test_a_neutral_value_that_overrides_a_models_config_differs_from_none(
    preset, neutral, tmp_path
):
    model, unset, given = toy(), dk.Settings(preset), dk.Settings(preset, **neutral)
    model.generation_config.update(do_sample=True, temperature=0.6, top_k=2)
    traces = [dk.generate(model, [1], settings, seed=0) for settings in (unset, given)]
    assert traces[0].settings != traces[1].settings
    assert len({unset, given}) == 2
    traces[1].save(tmp_path / "run")
    assert dk.Trace.load(tmp_path / "run").settings == traces[1].settings


def test_a_neutral_value_that_can_change_nothing_equals_none():
    assert dk.Settings(temperature=1.0) == dk.Settings()
    unset = dk.Settings("transformers")
    assert dk.Settings("transformers", do_sample=None, seed=None, mirostat=0) == unset


def test_keywords_beat_a_settings_object_wherever_it_is_passed():
    settings = dk.Settings(top_k=2, seed=4, max_new_tokens=5)
    assert dk.generate(toy(), [1], settings, top_k=3).settings.top_k == 3
    assert dk.generate(toy(), [1], settings=settings).settings.top_k == 2
    assert dk.distribution([1, 2, 3], settings).final.survivors == 2
    with pytest.raises(ValueError, match="must be a Settings, not dict"):
        dk.generate(toy(), [1], {"top_k": 2})


def test_every_effective_setting_has_an_origin():
    settings = dk.generate(toy(), [1], preset="llama.cpp", top_k=3, max_new_tokens=1).settings
    origins = [settings.origin(n) for n in ("top_k", "top_p", "eos_token_id", "seed", "typical_p")]
    assert origins == ["argument", "preset", "model config", "random", "default"]
    assert settings.to_frame().loc["top_p"].tolist() == [0.95, "preset"]
    assert "typical_p" not in settings.effective()


def test_none_switches_a_presets_value_off_but_leaves_the_mode_to_it():
    assert dk.Settings("llama.cpp", top_k=None).top_k == 0
    assert not dk.Settings("transformers", do_sample=None).sampling


def test_a_picked_seed_is_kept_until_a_new_one_is_asked_for():
    trace = dk.generate(toy(), [1])
    assert trace.rerun(top_k=5).settings.seed == trace.settings.seed
    assert len({trace.rerun(seed=None).settings.seed for _ in range(3)}) > 1


def test_a_traces_settings_keep_the_models_eos_in_a_distribution():
    trace = dk.generate(toy(), [1], min_new_tokens=2, seed=0)
    assert dk.distribution(trace.steps[0].logits[0], trace.settings).removed_by(2) is not None


def test_the_transformers_preset_ignores_config_keys_that_transformers_ignores(recwarn):
    hf = tiny("gpt2")
    hf.generation_config.presence_penalty = 1.5
    hf.generation_config.encoder_repetition_penalty = 1.0
    assert dk.generate(dk.load(hf), [3], preset="transformers").settings.presence_penalty == 0
    assert not recwarn.list


def test_min_new_tokens_overrides_the_models_min_length_as_in_transformers():
    hf, settings = tiny("gpt2"), {"min_new_tokens": 2, "max_new_tokens": 12}
    hf.generation_config.update(min_length=10, eos_token_id=list(range(2, 30)))
    trace = dk.generate(dk.load(hf), [3], preset="transformers", **settings)
    assert [trace.token_ids] == reference(hf, [3], **settings)[0]
    assert len(trace.token_ids) < 9


def test_lengths():
    model = toy(eos=None)
    assert len(dk.generate(model, [1, 1]).steps) == 32
    assert len(dk.generate(model, [1, 1], preset="vllm").steps) == 16
    assert len(dk.generate(model, [1, 1], max_length=5).steps) == 3
    assert len(dk.generate(model, [1, 1], max_new_tokens=9).rerun(max_length=5).steps) == 3


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("topk", "Did you mean 'top_k'"),
        ("temprature", "Did you mean 'temperature'"),
        ("stop", "Did you mean 'stop_strings'"),
        ("n", "Did you mean 'num_return_sequences'"),
        ("logits_processor", "Did you mean 'stages'"),
        ("pad_token_id", "drop it"),
        ("mirostat_mode", "Did you mean 'mirostat'"),
        ("top_a", "no such stage"),
        ("cache_prompt", "drop it"),
        ("zzz", "Choose from: allowed_token_ids"),
    ],
)
def test_an_unknown_setting_gets_a_suggestion(name, hint):
    with pytest.raises(ValueError, match=f"Unknown setting '{name}'.*{hint}"):
        dk.generate(toy(), [1], **{name: 1})


@pytest.mark.parametrize(
    ("value", "breakers"),
    [
        ('["\\n", ":", "\\""]', ("\n", ":", '"')),
        ('"\\n", ":"', ("\n", ":")),
        ("[]", ()),
        *((text, (text,)) for text in ('"', "[", '""', "[INST]")),
    ],
)
def test_dry_breakers_may_be_a_json_list_in_a_string(value, breakers):
    assert dk.Settings(dry_sequence_breakers=value).dry_sequence_breakers == breakers


@pytest.mark.parametrize("value", ['["a", "b"', "['a']", '["a", 1]'])
def test_dry_breakers_in_broken_json_are_refused(value):
    with pytest.raises(ValueError, match="dry_sequence_breakers must be"):
        dk.Settings(dry_sequence_breakers=value)


def test_an_unknown_preset_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"Did you mean 'llama\.cpp'"):
        dk.Settings("llamacpp")


@pytest.mark.parametrize("name", OPTIONS)
def test_nonsense_is_refused_with_the_settings_name(name):
    mapping = {"a": 1j} if name in ("chat_template_kwargs", "json_schema") else {"a": "b"}
    for value in (math.nan, math.inf, object(), pd.NA, [None], mapping, b"ab", 1j, -1e30):
        with pytest.raises(ValueError, match=name):
            dk.Settings(**{name: value})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": -1}, "temperature must be a number, at least 0, not -1"),
        ({"top_p": 1.5}, "top_p must be a number, at least 0 and at most 1"),
        ({"top_p": "0.9"}, "top_p must be a number"),
        ({"top_k": 2.5}, "top_k must be a whole number"),
        ({"top_k": True}, "top_k must be a whole number"),
        ({"repetition_penalty": 0}, "above 0"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"stop_strings": [""]}, "non-empty strings"),
        ({"mirostat": 1}, "mirostat must be 0 or 2"),
        ({"suppress_tokens": [12]}, "12 in suppress_tokens is outside the vocabulary"),
        ({"logit_bias": {12: 1}}, "12 in logit_bias is outside"),
        ({"bad_words_ids": [[1, 12]]}, "12 in bad_words_ids is outside"),
        ({"eos_token_id": 12}, "12 in eos_token_id is outside"),
        ({"max_length": 1}, "counts the prompt"),
        ({"min_new_tokens": 5, "max_new_tokens": 4}, "exceeds max_new_tokens"),
        ({"temperature": 0, "num_return_sequences": 2}, "greedy search"),
        ({"num_beams": 2, "num_return_sequences": 3}, "cannot exceed num_beams"),
        ({"num_beams": 13}, "only 12 tokens"),
        ({"num_beams": 2, "mirostat": 2}, "mirostat"),
        ({"num_beams": 2, "stochastic_beams": True, "do_sample": False}, "stochastic_beams"),
        ({"hooks": [3]}, "hooks must be a list of callables"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_before_the_model_runs(settings, message):
    model = toy()
    with pytest.raises(ValueError, match=message):
        dk.stream(model, [1], **settings)
    assert model.forward_calls == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_p": 0.9, "do_sample": False}, "top_p .* nothing is sampled"),
        ({"temperature": 0.7, "num_beams": 2}, "temperature .* nothing is sampled"),
        ({"top_k": 12}, "only 12 tokens"),
        ({"temperature": 0.7, "preset": "ctranslate2"}, r"top_k=1 \(preset\)"),
        ({"length_penalty": 2}, "needs num_beams"),
        ({"early_stopping": True}, "needs num_beams"),
        ({"stochastic_beams": True}, "needs num_beams"),
        ({"length_penalty": 2, "num_beams": 2, "stochastic_beams": True}, "does not rank"),
        ({"dry_base": 2}, "needs dry_multiplier"),
        ({"dry_multiplier": 1, "dry_penalty_last_n": 0}, "dry_penalty_last_n is 0"),
        ({"xtc_probability": 1, "xtc_threshold": 0.6}, "above 0.5"),
        ({"repeat_last_n": 4}, "needs repetition_penalty"),
        ({"presence_penalty": 1, "repeat_last_n": 0}, "repeat_last_n is 0"),
        ({"min_new_tokens": 1, "eos_token_id": None}, "needs eos_token_id"),
        ({"min_new_tokens": 1, "min_length": 3}, "min_length .* overrides"),
        ({"max_length": 9}, "max_length .* overrides"),
        ({"min_keep": 2}, "no filter"),
    ],
    ids=str,
)
def test_a_setting_with_no_effect_draws_one_warning_at_the_callers_line(settings, message):
    with pytest.warns(dk.InertSettingWarning, match=message) as caught:
        dk.generate(toy(), [1], max_new_tokens=2, **settings)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("preset", PRESETS)
def test_a_presets_own_defaults_draw_no_warning(preset):
    assert dk.generate(toy(), [1], preset=preset, do_sample=False, max_new_tokens=2).steps


def test_numpy_torch_and_pandas_values_become_plain_ones():
    row = pd.DataFrame({"top_k": [5], "top_p": [0.5], "seed": [3]}).iloc[0]  # all floats
    settings = dk.Settings(
        **row,
        temperature=torch.tensor(0.5),
        do_sample=np.True_,
        max_new_tokens=np.int32(4),
        stop_strings=pd.Series(["a"]),
        suppress_tokens=torch.tensor([1]),
        eos_token_id={np.int64(2)},
        bad_words_ids=np.array([[3, 4]]),
        logit_bias={torch.tensor(5): torch.tensor(-math.inf), "6": np.float16(1)},
    )
    assert repr(settings) == (
        "Settings(do_sample=True, seed=3, max_new_tokens=4, eos_token_id=(2,), "
        "stop_strings=('a',), temperature=0.5, top_k=5, top_p=0.5, "
        "logit_bias=((5, -inf), (6, 1.0)), suppress_tokens=(1,), bad_words_ids=((3, 4),))"
    )


@pytest.mark.parametrize(
    "logits",
    [
        (1, 3, 2),
        np.array([1, 3, 2], dtype=np.float16),
        np.array([2.0, 3, 1])[::-1],
        pd.Series([1, 3, 2], index=list("abc")),
        torch.tensor([1, 3, 2], dtype=torch.bfloat16, requires_grad=True),
    ],
    ids=lambda logits: type(logits).__name__,
)
def test_logits_may_be_any_row_of_numbers(logits):
    d = dk.distribution(logits, np.array([1]), repetition_penalty=3)
    assert d.final.scores.tolist() == [1, 1, 2]
    assert d.rank(torch.tensor(1)) == 1
    assert dk.generate(constant(logits), [0], temperature=0, max_new_tokens=1).token_ids == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dk.distribution([]), "non-empty row"),
        (lambda: dk.distribution([[1, 2], [3, 4]]), r"not shaped \[2, 2\]"),
        (lambda: dk.distribution("abc"), "logits must be a row of numbers"),
        (lambda: dk.distribution([1, None]), "logits must be a row of numbers"),
        (lambda: dk.distribution([1, 2], [2]), "outside the vocabulary"),
        (lambda: dk.distribution([1, 2], "the"), "token ids as history"),
        (lambda: dk.distribution([1, 2]).rank("the"), "token_id must be a whole number"),
        (lambda: dk.distribution([1, 2]).removed_by(-1), "outside the vocabulary"),
        (lambda: dk.distribution([1, 2]).to_frame(-1), "top must be"),
        (lambda: dk.generate(tiny("gpt2"), [1]), "dk.load or dk.FunctionModel, not GPT2"),
        (lambda: dk.generate(toy(), []), "empty, and the model has no BOS"),
        (lambda: dk.generate(toy(), None), "not NoneType"),
        (lambda: dk.generate(toy(), [12]), "12 in the prompt is outside"),
        (lambda: dk.generate(toy(), [-1]), "-1 in the prompt is outside"),
        (lambda: dk.generate(toy(), [1.5]), "whole number"),
        (lambda: dk.generate(toy(), "hello"), "no tokenizer"),
        (lambda: dk.generate(toy(), ["a", "b"]), "generate_batch"),
        (lambda: dk.generate(toy(), torch.ones(2, 3).long()), "generate_batch"),
        (lambda: dk.generate(toy(), [{"content": "a"}]), '"role"'),
        (lambda: dk.generate(toy(), [{"role": "user", "content": math.nan}]), "must be text"),
        (lambda: dk.generate(toy(), [{"role": "user", "content": "a"}]), "no chat template"),
        (lambda: dk.generate(toy(), {"role": "user", "content": "a"}), "a list of messages"),
        (lambda: dk.generate(toy(), [1]).summaries(1), "sequence must be"),
        (lambda: dk.generate(toy(), [1]).steps[0].distribution(1), "no row 1"),
        (lambda: dk.generate_batch(toy(), " 1"), "list of prompts, not str"),
        (lambda: dk.generate_batch(toy(), {" 1": " 3"}), "list of prompts, not dict"),
        (lambda: dk.generate_batch(toy(), pd.DataFrame({" 1": [" 3"]})), "not DataFrame"),
        (lambda: dk.FunctionModel([1, 2], 2), "fn must be a function"),
        (lambda: dk.FunctionModel(list, 2, 2), "outside the vocabulary"),
        (lambda: dk.FunctionModel(list, 2, tokens=[1, 2]), "one string for each id"),
        (lambda: dk.generate(dk.FunctionModel(list, 3), [1]), r"shaped \[1\], but vocab_size"),
        (lambda: dk.generate(dk.FunctionModel(lambda ids: None, 3), [1]), "row of numbers"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_prompt_may_be_whatever_a_tokenizer_returns(distil):
    tokenizer, texts = copy.deepcopy(distil.tokenizer), ["Hi", "The old keeper"]
    ids = [tokenizer.encode(text) for text in texts]
    for prompt in (
        np.str_(texts[1]),
        tokenizer(texts[1]),
        tokenizer(texts[1], return_tensors="pt"),
        tokenizer(texts[1], return_tensors="np").input_ids,
        pd.Series(ids[1]),
        list(torch.tensor(ids[1])),
    ):
        assert dk.generate(distil, prompt, max_new_tokens=1, hooks=None).prompt_ids == ids[1]
    tokenizer.pad_token = tokenizer.eos_token
    padded = tokenizer(texts, padding=True, return_tensors="pt")
    for prompts in (padded, tokenizer(texts), pd.Series(texts), iter(texts)):
        assert [t.prompt_ids for t in dk.generate_batch(distil, prompts, max_new_tokens=1)] == ids
    assert dk.generate_batch(distil, []) == []


def test_an_empty_prompt_starts_from_bos(distil):
    assert dk.generate(distil, "", max_new_tokens=1).prompt_ids == [50256]


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        ([1], {"num_beams": limits.BEAMS + 1}),
        ([1], {"num_return_sequences": 10**12}),
        ([1], {"max_new_tokens": 10**12}),
        ([1], {"max_length": 10**12}),
        ([1], {"num_return_sequences": 10_000}),  # times the vocabulary
        ([1], {"num_return_sequences": 1_000, "max_new_tokens": 10_000}),
        ([1], {"suppress_tokens": itertools.repeat(1)}),
        (range(10**12), {}),
        ("x" * (limits.PROMPT_CHARACTERS + 1), {}),
    ],
    ids=itertools.count(),
)
def test_input_past_a_limit_is_refused_before_the_model_runs(prompt, settings):
    model = dk.FunctionModel(lambda ids: pytest.fail("The model ran."), 100_000)
    with pytest.raises(ValueError, match=r"at most|the limit is"):
        dk.generate(model, prompt, **settings)


def test_the_reference_lists_every_setting_and_no_other():
    rows = re.findall(r"^\| `([a-z_]+)` \|", (DOCS / "settings.md").read_text(), re.MULTILINE)
    assert sorted(rows) == sorted(OPTIONS)
