"""`from_text`, and forks to words."""

import math

import pytest
from helpers import DISTILGPT2, FLAN, SMOL, tree

import decodekit as dk

TOKENS = ["<end>", "Q", " sea", " se", "a", "sea", "\n", "\n\n", ".", "<hid>"]
END, Q, SEA, SE, A, BARE, LINE, LINES, DOT, HID = range(len(TOKENS))


def model_of(likely):
    """After each output in `likely`, that token has nearly all the probability."""

    def logits(ids):
        return [20.0 * (i == likely.get(ids[1:])) for i in range(len(TOKENS))]

    return dk.FunctionModel(logits, len(TOKENS), END, bos_token_id=HID, tokens=TOKENS)


def writing(*ids):
    return model_of({ids[:at]: token_id for at, token_id in enumerate(ids)})


@pytest.mark.parametrize(
    "meant", [(SE, A, LINE, LINE, DOT), (SEA, LINES, DOT), (BARE, LINE, LINES)]
)
def test_the_tokens_are_those_that_the_model_would_write(meant):
    model = writing(*meant)
    trace = dk.from_text(model, "Q", model.vocabulary.decode(meant))
    assert tuple(trace.token_ids) == meant
    assert min(s.raw_prob for s in trace.summaries()) > 0.99
    assert model.forward_calls <= 3


@pytest.mark.parametrize(
    ("pasted", "assumed"),
    [
        (" sea\n.", None),
        ("Q sea\n.", "starts with the prompt"),
        ("<hid> Q sea\n.", "starts with the prompt"),
        ("sea\n.", "a space first"),
        (" sea\r\n.", "CRLF"),
        ("\ufeff sea\n.", None),
    ],
)
def test_a_text_is_taken_as_it_is_pasted_and_says_what_was_assumed(pasted, assumed):
    trace = dk.from_text(writing(SEA, LINE, DOT), "Q", pasted)
    assert (trace.token_ids, trace.text) == ([SEA, LINE, DOT], " sea\n.")
    assert [assumed in note for note in trace.notes[:-1]] == [True] * bool(assumed)


def test_an_output_that_repeats_its_prompt_is_not_taken_for_it():
    assert dk.from_text(writing(SEA, SEA), "sea", " sea sea").token_ids == [SEA, SEA]


@pytest.mark.parametrize("pasted", ["<hid> sea<end>", " sea<end>", " sea<end><end><hid>\n"])
def test_special_tokens_may_be_shown_or_hidden(pasted):
    trace = dk.from_text(writing(HID, SEA, END), "Q", pasted)
    assert (trace.token_ids, trace.finish_reason) == ([HID, SEA, END], "eos")
    assert any("does not show" in note for note in trace.notes) == (pasted[0] != "<")


@pytest.mark.parametrize(
    ("ended", "reason", "last"),
    [(None, "unknown", SEA), (True, "eos", END), (False, "length", SEA), ("stop", "stop", SEA)],
)
def test_the_ending_is_unknown_unless_it_is_given(ended, reason, last):
    trace = dk.from_text(writing(SEA, END), "Q", " sea", ended)
    assert (trace.finish_reason, trace.token_ids[-1]) == (reason, last)
    assert [f.kind for f in dk.diagnose(trace)] == ["truncated"] * (ended is False)


def test_settings_that_are_not_given_are_unknown_and_take_no_blame(tmp_path):
    model = writing(SEA, DOT, END)
    trace = dk.from_text(model, "Q", " sea.", True, top_k=2)
    trace.save(tmp_path / "trace")
    for own in (trace, dk.Trace.load(tmp_path / "trace").with_model(model)):
        assert (own.settings.origin("top_k"), own.settings.origin("top_p")) == (
            "argument",
            "unknown",
        )
        assert (own.has_settings, own.tokens_from, own.text) == (False, "model", " sea.")
        assert [s.survivors for s in own.summaries()] == [len(TOKENS)] * 3  # all others tie
        again = own.rerun(do_sample=False)
        assert (again.settings.origin("top_p"), again.has_settings) == ("default", True)
        assert dk.compare(own, again).cause is dk.compare(again, own).cause is None
    named = dk.from_text(model, "Q", " sea.", preset="llama.cpp")
    assert (named.has_settings, named.settings.top_k) == (True, 40)


def test_a_given_setting_shows_where_it_rules_the_text_out():
    trace = dk.from_text(writing(SEA, DOT), "Q", " sea\n", min_p=0.1)
    assert [s.removed_by for s in trace.summaries()] == [None, "min_p"]


def test_a_loop_is_found_and_its_cure_runs():
    model = dk.FunctionModel(lambda ids: [-9.0, 0, 5, 0, 0, 0, 0, 0, 1, -9], 10, END, tokens=TOKENS)
    [finding] = dk.diagnose(trace := dk.from_text(model, "Q", " sea" * 20))
    assert finding.kind == "loop"
    assert " sea" * 5 not in trace.rerun(**finding.suggestion).text


def test_a_fork_takes_words_in_the_models_own_tokens_and_past_the_limit():
    model = model_of({(): DOT, (DOT,): SE, (DOT, SE): A})
    trace = dk.generate(model, "Q", seed=0, max_new_tokens=2)
    assert trace.fork(1, " sea.").token_ids == [DOT, SE, A, DOT]
    assert trace.fork(1, "sea").text == ".sea"
    for words, message in (("", "is empty"), ("xyz", "no token starts")):
        with pytest.raises(ValueError, match=message):
            trace.fork(0, words)


def test_a_text_that_the_model_rules_out_still_opens():
    trace = dk.from_text(tree({(): {1: 1.0}}, 3, eos=0), [1], " 2 1")
    assert (trace.token_ids, trace.sequences[0].logprob) == ([2, 1], -math.inf)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": ""}, "pass ended=True"),
        ({"text": None}, "the text"),
        ({"ended": "yes"}, "ended must be"),
        ({"num_beams": 2}, "num_beams does not apply"),
        ({"max_new_tokens": 1}, "has 2 tokens, but the settings allow 1"),
        ({"text": "a" * 2**19}, "the limit is"),
        ({"text": "a" * 9}, "room for 8"),
        ({"ended": True, "eos_token_id": None}, "no eos_token_id"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    model = writing(SEA)
    model.context_length = 8
    with pytest.raises(ValueError, match=message):
        dk.from_text(model, "Q", **{"text": " sea."} | arguments)


@pytest.mark.parametrize(
    ("name", "prompts"),
    [
        (DISTILGPT2, ["The keeper opened the door and saw", "BREAKING:"]),
        (FLAN, ["Write a story about a dog.", "Explain why the sky is blue."]),
    ],
)
def test_sampled_texts_come_back_in_their_own_tokens(real, name, prompts):
    model, found, passes = real(name), [], 0
    for prompt in prompts:
        drawn = dk.generate(model, prompt, seed=1, num_return_sequences=10, top_p=0.9)
        for sample in drawn.sequences:
            model.clear_cache()
            calls = model.forward_calls
            trace = dk.from_text(model, prompt, sample.text, sample.finish_reason)
            found.append(trace.token_ids == sample.token_ids)
            passes += model.forward_calls - calls
            assert trace.text == sample.text or not found[-1]
    assert sum(found) >= 0.95 * len(found)
    assert passes <= 3 * len(found)


@pytest.mark.parametrize("skip_special_tokens", [True, False])
def test_a_chats_whole_decoded_output_gives_the_reply(real, skip_special_tokens):
    model, chat = real(SMOL), [{"role": "user", "content": "Say hello."}]
    own = dk.generate(model, chat, do_sample=False, max_new_tokens=40)
    assert own.finish_reason == "eos"
    ids = own.prompt_ids + own.token_ids
    pasted = model.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
    trace = dk.from_text(model, chat, pasted.replace("\n", "\r\n"), skip_special_tokens or None)
    assert (trace.token_ids, trace.finish_reason) == (own.token_ids, "eos")
    assert trace.sequences[0].logprobs == pytest.approx(own.sequences[0].logprobs, abs=1e-3)
    assert dk.diagnose(trace) == []
