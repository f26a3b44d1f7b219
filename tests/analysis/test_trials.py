"""`diagnose(test=True)` tries each suggestion, and claims only what it saw."""

from dataclasses import replace

import pytest
import torch
from helpers import toy

import decodekit as dk

pytestmark = pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")


def looping(lead=8.0, **options):
    """Likes to go 3, 4, 5, 3, 4, 5 and so on."""

    def logits(ids):
        scores = toy(30, scale=0.5).fn(ids)
        scores[3 + (ids[-1] - 2) % 3] = lead
        return scores

    return dk.FunctionModel(logits, 30, **options)


def run(model, **settings):
    return dk.generate(model, [3], **{"seed": 0, "max_new_tokens": 24} | settings)


def loop_of(trace, **options):
    return next(f for f in dk.diagnose(trace, **options) if f.kind == "loop")


def test_without_test_nothing_is_generated_or_claimed():
    trace = run(model := looping(), do_sample=False)
    calls, finding = model.forward_calls, loop_of(trace)
    assert (finding.cured, finding.after, model.forward_calls) == (None, None, calls)
    assert "Tried" not in str(finding)


@pytest.mark.parametrize("preset", [None, "transformers", "vllm", "llama.cpp"])
def test_a_cure_is_the_run_that_its_suggestion_gives_and_has_no_alarm(preset):
    trace = run(looping(), preset=preset, do_sample=False)
    finding = loop_of(trace, test=True)
    assert finding.cured and "Tried" in str(finding)
    assert finding.after.token_ids == trace.rerun(**finding.suggestion).token_ids
    assert not any(f.alarm for f in dk.diagnose(finding.after))


def test_the_mildest_change_that_cures_is_the_one_suggested():
    def penalty(lead):
        trace = run(looping(lead), preset="vllm", do_sample=False)
        return loop_of(trace, test=True).suggestion["frequency_penalty"]

    assert penalty(1.6) == 0.5 < penalty(6.0)


def test_a_cure_for_a_sampled_text_is_tried_with_several_seeds():
    finding = loop_of(run(looping(12.0), do_sample=True), test=True)
    assert finding.cured and finding.outcome.endswith("of 4 seeds")
    assert finding.after.settings.seed == 0


def test_a_suggestion_that_does_not_cure_says_so():
    def always_three(scores, history):
        return scores + 1e6 * (torch.arange(30) == 3)

    trace = run(looping(), preset="vllm", do_sample=False, stages=[always_three])
    finding = loop_of(trace, test=True)
    assert finding.cured is False and "it stays" in str(finding)
    assert finding.after.token_ids == trace.token_ids


def test_a_text_is_tried_on_its_model_and_greedily_if_it_was_greedy():
    model = looping(tokens=[f" w{i}" for i in range(30)])
    text = dk.from_text(model, [3], run(model, do_sample=False).text, ended=False)
    finding = loop_of(text, test=True)
    assert finding.cured and not finding.after.settings.sampling


@pytest.mark.parametrize(("model", "words"), [(None, "holds no model"), (looping(5.0), "not the")])
def test_nothing_is_tried_without_the_traces_own_model(model, words):
    trace = run(looping(), do_sample=False)
    trace = trace.with_model(model) if model else replace(trace, model=None)
    with pytest.warns(UserWarning, match=words):
        assert loop_of(trace, test=True).cured is None


def test_a_stop_string_inside_a_word():
    tokens = ["<s>", " we", " att", "end", " the", " end", " now"]

    def stopped(*ids):
        def logits(seen):
            return [9.0 * (i == ids[min(len(seen), len(ids)) - 1]) for i in range(len(tokens))]

        model = dk.FunctionModel(logits, len(tokens), tokens=tokens)
        trace = dk.generate(model, [0], do_sample=False, max_new_tokens=4, stop_strings="end")
        return {f.kind: f for f in dk.diagnose(trace, test=True) if f.alarm}

    finding = stopped(1, 2, 3, 6)["stop_in_word"]
    assert "“attend”" in finding.message and finding.after.text == " we attend now"
    assert stopped(1, 4, 5, 6) == {}


def test_a_logged_chat_reply_that_ended_on_its_limit():
    def kinds(reason, request):
        choice = {"message": {"role": "assistant", "content": "It is in"}, "finish_reason": reason}
        reply = {"choices": [choice]}
        log = dk.read_log([{"request": request, "response": reply} if request else reply])
        return [finding.kind for finding in dk.diagnose(log[0])]

    asked = {"messages": [{"role": "user", "content": "Where is Rome?"}], "max_tokens": 3}
    assert kinds("length", None) == kinds("length", asked) == ["truncated"]
    assert kinds("stop", asked) == []
