"""What each server does its own way. The samples follow replies that were recorded from them."""

import math

import pytest
from dialects import (
    CHAT,
    DOT,
    ENTRIES,
    FORMS,
    HEAD,
    NI,
    NO,
    PIECES,
    RESPONSE,
    TAIL,
    WAY,
    YES,
    Q,
    Writes,
)

import decodekit as dk


def as_lists(entries):
    tops = [e and {x["token"]: x["logprob"] for x in e["top_logprobs"]} for e in entries]
    values = [e and e["logprob"] for e in entries]
    tokens = [e["token"] if e else "Q" for e in entries]
    return {"tokens": tokens, "token_logprobs": values, "top_logprobs": tops}


def completion(text, logprobs, reason="length", **more):
    return {"choices": [{"text": text, "logprobs": logprobs, "finish_reason": reason} | more]}


GREEDY = {"prompt": "Q", "temperature": 0}


def agrees(trace, own):
    both = dk.compare(trace, own), dk.compare(own, trace)
    return trace.text == own.text and [(c.cause, c.evidence) for c in both] == [(None, ())] * 2


@pytest.mark.parametrize("form", ["lists", "chat", "ids"])
def test_vllm_writes_a_character_on_its_last_token(form):
    model = Writes(YES, HEAD, TAIL, DOT)
    entries, ids = model.entries(["Yes", "", NI, "."]), list(model.ids) * (form == "ids")
    logprobs = {"content": entries} if form == "chat" else as_lists(entries)
    reply = completion(f"Yes{NI}.", logprobs, stop_reason=None, token_ids=ids)
    trace = dk.from_response(reply, GREEDY, model)
    assert trace.token_ids == list(model.ids)
    assert trace.sequences[0].logprobs == pytest.approx(
        model.greedy().sequences[0].logprobs, abs=1e-5
    )
    assert agrees(trace, model.greedy())
    assert trace.steps[2].stored[0].entries == 1  # the alternatives' text names other tokens
    assert dk.from_response(reply).text == f"Yes{NI}."


def test_ollama_loses_the_bytes_of_a_part_of_a_character():
    model = Writes(HEAD, TAIL, YES, HEAD, TAIL)
    entries = model.entries(
        ["��", "�", "Yes", "��", "�"], lambda p: "�" * len(p) if p[0] > 127 else p.decode()
    )
    reply = {"response": f"{NI}Yes{NI}", "done": True, "done_reason": "length", "logprobs": entries}
    trace = dk.from_response(
        reply, {"prompt": "Q", "raw": True, "options": {"temperature": 0}}, model
    )
    assert trace.token_ids == list(model.ids)
    assert agrees(trace, model.greedy())
    assert dk.from_response(reply).text == reply["response"]


def test_a_reply_that_is_cut_inside_a_character_opens_without_that_token():
    model = Writes(YES, HEAD)
    reply = completion("Yes", as_lists(model.entries(["Yes", ""])), stop_reason=None)
    assert dk.from_response(reply, GREEDY, model).token_ids == [YES]


@pytest.mark.parametrize("request_", [GREEDY | {"echo": True, "max_tokens": 2}, None])
def test_an_echo_is_the_prompt(request_):
    model = Writes(YES, NO)
    reply = completion(
        "QYes no", as_lists([None, *model.entries(["Yes", " no"])]), stop_reason=None
    )
    reply["usage"] = {"prompt_tokens": 1, "completion_tokens": 2}
    trace = dk.from_response(reply, request_, model)
    assert (trace.prompt_ids, trace.token_ids, trace.text) == ([Q], [YES, NO], "Yes no")


def test_vllm_with_tokens_as_ids_is_not_llama_cpp():
    def entry(token_id, logprob, data):
        return {"token": f"token_id:{token_id}", "logprob": logprob, "bytes": list(data)}

    top = [entry(YES, -0.1, b"token_id:2"), entry(DOT, -3.0, b"token_id:4")]
    logprobs = {"content": [entry(YES, -0.1, b"Yes") | {"top_logprobs": top}]}
    choice = {"message": {"content": "Yes"}, "logprobs": logprobs, "stop_reason": None}
    for model in (Writes(YES), None):
        trace = dk.from_response({"choices": [choice]}, {"prompt": "Q"}, model)
        assert (trace.engine, trace.settings.top_k, trace.token_ids) == ("vllm", 0, [YES])
        assert (trace.text, trace.steps[0].distribution().raw.best(3)) == ("Yes", [YES, DOT])


@pytest.mark.parametrize("listed", [["Yes"], ["Yes", " no"], ["Yes", " no", " way"]])
def test_a_reply_that_met_a_stop_string_agrees_with_an_equal_run(listed):
    model = Writes(YES, NO, WAY, DOT)
    reply = completion("Yes ", {"content": model.entries(listed)}, "stop")
    trace = dk.from_response(reply, GREEDY | {"stop": "no way"}, model)
    assert trace.finish_reason == "stop"
    assert agrees(trace, model.greedy(stop_strings="no way"))


def test_llama_server_holds_text_back_while_it_may_be_a_stop_string():
    model = Writes(NO, NO, DOT)
    chunks = []
    for token_id, released, entry in zip(
        model.ids, ["", "", " no no."], model.entries([" no", " no", "."]), strict=True
    ):
        top = [e | {"id": PIECES.index(e["token"].encode())} for e in entry["top_logprobs"][:2]]
        own = entry | {"id": token_id, "token": released, "top_logprobs": top}
        chunks.append({"content": released, "stop": False, "completion_probabilities": [own]})
    for own_model in (model, None):
        trace = dk.from_response(chunks, model=own_model)
        assert (trace.token_ids, trace.text) == ([NO, NO, DOT], " no no.")


def test_ollamas_count_of_the_prompt_shows_another_template():
    served, local = Writes(YES, NO), Writes(YES, DOT)
    reply = {"response": "Yes no", "done": True, "logprobs": served.entries(["Yes", " no"])}
    request = {"prompt": "Q", "raw": True, "options": {"temperature": 0}}
    trace = dk.from_response(reply | {"prompt_eval_count": 14}, request, local)
    assert dk.compare(trace, local.greedy()).cause == "prompt"


def test_ollamas_v1_route_has_ollamas_rules():
    reply = completion("Yes", {"content": Writes(YES).entries(["Yes"])})
    reply["system_fingerprint"] = "fp_ollama"
    with pytest.warns(UserWarning, match="top_k is left out: Ollama's /v1 routes ignore it"):
        trace = dk.from_response(reply, {"prompt": "Q", "top_k": 1})
    settings = trace.settings
    assert (trace.engine, settings.preset) == ("ollama", "ollama")
    assert (settings.top_k, settings.temperature, settings.top_p) == (40, 1, 1)


def test_sglangs_entries_are_from_after_the_temperature():
    model = Writes(YES, NO)
    entries = model.entries(["Yes", " no"], temperature=0.5)
    reply = completion("Yes no", {"content": entries}, matched_stop=None)
    trace = dk.from_response(reply, {"prompt": "Q", "temperature": 0.5}, model)
    own = dk.generate(model, "Q", temperature=0.5, forced_token_ids=[YES, NO], max_new_tokens=2)
    assert trace.engine == "sglang"
    assert trace.summaries()[0].prob == pytest.approx(own.summaries()[0].prob, abs=1e-4)
    assert (math.isnan(trace.summaries()[0].raw_prob), trace.summaries()[0].rank) == (True, 1)
    assert agrees(trace, own)
    alone = dk.from_response(reply).summaries()[0]
    assert (math.isnan(alone.raw_prob), alone.prob) == (True, trace.summaries()[0].prob)
    plain = completion("Yes no", {"content": model.entries(["Yes", " no"])}, matched_stop=None)
    raw = dk.from_response(plain, GREEDY).summaries()[0].raw_prob
    assert raw == pytest.approx(own.summaries()[0].raw_prob, abs=1e-4)


def test_sglang_writes_a_part_of_a_character_as_latin_1():
    model = Writes(HEAD, TAIL)
    texts = [PIECES[i].decode("latin-1") for i in model.ids]
    reply = completion(
        NI, as_lists(model.entries(texts, lambda p: p.decode("latin-1"))), matched_stop=None
    )
    assert dk.from_response(reply, GREEDY, model).token_ids == [HEAD, TAIL]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_opens(form):
    trace = dk.from_response(FORMS[form], {"temperature": 1} if form == "sglang" else None)
    assert (trace.text, trace.finish_reason) == ("Yes no", "length")
    assert trace.sequences[0].logprobs == pytest.approx([e["logprob"] for e in ENTRIES], abs=1e-5)


def test_the_requests_of_responses_and_gemini_give_the_chat_and_the_settings():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"}]
    trace = dk.from_response(RESPONSE | {"top_p": 0.5}, {"instructions": "Be brief.", "input": "Q"})
    assert (trace.prompt.given, trace.settings.top_p) == (chat, 0.5)
    request = {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [{"role": "user", "parts": [{"text": "Q"}]}],
        "generationConfig": {"topP": 0.5, "maxOutputTokens": 2},
    }
    trace = dk.from_response(FORMS["gemini"], request)
    assert (trace.prompt.given, trace.settings.top_p, trace.engine) == (chat, 0.5, "gemini")


def test_deepseeks_reasoning_comes_first():
    message = {"reasoning_content": "Yes", "content": " no"}
    logprobs = {"reasoning_content": ENTRIES[:1], "content": ENTRIES[1:]}
    assert (
        dk.from_response({"choices": [{"message": message, "logprobs": logprobs}]}).text == "Yes no"
    )


def test_a_filter_and_an_error_are_named():
    choice = CHAT["choices"][0]
    filtered = dk.from_response({"choices": [choice | {"finish_reason": "content_filter"}]})
    assert filtered.finish_reason == dk.diagnose(filtered)[0].kind == "content_filter"
    error = {"error": {"message": "The GPU fell over"}}
    chunk = {"choices": [{"delta": {"content": "Yes"}, "logprobs": {"content": ENTRIES[:1]}}]}
    for reply in ({"choices": [choice | error]}, [chunk, error]):
        trace = dk.from_response(reply)
        assert (trace.finish_reason, dk.diagnose(trace)[0].kind) == ("error", "server_error")
        assert "The GPU fell over" in trace.notes[0]
    with pytest.raises(ValueError, match="The GPU fell over"):
        dk.from_response({"choices": [{"message": {"content": ""}} | error]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Internal Server Error", "not JSON: 'Internal Server Error'"),
        ("Unauthorized", "not JSON: 'Unauthorized'"),
        ("The answer is 3/4, or so.", "not JSON"),
        ("ChatCompletion(id='a', choices=[])", "Pass the object"),
        ("{'created': datetime(2026, 1, 5)}", "holds objects"),
        ('HTTP/2 429\nretry-after: 3\n\n{"error": "Slow down"}', "an error: Slow down"),
    ],
)
def test_pasted_text_gets_a_message_about_the_text(text, message):
    with pytest.raises(ValueError, match=message):
        dk.from_response(text)
