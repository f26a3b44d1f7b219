"""Recorded speculative decoding, and what `predict_drafts` expects of it."""

import copy
import math

import numpy as np
import pytest
import torch
from helpers import constant, is_older_than, needs_ensemble, tiny, toy

import decodekit as dk

IDS = torch.tensor([[1, 4, 5, 6, 4, 5, 6, 4]])


def draft_of(hf, length=3):
    """The model with a little noise on its weights, which always drafts as many tokens."""
    draft, rng = copy.deepcopy(hf), torch.Generator().manual_seed(0)
    for weight in draft.parameters():
        weight.data += 0.05 * weight.std().nan_to_num() * torch.randn(weight.shape, generator=rng)
    schedule = {"num_assistant_tokens": length, "num_assistant_tokens_schedule": "constant"}
    draft.generation_config.update(**schedule, assistant_confidence_threshold=0)
    return draft


def recorded(hf, seed=0, **arguments):
    arguments = {"max_new_tokens": 16} | arguments
    torch.manual_seed(seed)
    alone, state = hf.generate(IDS, **arguments), torch.get_rng_state()
    torch.manual_seed(seed)
    with dk.record(hf) as recording:
        output = hf.generate(IDS, **arguments)
    assert (output.tolist(), torch.get_rng_state().tolist()) == (alone.tolist(), state.tolist())
    [trace] = recording.traces
    assert trace.token_ids == output[0, 1 if hf.config.is_encoder_decoder else 8 :].tolist()
    assert recording.notes == []
    return trace


def drafting(hf, how):
    return {"assistant_model": draft_of(hf)} if how == "model" else {"prompt_lookup_num_tokens": 3}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("how", ["model", "lookup"])
@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.2, "min_new_tokens": 5}])
def test_a_greedy_trace_is_the_plain_calls(kind, how, settings):
    hf = tiny(kind)
    plain, trace = recorded(hf, **settings), recorded(hf, **settings, **drafting(hf, how))
    if len(trace.token_ids) > 16 and is_older_than("5.17"):
        pytest.xfail("In transformers 5.5 to 5.13, prompt lookup can pass the length limit.")
    assert (trace.token_ids, trace.finish_reason) == (plain.token_ids, plain.finish_reason)
    assert (trace.stages, plain.drafts().empty) == (plain.stages, True)
    for a, b in zip(trace.steps, plain.steps, strict=True):
        torch.testing.assert_close(a.logits, b.logits, atol=1e-4, rtol=1e-4)
    assert trace.rerun().token_ids == trace.token_ids
    assert [f.kind for f in dk.diagnose(trace)] == [f.kind for f in dk.diagnose(plain)]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["model", "lookup"])
def test_the_drafts_have_their_rounds_verdicts_and_both_probabilities(how, tmp_path):
    if how == "lookup" and is_older_than("5.13"):
        pytest.skip("Before transformers 5.13, prompt lookup fails without an EOS id.")
    hf, passes = tiny("llama"), []
    arguments = drafting(hf, how) | {"do_sample": True, "temperature": 0.7, "top_k": 20}
    hf.lm_head.register_forward_hook(lambda *_: passes.append(1))
    drawn_from = []  # the draft's own final scores
    if draft := arguments.get("assistant_model"):
        generate = draft.generate

        def spy(**given):
            drawn_from.extend((output := generate(**given)).scores)
            return output

        draft.generate = spy
    trace = recorded(hf, max_new_tokens=40, eos_token_id=None, **arguments)
    drafts = trace.drafts()
    assert len(trace.draft_rounds) == len(passes) / 2 == 40 - drafts.accepted.sum()
    assert not drafts.accepted.all()
    assert drafts.draft_prob.isna().all() == (how == "lookup")
    for scores, row in zip(drawn_from, drafts.itertuples(), strict=False):
        assert row.draft_prob == pytest.approx(float(scores[0].softmax(-1)[row.token_id]))
    assert len(drawn_from) == 2 * len(drafts) * (how == "model")
    for _, own in drafts.groupby("round"):
        ids = [*IDS[0].tolist(), *trace.token_ids[: own.step.iloc[0]]]
        assert list(own.accepted) == sorted(own.accepted, reverse=True)
        for row in own.itertuples():
            assert not row.accepted or trace.token_ids[row.step] == row.token_id
            logits = hf(torch.tensor([ids])).logits[0, -1].detach()
            wanted = dk.distribution(logits, temperature=0.7, top_k=20).probs[row.token_id]
            assert row.target_prob == pytest.approx(float(wanted), abs=1e-4)
            ids.append(row.token_id)
    trace.save(tmp_path / "run")
    assert dk.Trace.load(tmp_path / "run").drafts().equals(drafts)


@pytest.mark.slow
def test_an_accepted_eos_ends_the_trace_and_an_early_exit_drafts_too():
    hf = tiny("llama")
    ids = recorded(hf).token_ids
    end = next(i for i in ids[1:3] if i != ids[0])
    trace = recorded(hf, assistant_model=copy.deepcopy(hf), eos_token_id=end)
    assert (trace.finish_reason, trace.drafts().accepted.all()) == ("eos", True)
    early = recorded(hf, assistant_early_exit=1)
    assert (early.token_ids, early.drafts().empty) == (ids, False)


@pytest.mark.slow
def test_a_processor_whose_state_the_drafts_advance_is_named_and_not_taken_for_rounding():
    class Counter:
        calls = 0

        def __call__(self, input_ids, scores):
            self.calls += 1
            return scores + 0.6 * self.calls * (torch.arange(40) == 9)

    hf, arguments = tiny("llama"), {"logits_processor": [Counter()], "max_new_tokens": 8}
    with dk.record(hf) as recording:
        hf.generate(IDS, assistant_model=draft_of(tiny("llama", seed=1), 8), **arguments)
    [trace] = recording.traces
    assert "Counter keeps state" in trace.notes[0]
    comparison = dk.compare(trace, trace.rerun())
    assert (comparison.cause, comparison.rounding_tie) == ("settings", False)


@pytest.mark.slow
@needs_ensemble
def test_a_mode_that_cannot_be_recorded_is_named_before_the_model_runs(recwarn):
    hf, seen = tiny("llama"), []
    arguments = {"assistant_model": draft_of(hf), "assistant_ensemble_weight": 0.5}
    alone = hf.generate(IDS, max_new_tokens=5, **arguments)
    hf.lm_head.register_forward_hook(lambda *_: seen.append(len(recwarn)))
    with dk.record(hf) as recording:
        assert hf.generate(IDS, max_new_tokens=5, **arguments).equal(alone)
    assert (recording.traces, set(seen)) == ([], {1})
    assert "assistant_ensemble_weight" in recording.notes[0]


def test_a_draft_with_another_tokenizer_is_named_and_the_call_gives_its_result(real):
    from helpers import DISTILGPT2, SMOL

    target, draft = real(DISTILGPT2), real(SMOL)
    arguments = {"assistant_model": draft.hf_model, "assistant_tokenizer": draft.tokenizer}
    arguments |= {"tokenizer": target.tokenizer, "max_new_tokens": 3}
    with (
        dk.record(target.hf_model) as recording,
        pytest.warns(UserWarning, match="another tokenizer"),
    ):
        output = target.hf_model.generate(IDS, **arguments)
    assert (recording.traces, output.shape[1] > IDS.shape[1]) == ([], True)


def test_the_prediction_by_hand():
    a, b = (constant([math.log(p) for p in row]) for row in ((0.6, 0.4), (0.3, 0.7)))
    table = dk.predict_drafts(dk.generate(a, [0], max_new_tokens=400), b, [1, 4], [0, 1])
    assert list(table.acceptance) == pytest.approx([0, 0, 0.7, 0.7])
    # Far from the text's end, a round gives (1 − α^(k + 1)) ÷ (1 − α) tokens.
    assert list(table.tokens_per_pass) == pytest.approx([1, 1, 1.7, (1 - 0.7**5) / 0.3], rel=0.005)
    assert table.break_even_cost[2] == pytest.approx(0.7, rel=0.005)
    same = dk.predict_drafts(dk.generate(a, [0], max_new_tokens=10), a, 3)
    assert same.tokens_per_pass[0] == pytest.approx(10 / 3)  # rounds of 4, 4 and 2
    from decodekit import plots

    assert len(plots.drafts(table).axes[0].lines) == 2


@pytest.mark.slow
def test_the_prediction_is_exact_when_greedy_and_near_when_sampling():
    hf = tiny("llama")
    draft, endless = draft_of(hf), {"max_new_tokens": 30, "eos_token_id": None}
    for settings, seeds, tolerance in (({}, 1, 1e-6), ({"do_sample": True, "top_k": 10}, 12, 0.08)):
        traces = [
            recorded(hf, s, assistant_model=draft, **settings | endless) for s in range(seeds)
        ]
        seen = 30 / np.mean([len(trace.draft_rounds) for trace in traces])
        predicted = dk.predict_drafts(traces, dk.load(draft), 3).tokens_per_pass[0]
        assert 1.3 < predicted == pytest.approx(seen, rel=tolerance)
        assert predicted < 3.7


def test_what_cannot_be_predicted_is_named():
    trace = dk.generate(toy(), [1])
    for arguments, message in [
        ((trace, toy(13)), "another tokenizer"),
        ((trace, "gpt2"), "dk.load"),
        ((dk.generate(toy(), [1], num_beams=2), toy()), "greedy or a sampled"),
        ((trace, toy(), 0), "draft length"),
        (([trace, trace.rerun(temperature=0.5)], toy()), "differ in temperature"),
    ]:
        with pytest.raises(ValueError, match=message):
            dk.predict_drafts(*arguments)
