"""`from_response`, on replies that llama-server wrote and on ones worked out by hand."""

import json
import math
from copy import deepcopy

import pytest
from helpers import DATA

import decodekit as dk
from decodekit import plots
from decodekit.recorders.responses import sources

REPLIES = DATA / "replies"
CHAT, REQUEST = (json.loads((REPLIES / n).read_text()) for n in ("chat.json", "chat_request.json"))
TEXT = CHAT["choices"][0]["message"]["content"]
TOKENS = ["</s>", "Yes", "No", "Maybe", ".", "!", "Well"]
FIRST, SECOND = {"Yes": 0.6, "No": 0.3, "Maybe": 0.05}, {".": 0.7, "!": 0.2, "Well": 0.01}


def entry(token, top, own=None):
    def one(text, p):
        return {"token": text, "bytes": list(text.encode()), "logprob": math.log(p)}

    return one(token, own or top[token]) | {"top_logprobs": [one(*pair) for pair in top.items()]}


def chat(*texts, reason="stop"):
    choices = [
        {
            "index": i,
            "message": {"role": "assistant", "content": "".join(tokens)},
            "logprobs": {"content": list(map(entry, tokens, (FIRST, SECOND)))},
            "finish_reason": reason,
        }
        for i, tokens in enumerate(texts)
    ]
    return {"model": "hosted", "choices": choices, "usage": {"prompt_tokens": 1}}


def completion(tokens=("No", "."), **more):
    tops = [{text: math.log(p) for text, p in top.items()} for top in (FIRST, SECOND)]
    lists = {"tokens": list(tokens), "top_logprobs": tops}
    lists["token_logprobs"] = [top[token] for top, token in zip(tops, tokens, strict=True)]
    return {"choices": [{"text": "No.", "logprobs": lists, "finish_reason": "stop"} | more]}


def ollama_chunks():
    parts = [{"response": t, "logprobs": [entry(t, p)]} for t, p in (("No", FIRST), (".", SECOND))]
    return [part | {"done": False} for part in parts] + [{"done": True, "done_reason": "stop"}]


def chat_chunks():
    deltas = [
        {"index": i, "delta": {"content": t}, "logprobs": {"content": [entry(t, top)]}}
        for top, tokens in ((FIRST, ["No", "Yes"]), (SECOND, [".", "!"]))
        for i, t in enumerate(tokens)
    ]
    ends = [{"index": i, "delta": {}, "logprobs": None, "finish_reason": "stop"} for i in (1, 0)]
    return [{"choices": [part]} for part in deltas + ends] + [{"choices": [], "usage": None}]


def speller():
    return dk.FunctionModel(lambda ids: [0.0] * len(TOKENS), len(TOKENS), 0, tokens=TOKENS)


FORMS = {
    "chat": lambda: chat(["No", "."]),
    "json": lambda: json.dumps(chat(["No", "."])),
    "completions": completion,
    "chunks": lambda: iter(chat_chunks()),
    "ollama": lambda: "\n".join(map(json.dumps, ollama_chunks())),
}


@pytest.mark.parametrize("model", [None, speller()], ids=["alone", "with a model"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_text_and_probabilities(form, model):
    trace = dk.from_response(FORMS[form](), model=model)
    assert (trace.text, trace.finish_reason) == ("No.", "stop")
    assert [s.raw_prob for s in trace.summaries()] == pytest.approx([0.3, 0.7])
    assert [s.rank for s in trace.summaries()] == [2, 1]
    assert trace.steps[0].distribution().to_frame()["token"].tolist() == list(FIRST)
    assert trace.summaries()[0].survivors is None
    assert model is None or trace.token_ids == [2, 4]


@pytest.mark.slow
def test_the_clients_objects_are_read():
    types = pytest.importorskip("openai.types.chat")
    whole = dk.from_response(types.ChatCompletion.model_validate(CHAT))
    chunks = [found.value for found in sources.values_in(REPLIES / "chat.sse")]
    streamed = dk.from_response(map(types.ChatCompletionChunk.model_validate, chunks))
    assert (whole.text, whole.finish_reason, streamed.text) == (TEXT, "eos", TEXT)
    assert streamed.token_ids == whole.token_ids[:-1]  # a stream has no entry for EOS


def test_choices_become_samples_and_a_broken_stream_is_cancelled():
    assert [s.text for s in dk.from_response(chat_chunks()).sequences] == ["No.", "Yes!"]
    uneven = dk.from_response(chat(["Yes"], ["No", "."]), {"n": 2, "messages": []})
    assert [s.text for s in uneven.sequences] == ["Yes", "No."]
    assert dk.from_response(chat_chunks()[:1]).finish_reason == "cancelled"


def test_llama_servers_own_report_gives_the_settings():
    whole, streamed = (dk.from_response(REPLIES / name) for name in ("llama.json", "llama.sse"))
    reply = json.loads((REPLIES / "llama.json").read_text())
    assert whole.text == streamed.text == reply["content"]
    assert (whole.settings.preset, whole.settings.top_k) == ("llama.cpp", 3)
    assert whole.finish_reason == "length"
    assert all(s.survivors <= 3 and s.prob > 0 for s in whole.summaries())


def test_tokens_that_the_server_folds_into_a_character_are_marked_unknown():
    trace = dk.from_response(REPLIES / "llama_emoji.json")
    assert trace.text == "😀😀"
    assert [math.isnan(p) for p in trace.sequences[0].logprobs] == [True, False] * 2
    assert "no probabilities for 2 tokens" in trace.notes[-1]


def test_the_request_gives_the_stages_as_far_as_the_entries_reach():
    def final(**request):
        trace = dk.from_response(chat(["No", "."]), {"prompt": "?"} | request)
        return trace.summaries()[0]

    assert (final(top_p=0.8).prob, final(top_p=0.8).survivors) == (pytest.approx(1 / 3), 2)
    for request in ({"temperature": 1.5}, {"logit_bias": {"9": 5}}, {"repetition_penalty": 1.3}):
        assert math.isnan(final(**request).prob)
    assert final(top_p=0.99).survivors is None


def test_other_settings_are_compared_with_no_model():
    trace = dk.from_response(chat(["No", "."]), {"prompt": "?", "top_p": 0.8})
    step = dk.compare(trace, {"top_k": 1}).steps[0]
    assert (step.prob_b, step.only_a, step.divergence) == (0, 1, pytest.approx(1 / 3))
    assert math.isnan(dk.compare(trace, {"temperature": 2.0}).steps[0].divergence)


def test_a_chosen_token_outside_the_top_has_no_rank():
    reply = chat(["No"])
    reply["choices"][0]["logprobs"]["content"] = [entry("Well", FIRST, 0.001)]
    summary = dk.from_response(reply).summaries()[0]
    assert (summary.raw_prob, summary.rank) == (pytest.approx(0.001), None)
    reply["choices"][0]["logprobs"]["content"][0]["logprob"] = -9999.0
    assert math.isnan(dk.from_response(reply).summaries()[0].raw_prob)


def test_tokens_that_spell_another_text_draw_a_note():
    reply = chat(["No", "."])
    assert not any("differs from its content" in note for note in dk.from_response(reply).notes)
    reply["choices"][0]["message"]["content"] = "Edited."
    assert "differs from its content" in dk.from_response(reply).notes[-1]


def test_an_eos_that_the_reply_spells_out_is_no_part_of_the_text():
    reply = chat(["No", "."])
    reply["choices"][0]["logprobs"]["content"].append(entry("</s>", {"</s>": 0.9}))
    trace = dk.from_response(reply)
    assert (trace.text, trace.finish_reason, len(trace.steps)) == ("No.", "eos", 3)


def test_vllms_ids_are_used():
    reply = completion(stop_reason=None, prompt_token_ids=[6, 5], token_ids=[2, 4])
    trace = dk.from_response(reply, model=speller())
    assert (trace.engine, trace.prompt_ids, trace.token_ids) == ("vllm", [6, 5], [2, 4])


def test_a_loop_is_diagnosed():
    reply = chat(["Yes"], reason="length")
    reply["choices"][0]["logprobs"]["content"] = [entry("Yes", FIRST), entry(".", SECOND)] * 10
    findings = dk.diagnose(dk.from_response(reply, {"prompt": "?", "temperature": 0}))
    assert "“Yes.” comes 10 times" in next(f.message for f in findings if f.kind == "loop")


# ipywidgets 7 calls a deprecated method of traitlets.
@pytest.mark.slow
@pytest.mark.filterwarnings("error", "ignore:Deprecated in traitlets 4.1, use the instance")
@pytest.mark.parametrize("name", ["llama.json", "llama_emoji.json"])
def test_a_trace_is_saved_plotted_diagnosed_and_shown(name, tmp_path):
    from driving import exported_html

    from decodekit_widgets import export_html, show

    trace = dk.from_response(REPLIES / name)
    trace.save(tmp_path / "trace")
    loaded = dk.Trace.load(tmp_path / "trace")
    assert (loaded.text, loaded.notes) == (trace.text, trace.notes)
    assert loaded.vocabulary.decode(loaded.token_ids) == trace.text
    assert loaded.to_frame()["prob"].equals(trace.to_frame()["prob"])
    assert dk.diagnose(loaded) == dk.diagnose(trace)
    d = loaded.steps[0].distribution()
    assert all(figure.axes for figure in (plots.steps(loaded), plots.stages(d), plots.cuts(d)))
    for shown in (loaded, dk.compare(loaded, {"temperature": 0.5})):
        viewer = show(shown)
        viewer.select(len(loaded.steps) - 1)
        viewer.close()
        export_html(shown, tmp_path / "page.html")
        last = trace.vocabulary.label(trace.token_ids[-1])
        assert last in exported_html(tmp_path / "page.html")


def changed(change):
    reply = deepcopy(chat(["No", "."]))
    change(reply["choices"][0]["logprobs"]["content"][0])
    return reply


BAD = {
    '"logprobs": true and "top_logprobs"': {"choices": [{"message": {"content": "Hi"}}]},
    'Set "logprobs": 5': {"choices": [{"text": "Hi", "logprobs": None}]},
    'Set "n_probs"': {"content": "Hi", "stop": True},
    'Set "logprobs": true': {"response": "Hi", "done": True},
    "post_sampling_probs": {"completion_probabilities": [{"token": "a", "top_probs": []}]},
    "is an error: Bad key": {"error": {"message": "Bad key"}},
    "no reply of": REQUEST,
    "several replies": [chat(["No"]), chat(["Yes"])],
    "cut short": json.dumps(CHAT)[:200],
    "nested too deeply": "[" * 100_000,
    "is empty": [],
    "not int": 3,
    "0.3 is not a log-probability": changed(lambda e: e.update(logprob=0.3)),
    "do not add up": changed(lambda e: e["top_logprobs"][2].update(logprob=-0.1)),
    "'logprob' is missing": changed(lambda e: e.pop("logprob")),
    "another type": {"choices": [3]},
    "only by id": changed(lambda e: e.update(token="token_id:2", bytes=None)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_its_cause(message):
    with pytest.raises(ValueError, match=message):
        dk.from_response(BAD[message])


def test_a_wrong_model_or_request_and_a_huge_file_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"no token “The” .* another tokenizer"):
        dk.from_response(CHAT, model=speller())
    with pytest.raises(ValueError, match="the request allows 2"):
        dk.from_response(CHAT, REQUEST | {"max_tokens": 2})
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**33)
    with pytest.raises(ValueError, match="too large"):
        dk.from_response(tmp_path / "huge")
