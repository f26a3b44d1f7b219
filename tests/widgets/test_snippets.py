import ast
import math
from contextlib import closing

import pytest
import torch
from helpers import tiny, toy

import decodekit as dk
from decodekit_widgets import explore
from decodekit_widgets.snippets import ENGINES

AWKWARD = 'He said """hi"""\n\'\'\' \\ {x} \u2028 #'


def snippet(trace, engine="decodekit"):
    with closing(explore(trace)) as explorer:
        assert explorer.wait(60)
        return explorer.code(engine)


def executed(code, **names):
    exec(code, names)
    return names


def arguments(code, call):
    calls = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call))
    found = next(node for node in calls if ast.unparse(node.func) == call)
    return {
        keyword.arg: ast.literal_eval(keyword.value)
        for keyword in found.keywords
        if keyword.arg != "attention_mask"
    }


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
        ("ctranslate2", "generator.generate_tokens", {"sampling_topk": 0, "max_length": 4}),
    ],
)
def test_an_engines_hidden_defaults_are_switched_off(engine, call, expected):
    trace = dk.generate(toy(), [1], max_new_tokens=4)
    assert arguments(snippet(trace, engine), call) == expected


def test_llama_cpp_is_given_the_order_and_neutral_values():
    code = snippet(dk.generate(toy(), [1], temperature=0.5, top_k=3), "llama.cpp")
    body = executed(code.partition("request =")[0])["body"]
    assert body["samplers"] == ["temperature", "top_k"]
    assert (body["top_p"], body["min_p"]) == (1, 0)


def test_what_cannot_be_carried_over_is_said():
    trace = dk.generate(toy(), [1], temperature=0.5, top_k=3, min_p=0.1, repetition_penalty=1.2)
    notes = snippet(trace.fork(0, 5), "ctranslate2")
    for expected in ("min_p=0.1", "forced_token_ids", "another order", "does not see the prompt"):
        assert expected in notes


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
