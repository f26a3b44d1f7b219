import ast
import math

import pytest
import torch
from copied import arguments, body, executed, notes
from helpers import constant, tiny, toy

import decodekit as dk
from decodekit.engines.reading import read_settings
from decodekit.engines.snippets import ENGINES, snippet

AWKWARD = 'He said """hi"""\n\'\'\' \\ {x} \u2028 #'


def test_the_decodekit_call_repeats_the_text_forks_and_all(distil):
    settings = {"top_p": 0.9, "logit_bias": {13: -math.inf}, "max_new_tokens": 6}
    trace = dk.generate(distil, AWKWARD, preset="llama.cpp", top_k=0, **settings).fork(0, 262)
    assert executed(snippet(trace))["trace"].token_ids == trace.token_ids


def test_the_transformers_call_gives_the_same_ids(distil):
    settings = {"repetition_penalty": 1.2, "logit_bias": {198: -5}, "stop_strings": "zzz"}
    trace = dk.generate(distil, AWKWARD, num_beams=2, max_new_tokens=6, **settings)
    code = snippet(trace, "transformers")
    assert "# Note" not in code
    assert executed(code)["output"][0, -6:].tolist() == trace.token_ids


@pytest.mark.parametrize(
    ("engine", "call"), [("decodekit", "dk.generate"), ("transformers", "model.generate")]
)
def test_a_config_and_a_dtype_that_were_set_in_memory_are_written_out(engine, call):
    hf = tiny("gpt2", torch.bfloat16)
    hf.generation_config.update(do_sample=True, top_k=3, max_length=30)
    trace = dk.generate(dk.load(hf), [1, 5], preset="transformers", max_new_tokens=2)
    code = snippet(trace, engine)
    written = arguments(code, call)
    assert (written["do_sample"], written["top_k"]) == (True, 3)
    assert "max_length" not in written
    assert "dtype='bfloat16'" in code


def test_the_internlm_call_gives_the_same_ids():
    model = toy()
    trace = dk.generate(model, [1, 4], preset="internlm", do_sample=False, max_length=9)
    generator = dk.SequenceGenerator(model, 2, 0, 1)
    output = executed(snippet(trace, "internlm"), generator=generator)["output"]
    assert torch.equal(output[0, 0, 2:], torch.tensor(trace.token_ids))


@pytest.mark.parametrize(
    ("engine", "call", "expected"),
    [
        ("transformers", "model.generate", {"do_sample": True, "top_k": 0, "max_new_tokens": 4}),
        ("vllm", "SamplingParams", {"max_tokens": 4}),
        (
            "ctranslate2",
            "generator.generate_tokens",
            {"sampling_topk": 0, "max_length": 4, "end_token": [2]},
        ),
    ],
)
def test_an_engines_hidden_defaults_are_switched_off(engine, call, expected):
    trace = dk.generate(toy(), [1], max_new_tokens=4)
    assert arguments(snippet(trace, engine), call) == expected


@pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")
def test_llama_cpp_is_given_the_order_and_every_value():
    request = body(dk.generate(toy(), [1], temperature=0.5, top_k=3, dry_sequence_breakers=None))
    assert request["samplers"] == ["temperature", "top_k"]
    assert (request["top_p"], request["min_p"]) == (1, 0)
    assert request["dry_sequence_breakers"]
    usual = body(dk.generate(toy(), [1], preset="llama.cpp", max_new_tokens=2))
    assert usual.keys() == request.keys()
    spelt = {"temperature": 0.8, "top_k": 40, "repeat_penalty": 1, "mirostat": 0, "logit_bias": []}
    assert usual.items() >= spelt.items()


def test_what_cannot_be_carried_over_is_said():
    trace = dk.generate(toy(), [1], temperature=0.5, top_k=3, min_p=0.1, repetition_penalty=1.2)
    said = snippet(trace.fork(0, 5), "ctranslate2")
    for expected in ("min_p=0.1", "does not see the prompt"):
        assert expected in said
    assert "another order" not in said  # top-k keeps the same tokens at any temperature
    assert "another order: min_p before temperature" in snippet(trace, "ollama")


@pytest.mark.parametrize(
    ("settings", "engine", "note"),
    [
        ({"stop_strings": list("abcde")}, "vllm", "more than 4 entries in stop_strings"),
        ({"allowed_token_ids": range(1025)}, "vllm", "more than 1,024 entries in allowed"),
        ({"suppress_tokens": range(1025)}, "vllm", "more than 1,024 entries in logit_bias"),
        ({"logit_bias": {3: 500}}, "vllm", "±100"),
        ({"temperature": 3}, "vllm", "temperature=3.0 is left out"),
        ({"stop_strings": "a", "min_new_tokens": 1}, "vllm", "only after min_new_tokens"),
        ({"presence_penalty": 1, "forced_token_ids": [4]}, "vllm", "does not see the fork"),
        ({"forced_token_ids": [2]}, "vllm", "the fork is the whole text"),
        ({"mirostat": 2, "top_k": 3}, "llama.cpp", "skips top_k"),
        ({"eos_token_id": 5}, "llama.cpp", "eos_token_id=(5,) is left out"),
        ({"bad_words_ids": [[3, 4]]}, "llama.cpp", "bad_words_ids=((3, 4),) is left out"),
        ({"num_beams": 2}, "ctranslate2", "beams by its own rules"),
    ],
)
def test_an_engines_limits_are_said(settings, engine, note):
    trace = dk.generate(constant([0.0] * 1100, eos=2), [1], max_new_tokens=2, seed=0, **settings)
    (said,) = notes(snippet(trace, engine))
    assert note in said


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"eos_token_id": None}, {"ignore_eos": True, "stop_token_ids": []}),
        ({"eos_token_id": 1}, {"ignore_eos": True, "stop_token_ids": [1]}),
        ({"eos_token_id": 2}, {}),
        ({"bad_words_ids": [[0, 1], [3]]}, {"bad_words": ["ab"], "logit_bias": {3: -100}}),
        ({"min_length": 3}, {"min_tokens": 2}),
    ],
)
def test_vllm_is_told_of_endings_and_bans(settings, expected):
    model = toy(size=4, tokens=[" a", "b", "$", "\n"])
    code = snippet(dk.generate(model, [1], max_new_tokens=4, **settings), "vllm")
    assert arguments(code, "SamplingParams") == {"max_tokens": 4} | expected


def test_a_fork_follows_the_prompt_as_ids_and_uses_up_length():
    settings = {"max_new_tokens": 9, "min_new_tokens": 3, "forced_token_ids": [7, 8]}
    trace = dk.generate(toy(), " 1 3", **settings)
    code = snippet(trace, "vllm")
    assert "{'prompt_token_ids': [1, 3] + [7, 8]}" in code
    assert (arguments(code, "SamplingParams"), notes(code)) == (
        {"max_tokens": 7, "min_tokens": 1},
        [],
    )
    assert (body(trace)["prompt"], body(trace)["n_predict"]) == ([1, 3, 7, 8], 7)
    generator = dk.SequenceGenerator(toy(eos=None), None, 0, 1)
    output = executed(snippet(trace, "internlm"), generator=generator)["output"]
    assert (output[0, 0, :4].tolist(), output.shape[-1]) == ([1, 3, 7, 8], 11)


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp", "internlm"])
def test_an_engine_that_cannot_run_an_encoder_decoder_says_only_that(engine):
    code = snippet(dk.generate(dk.load(tiny("t5")), [3, 4], max_new_tokens=2), engine)
    assert code.splitlines() == notes(code)
    assert f"{engine} cannot run this encoder-decoder" in code


def test_a_logged_chat_is_copied_as_messages_and_its_made_up_ids_are_not():
    entries = [{"token": token, "logprob": -0.1, "top_logprobs": []} for token in ("Hi", "")]
    choice = {"index": 0, "message": {"content": "Hi"}, "finish_reason": "stop"}
    reply = {"model": "big", "choices": [choice | {"logprobs": {"content": entries}}]}
    chat = [{"role": "user", "content": "Hello"}]
    trace = dk.from_response(reply, {"messages": chat, "max_tokens": 5, "top_p": 0.5})
    assert body(trace)["messages"] == chat
    code = snippet(trace, "vllm")
    assert arguments(code, "SamplingParams") == {"top_p": 0.5, "max_tokens": 5}
    assert "'big' is the server's name" in code
    for engine in ("decodekit", "transformers", "vllm", "ctranslate2"):
        assert repr(chat) in snippet(trace, engine)
        assert "end_token" not in snippet(trace, engine)
    assert all("tokens are unknown" in snippet(dk.from_response(reply), e) for e in ENGINES)


def test_imported_settings_are_written_out_for_decodekit():
    settings = read_settings(
        "temperature_last: true\ntemperature: 3\nmin_p: 0.2\nfrequency_penalty: 1"
    )
    trace = dk.generate(model := toy(), [1, 4], settings)
    again = executed(snippet(trace), model=model)["trace"]
    assert (again.stages, again.token_ids) == (trace.stages, trace.token_ids)


@pytest.mark.parametrize("engine", ENGINES)
def test_text_enters_the_code_only_as_literals(engine):
    def stage(scores, history):
        return scores

    stage.__name__ = "x\nraise SystemExit"
    model = toy(size=3, eos=None, tokens=[AWKWARD, "b", "c"], name="'\nraise SystemExit")
    trace = dk.generate(model, AWKWARD, stop_strings=AWKWARD * 3, stages=[stage], max_new_tokens=2)
    tree = list(ast.walk(ast.parse(snippet(trace, engine))))
    assert not any(isinstance(node, ast.Raise) for node in tree)
    assert engine == "internlm" or AWKWARD in [getattr(node, "value", 0) for node in tree]
