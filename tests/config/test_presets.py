import math

import pytest
import torch
from helpers import constant, reference, tiny, toy, vectors

import decodekit as dk

INTERNLM = vectors("internlm.json")


def table_model(**options):
    return dk.FunctionModel(lambda ids: INTERNLM["table"][ids[-2]][ids[-1]], 12, **options)


def kept(d):
    return d.final.keep.nonzero().flatten().tolist()


def test_every_llama_cpp_vector_matches():
    cases = vectors("llama_cpp.json")["cases"]
    assert len(cases) == 150
    for case in cases:
        d = dk.distribution(case["logits"], case["history"], preset="llama.cpp", **case["settings"])
        expected = {int(token): p for token, p in case["probs"].items()}
        assert kept(d) == sorted(expected), case["settings"]
        assert d.probs[list(expected)].tolist() == pytest.approx(list(expected.values()), abs=1e-5)


@pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")
def test_every_vllm_vector_matches():
    cases = vectors("vllm.json")["cases"]
    assert len(cases) == 150
    for case in cases:
        settings = dk.Settings("vllm", **case["settings"])
        d = dk.distribution(case["logits"], case["history"], settings, prompt=case["prompt"])
        expected = {int(token): p for token, p in case["probs"].items()}
        assert kept(d) == sorted(expected), case["settings"]
        assert d.probs[list(expected)].tolist() == pytest.approx(list(expected.values()), abs=1e-5)


@pytest.mark.slow
def test_every_internlm_search_vector_matches():
    assert len(INTERNLM["search"]) == 120
    for case in INTERNLM["search"]:
        generator = dk.SequenceGenerator(table_model(), **case["init"])
        output = generator.generate(torch.tensor(case["tokens"]), **case["call"])
        assert output.tolist() == case["output"], case


@pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")
def test_every_internlm_sampling_vector_matches():
    assert len(INTERNLM["sampling"]) == 40
    for case in INTERNLM["sampling"]:
        model, tokens = table_model(eos_token_id=2), case["new_tokens"]
        trace = dk.generate(
            model, case["prompt"], preset="internlm", forced_token_ids=tokens, **case["call"]
        )
        assert trace.steps[0].distribution().probs[tokens[0]] == 1
        for step, probs in zip(trace.steps[1:], case["probs_from_second_token"], strict=False):
            assert step.distribution().probs.tolist() == pytest.approx(probs, abs=1e-5)


def test_internlm_quirks_are_named_stages():
    trace = dk.generate(constant([0.0, 1, 9, 2], eos=2), [1], preset="internlm", max_length=4)
    first = trace.steps[0].distribution()
    assert [first.removed_by(i) for i in (1, 2, 3)] == ["greedy_first_token", "ban_first_eos", None]


def test_sequence_generator_streams_the_growing_batch_and_then_the_result():
    generator = dk.SequenceGenerator(table_model(), 2, 0, 1, add_eos_when_return=True)
    tokens = [[1, 5, 11], [1, 8, 8]]
    frames = list(generator.streaming_generate(tokens, max_length=9, seed=3))
    final = generator.generate(tokens, max_length=9, seed=3)[:, 0]
    assert [frame.shape[1] for frame in frames] == list(range(4, final.shape[1] + 1))
    assert all(torch.equal(frame, final[:, : frame.shape[1]]) for frame in frames)


def test_sequence_generator_ignores_left_padding():
    generator = dk.SequenceGenerator(toy(), 2, 0, 1)
    padded = generator.generate([[1, 0, 1, 7], [1, 4, 5, 6]], max_length=10, do_sample=False)
    alone = generator.generate([[1, 7]], max_length=8, do_sample=False)[0, 0].tolist()
    assert padded[0, 0].tolist()[: 2 + len(alone)] == [1, 0, *alone]


def test_sequence_generator_avoids_the_faults_of_the_original():
    eos = [2]
    crowded = dk.SequenceGenerator(constant([0.0, 0, 9, 9, 9, 9, 1, 2]), eos, 0, 1, [3, 4, 5])
    assert crowded.generate([[1]], num_beams=2, do_sample=False).tolist() == [[[1, 7]]]
    assert eos == [2]
    endless = dk.SequenceGenerator(constant([0.0, 1, 2]), None, 0, 1)
    assert endless.generate([[1]], 1, 5, 2, do_sample=False).tolist() == [[[1, 2, 2, 2]]]


@pytest.mark.parametrize("tokens", ["abc", [1, 3], [], [[]], [[1, 3], [1]], torch.ones(1, 2, 2)])
def test_sequence_generator_refuses_tokens_of_another_shape(tokens):
    with pytest.raises(ValueError, match="tokens"):
        dk.SequenceGenerator(toy(), 2, 0, 1).generate(tokens)


def test_sequence_generator_takes_tensors_for_its_ids_and_numbers():
    two, three = torch.tensor(2), torch.tensor(3)
    generator = dk.SequenceGenerator(toy(), two, torch.tensor(0), 1, torch.tensor([4, 5]))
    expected = dk.SequenceGenerator(toy(), 2, 0, 1, [4, 5]).generate([[1, 3]], 2, 8, 3, seed=0)
    assert torch.equal(generator.generate([torch.tensor([1, 3])], two, 8, three, seed=0), expected)


def test_internlm_beam_sampling_draws_one_more_than_the_width_per_beam():
    trace = dk.generate(toy(eos=None), [1], preset="internlm", num_beams=3, max_length=6, seed=0)
    assert len(trace.steps[0].beams) == 3
    for step in trace.steps[1:]:
        parents = [candidate.parent for candidate in step.beams]
        assert len(parents) == 6
        assert max(map(parents.count, parents)) <= 4


def test_ties_at_rank_k_follow_the_engine():
    assert kept(dk.distribution([1, 4, 4, 0], top_k=1)) == [1, 2]
    assert kept(dk.distribution([1, 4, 4, 0], top_k=1, preset="vllm")) == [1]
    assert kept(dk.distribution([1, 4, 4, 0], top_k=1, preset="llama.cpp")) == [1]
    assert kept(dk.distribution([1, 4, 4, 0], preset="ctranslate2")) == [1]


@pytest.mark.parametrize(
    ("preset", "order"),
    [
        ("transformers", ["temperature", "top_k", "top_p"]),
        ("vllm", ["temperature", "top_k", "top_p"]),
        ("llama.cpp", ["top_k", "top_p", "min_p", "temperature"]),
        ("ctranslate2", ["top_k", "temperature", "top_p"]),
    ],
)
def test_stage_order(preset, order):
    d = dk.distribution(
        [3, 2, 1], preset=preset, do_sample=True, temperature=0.5, top_k=2, top_p=0.9
    )
    assert [stage.name for stage in d.stages] == order


@pytest.mark.parametrize(
    ("preset", "setting", "scores"),
    [
        ("vllm", {"repetition_penalty": 2}, [1, 1, 2]),
        ("vllm", {"frequency_penalty": 1}, [2, 1, 2]),
        ("llama.cpp", {"frequency_penalty": 1}, [1, 1, 2]),
        ("llama.cpp", {"frequency_penalty": 1, "penalize_prompt": False}, [2, 1, 2]),
        ("ctranslate2", {"repetition_penalty": 2}, [2, 1, 2]),
    ],
)
def test_penalty_scope(preset, setting, scores):
    d = dk.distribution([2, 2, 2], [1], prompt=[0], preset=preset, **setting)
    assert d.stages[0].scores.tolist() == scores


def test_ctranslate2_bad_words_see_the_prompt_only_on_request_and_never_its_first_token():
    settings = dk.Settings("ctranslate2", top_k=0, bad_words_ids=[[1, 2], [0, 1, 0]])
    assert kept(dk.distribution([0, 0, 0], settings, prompt=[0, 1])) == [0, 1, 2]
    assert kept(dk.distribution([0, 0, 0], settings, prompt=[0, 1], penalize_prompt=True)) == [0, 1]
    assert kept(dk.distribution([0, 0, 0], [0, 1], settings, prompt=[0])) == [1]


def test_llama_cpp_at_temperature_zero_takes_the_best_survivor():
    logits = [math.log(p) for p in (0.5, 0.3, 0.2)]
    assert kept(dk.distribution(logits, preset="llama.cpp", temperature=0, xtc_probability=1)) == [
        2
    ]


def test_mirostat_replaces_the_llama_cpp_chain():
    with pytest.warns(dk.InertSettingWarning, match="repetition_penalty.*mirostat"):
        d = dk.distribution([1, 2], [0], preset="llama.cpp", mirostat=2, repetition_penalty=2)
    assert [stage.name for stage in d.stages] == ["temperature", "mirostat"]


def test_a_ban_of_eos_as_a_bad_word_is_warned_of_and_a_presets_own_limit_is_named():
    with pytest.warns(dk.InertSettingWarning, match="bad_words_ids.*cannot ban EOS"):
        assert kept(dk.distribution([0, 0, 0], bad_words_ids=[[2]], eos_token_id=2)) == [0, 1, 2]
    with pytest.raises(ValueError, match=r"Under the vllm preset, temperature must be.*at most 2"):
        dk.Settings("vllm", temperature=3)


def test_vllm_matches_bad_words_in_the_output_only_and_may_ban_eos():
    settings = dk.Settings("vllm", bad_words_ids=[[0, 1], [2]], eos_token_id=2)
    assert kept(dk.distribution([0, 0, 0], settings, prompt=[0])) == [0, 1]
    assert kept(dk.distribution([0, 0, 0], [0], settings, prompt=[1])) == [0]


@pytest.mark.parametrize(
    ("preset", "stop", "least", "text"),
    [
        (None, "b", 3, "a"),
        ("vllm", "b", 1, "a"),
        ("vllm", "b", 2, "abca"),
        ("vllm", "bc", 2, "a"),  # it may begin among the first tokens
        ("vllm", "bc", 3, "abca"),
        ("vllm", ["abd", "b"], 2, "abca"),
    ],
)
def test_only_vllm_ignores_stop_strings_before_min_tokens(preset, stop, least, text):
    table = torch.eye(4)[[1, 2, 0, 0]] * 99
    model = dk.FunctionModel(lambda ids: table[ids[-1]], 4, 3, tokens=["a", "b", "c", "$"])
    settings = dk.Settings(preset, stop_strings=stop, min_new_tokens=least)
    trace = dk.generate(model, "c", settings)
    assert (trace.text, trace.finish_reason) == (text, "stop")
    assert "".join(step.text for step in trace.steps) == text
    ended = dk.score(model, "c", [*trace.token_ids, 0], settings)["removed_by"].tolist()
    assert ended == [None] * len(trace.token_ids) + ["stop_strings"]


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("preset", "taken"),
    [
        ("vllm", ["max_new_tokens", "temperature", "top_k", "repetition_penalty"]),
        ("llama.cpp", ["temperature", "top_k"]),
        ("ctranslate2", []),
    ],
)
def test_an_engine_takes_its_share_of_the_checkpoints_config(preset, taken):
    hf = tiny("gpt2")
    hf.generation_config.update(do_sample=True, temperature=0.6, top_k=7, repetition_penalty=1.5)
    hf.generation_config.update(max_new_tokens=3, bad_words_ids=[[5]], guidance_scale=2.0)
    trace = dk.generate(dk.load(hf), [3], preset=preset, max_input_length=9)
    origins = trace.settings.to_frame()["origin"].drop("eos_token_id")
    assert origins[origins == "model config"].index.tolist() == taken
    assert trace.rerun(top_k=0).settings.top_k == 0
    assert (dk.Settings(preset, top_p=dk.Settings(preset).top_p) != dk.Settings(preset)) == bool(
        taken
    )


def test_the_llama_cpp_preset_takes_all_of_a_servers_own_defaults():
    model = toy()
    model.generation_config |= {"repetition_penalty": 1.2, "repeat_last_n": 8}
    settings = dk.generate(model, [1], preset="llama.cpp", max_new_tokens=1).settings
    assert (settings.repetition_penalty, settings.origin("repeat_last_n")) == (1.2, "model config")


def test_vllm_raises_a_tiny_temperature():
    d = dk.distribution([0.01, 0.0], preset="vllm", temperature=1e-4)
    assert d.probs[0].item() == pytest.approx(1 / (1 + math.exp(-1)))


@pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")
@pytest.mark.parametrize(
    ("preset", "name", "value"),
    [
        ("transformers", "frequency_penalty", 1),
        ("vllm", "no_repeat_ngram_size", 2),
        ("vllm", "temperature", 2.5),
        ("vllm", "top_p", 0),
        ("llama.cpp", "num_beams", 2),
        ("llama.cpp", "min_length", 2),
        ("ctranslate2", "min_p", 0.1),
        ("ctranslate2", "top_k", 4),
        ("internlm", "typical_p", 0.5),
    ],
)
def test_what_an_engine_lacks_is_refused_by_name(preset, name, value):
    with pytest.raises(ValueError, match=name):
        dk.distribution([1, 2, 3], preset=preset, **{name: value})


def test_transformers_preset_merges_the_model_config_and_shows_origins():
    hf = tiny("gpt2")
    hf.generation_config.update(
        repetition_penalty=1.5, max_length=12, bad_words_ids=[[5], [7, 7]], forced_eos_token_id=2
    )
    trace = dk.generate(dk.load(hf), [3, 4], preset="transformers", no_repeat_ngram_size=2)
    assert [trace.token_ids] == reference(hf, [3, 4], no_repeat_ngram_size=2)[0]
    origins = trace.settings.to_frame()["origin"]
    assert origins[["top_k", "repetition_penalty", "no_repeat_ngram_size"]].tolist() == [
        "preset",
        "model config",
        "argument",
    ]
    assert trace.rerun(do_sample=True, top_k=None).settings.top_k == 0
    assert dk.generate(dk.load(hf), [3, 4]).stages == ()


def test_a_config_key_that_is_not_modelled_draws_a_warning():
    hf = tiny("gpt2")
    hf.generation_config.exponential_decay_length_penalty = (2, 1.5)
    with pytest.warns(UserWarning, match="exponential_decay_length_penalty"):
        dk.generate(dk.load(hf), [3], preset="transformers")
