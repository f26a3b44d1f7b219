"""`compare_models`, against figures worked out by hand or from transformers' own logits."""

import json
import math
import multiprocessing
import random
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import mock_server
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMOL, constant, tiny, toy

import decodekit as dk
from decodekit.analysis.divergence import kl_divergence
from decodekit.results.partial_row import PartialRow
from decodekit.results.row import WholeRow

PROMPTS = [[1, 3 + i % 7, 3 + i // 7] for i in range(20)]
WORDS = [f"w{i}" for i in range(12)]


def compared(reference, candidate, prompts=PROMPTS, **values):
    length = {} if prompts is None else {"max_new_tokens": 6}
    return dk.compare_models(reference, candidate, prompts, progress=False, **length | values)


def nudged(model, by=0.5, since=0, **options):
    """The model with noise on its logits, once it has read `since` tokens."""

    def logits(ids):
        rng = random.Random(repr(("noise", ids)))
        return [float(x) + rng.gauss(0, by * (len(ids) >= since)) for x in model.fn(ids)]

    return dk.FunctionModel(logits, model.vocab_size, **options)


def test_two_constant_models_by_hand():
    a, b = (constant([math.log(p) for p in row]) for row in ((0.5, 0.3, 0.2), (0.25, 0.6, 0.15)))
    report = compared(a, b, [[0], [1]], do_sample=False)
    kl = 0.5 * math.log(2) + 0.3 * math.log(0.5) + 0.2 * math.log(4 / 3)
    assert (report.kl, report.kl_p99, report.perplexity_ratio) == pytest.approx((kl, kl, 2))
    assert (report.top1, report.changed, report.is_bound, report.rounding) == (0, 1, False, 0)
    # The settings decide the text and the choice, but not the distributions that are compared.
    banned = compared(a, b, [[0], [1]], do_sample=False, suppress_tokens=[0])
    assert (banned.kl, banned.perplexity_ratio, banned.changed) == pytest.approx((kl, 0.5, 0))


@pytest.mark.parametrize("settings", [{"do_sample": False}, {"top_p": 0.8, "mirostat": 2}])
def test_the_figures_are_those_of_each_prompts_own_run(settings):
    a = toy()
    b, settings = nudged(a), settings | {"seed": 3, "repetition_penalty": 1.3, "max_new_tokens": 6}
    report = compared(a, b, **settings)
    traces = [dk.generate(a, p, **settings | {"seed": 3 + i}) for i, p in enumerate(PROMPTS)]
    steps = [step for trace in traces for step in dk.compare(trace, b).steps]
    rows = [(t.prompt_ids + t.token_ids[:i], x) for t in traces for i, x in enumerate(t.token_ids)]
    p, q = (torch.tensor([m.fn(tuple(ids)) for ids, _ in rows]).log_softmax(-1) for m in (a, b))
    kl = (p.exp() * (p - q)).sum(1).numpy()
    assert (report.kl, report.kl_p99) == pytest.approx((kl.mean(), np.percentile(kl, 99)), 1e-5)
    assert [step.kl for step in steps] == pytest.approx(kl, abs=1e-5)
    assert report.top1 == pytest.approx((p.argmax(1) == q.argmax(1)).double().mean().item())
    loss = (p - q)[range(len(rows)), [token for _, token in rows]].mean()
    assert report.perplexity_ratio == pytest.approx(float(loss.exp()), 1e-5)
    assert 0 < report.changed == pytest.approx(np.mean([s.pick_a != s.pick_b for s in steps]))
    frame = report.to_frame()
    assert list(frame.text) == [trace.text for trace in traces]
    assert np.average(frame.kl, weights=frame.steps) == pytest.approx(report.kl)
    worst, opened = report.worst().iloc[1], report.open(1)
    assert opened.steps[opened.focus].kl == pytest.approx(worst.kl) == np.sort(kl)[-2]
    summary = report.summary()
    assert ((summary.low <= summary.value) & (summary.value <= summary.high)).all()


def test_intervals_are_over_prompts_and_not_over_steps():
    a = constant([0.0, 1.0])
    b = dk.FunctionModel(lambda ids: [2.0 * ids[0], 1.0], 2)
    report = compared(a, b, [[0], [1], [0, 0], [1, 1]] * 3, max_new_tokens=40)
    summary = report.summary()
    assert (summary.low.kl, summary.high.kl) == pytest.approx((0, 2 * report.kl))
    assert summary.low.top1 < 0.25 < 0.75 < summary.high.top1
    assert compared(a, b, [[1]]).summary().low.isna().all()


@pytest.mark.parametrize("kind", ["llama", "gemma", "mamba", "t5"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_a_model_is_itself_and_another_seed_is_not(kind, dtype):
    a, again, other = (dk.load(tiny(kind, dtype, seed)) for seed in (0, 0, 1))
    report = compared(a, again, PROMPTS[:5])
    assert (report.kl < 1e-9, report.top1, report.changed) == (True, 1, 0)
    assert report.within_rounding
    assert 0 <= report.rounding < (1e-9 if dtype == torch.float32 else 0.01)
    assert "no more than rounding" in repr(report)
    report.assert_within(kl=1e-6, top1=1)
    assert not compared(a, other, PROMPTS[:2]).within_rounding


@pytest.mark.slow
def test_a_lost_sliding_window_is_seen_to_start_late():
    windowed, lost = tiny("gemma"), tiny("gemma")
    for hf, size in ((windowed, 12), (lost, 4096)):
        hf.config.sliding_window = size
        for layer in hf.model.layers:
            layer.self_attn.sliding_window = layer.self_attn.sliding_window and size
    report = compared(dk.load(windowed), dk.load(lost), max_new_tokens=20, eos_token_id=None)
    assert "It starts at position 13" in repr(report)
    assert "sliding_window is 12 in the reference and 4096 in the candidate" in repr(report)
    spans = report.by_position()
    assert spans.kl[spans["last"] < 13].max() < 1e-9 < 1e-3 < spans.kl.iloc[-1]


def test_only_a_difference_that_depends_on_the_position_is_said_to():
    a, long = toy(eos=None), {"max_new_tokens": 20}
    assert "position 10" in repr(compared(a, nudged(a, since=10), **long))
    assert "position" not in repr(compared(a, nudged(a), **long))
    growing = dk.FunctionModel(lambda ids: nudged(a, len(ids) / 20).fn(ids), 12)
    assert "It grows with the position" in repr(compared(a, growing, **long))


def test_sizes_read_differently():
    a = toy()
    words = [compared(a, nudged(a, by)).verdict()[0] for by in (0.02, 0.08, 0.8)]
    assert [sentence.split()[3] for sentence in words] == ["tiny,", "small,", "large,"]


def test_a_model_with_large_logits_is_measured_against_its_own_bfloat16():
    a = dk.FunctionModel(lambda ids: torch.tensor(toy().fn(ids)) - 100, 12)
    b = dk.FunctionModel(lambda ids: a.fn(ids).bfloat16(), 12)
    a.dtype = "float32"
    report = compared(a, b, max_new_tokens=16)
    assert report.kl > 0.005
    assert "tiny, about what bfloat16 costs it" in report.verdict()[0]


def test_assert_within_names_each_failure_and_the_worst_step():
    a = constant([0.0, 3.0], tokens=["a", "b"])
    b = dk.FunctionModel(lambda ids: [6.0 * (ids == (0, 1, 1)), 3.0], 2, tokens=["a", "b"])
    report = compared(a, b, pd.Series(["b", "a"], ["first", "second"]), do_sample=False)
    report.assert_within(kl=1, top1=0.9)
    with pytest.raises(AssertionError) as failure:
        report.assert_within(kl=0.01, top1=0.97, changed=0.5)
    for words in (
        "above 0.01; top1 is 0.9167, below 0.97.",
        "step 2 of prompt 'second'",
        "prefers “a”",
    ):
        assert words in str(failure.value)
    with pytest.raises(ValueError, match="Give a limit"):
        report.assert_within()
    with pytest.raises(ValueError, match="top1"):
        report.assert_within(top1=97)


def test_a_broken_candidate_is_infinitely_far_and_fails():
    b = dk.FunctionModel(lambda ids: [math.nan if len(ids) > 4 else 0.0] * 12, 12)
    report = compared(toy(eos=None), b)
    assert (report.kl, report.kl_p99, report.perplexity_ratio) == (math.inf,) * 3
    assert "NaN logits" in repr(report)
    assert not report.summary().isna().any().any()
    with pytest.raises(AssertionError, match="kl is inf"):
        report.assert_within(kl=100)
    with pytest.raises(ValueError, match="candidate's logits are NaN"):
        report.open()


def test_another_tokenizer_is_refused_and_padding_is_not():
    a = toy(tokens=WORDS)
    for other in (toy(tokens=WORDS[::-1]), toy(13), toy(13, tokens=[*WORDS, "new"])):
        with pytest.raises(ValueError, match="another tokenizer"):
            compared(a, other)
    padded = dk.FunctionModel(lambda ids: [*a.fn(ids), -30.0], 13, tokens=[*WORDS, ""])
    assert compared(a, padded).kl == compared(padded, a).kl == 0


@pytest.mark.parametrize("settings", [{"do_sample": False}, {"top_p": 0.9, "seed": 1}])
def test_a_report_opens_whichever_side_is_padded(settings):
    plain = toy(tokens=WORDS)
    other = nudged(plain, tokens=WORDS)
    padded = dk.FunctionModel(lambda ids: [*other.fn(ids), -30.0], 13, tokens=[*WORDS, ""])
    for sides, unpadded in [((plain, padded), (plain, other)), ((padded, plain), (other, plain))]:
        report, exact = (compared(*s, PROMPTS[:3], **settings) for s in (sides, unpadded))
        opened, wanted = report.open(), exact.open()
        assert opened.steps[opened.focus].kl == pytest.approx(report.worst().kl[0])
        assert (opened.parts_at, opened.cause) == (wanted.parts_at, wanted.cause)
        pd.testing.assert_frame_equal(opened.to_frame(), wanted.to_frame(), atol=1e-6)
        assert "padding is ignored" in opened.notes[0]


def test_logged_traces_of_a_smaller_tokenizer_are_refused_too():
    traces = [dk.generate(toy(tokens=WORDS), [1], seed=0)]
    with pytest.raises(ValueError, match=r"another tokenizer.*12 tokens against 13"):
        compared(traces, toy(13, tokens=[*WORDS, "new"]), None)


def test_the_largest_seed_wraps_around_for_the_second_prompt():
    a = toy()
    frame = compared(a, nudged(a), PROMPTS[:2], seed=2**64 - 1).to_frame()
    assert frame.text[1] == dk.generate(a, PROMPTS[1], seed=0, max_new_tokens=6).text


def test_another_prompt_is_named_and_not_counted():
    a, b = toy(), toy()
    encode = b.vocabulary.encode
    b.vocabulary.encode = lambda text, *more: [1, *encode(text)]
    report = compared(a, b, [" 4 5", [4, 5]])
    assert report.kl == 0
    assert "would read 1 prompt as other tokens. Prompt 0 has 2 tokens, and 3" in report.notes[0]


def test_an_encoders_prompt_is_counted_in_the_note():
    a, b = dk.load(tiny("t5")), dk.load(tiny("t5"))
    a.vocabulary.encode = lambda text, *more: [4, 5, 6]
    b.vocabulary.encode = lambda text, *more: [4, 5, 6, 7]
    assert "Prompt 0 has 3 tokens, and 4" in compared(a, b, ["text"]).notes[0]


def test_a_lost_end_token_is_named():
    assert "does not end a text at “·2”" in repr(compared(toy(), toy(eos=5)))
    assert compared(toy(), toy(eos=[2, 5])).notes == ()


def test_a_shorter_context_ends_the_text_and_says_so():
    a, b = toy(eos=None), toy(eos=None)
    b.context_length = 4
    report = compared(a, b, [[1, 3, 4], [1] * 5])
    assert (list(report.to_frame().steps), [r.place for r in report.left_out]) == ([2], [1])
    assert "until a context was full" in repr(report)


def test_the_bound_from_top_entries_is_never_above_the_truth_and_rises_to_it():
    torch.manual_seed(0)

    def top(scores, count):
        values, ids = scores.log_softmax(-1).topk(count)
        return PartialRow.of_logprobs(
            50, dict(zip(ids.tolist(), values.tolist(), strict=True)), float(values[-1])
        )

    for scale in [0.1, 1, 5] * 30:
        p = 3 * torch.randn(50)
        q = p + scale * torch.randn(50)
        truth = kl_divergence(WholeRow(p), WholeRow(q))
        for count in (1, 3, 20, 50):
            pairs = (top(p, count), WholeRow(q)), (WholeRow(p), top(q, count))
            bounds = [kl_divergence(*pair) for pair in (*pairs, (top(p, count), top(q, count)))]
            assert all(0 <= bound <= truth + 1e-5 for bound in bounds)
        assert bounds == pytest.approx([truth] * 3, abs=1e-5)
    # Two lists with no token in common still show that they differ.
    assert kl_divergence(top(torch.arange(50.0), 3), top(-torch.arange(50.0), 3)) > 0.5


def test_a_server_with_few_entries_gives_a_bound_on_either_side():
    same, off, settings = mock_server.local(), nudged(mock_server.local()), {"top_k": 5, "seed": 0}
    with mock_server.serving(most=8) as server:
        served = dk.connect(server.url, tokenizer=mock_server.tokenizer())
        assert compared(same, served, PROMPTS[:3], **settings).within_rounding
        for sides, truth in [((off, served), (off, same)), ((served, off), (same, off))]:
            report, exact = (
                compared(*s, PROMPTS[:6], eos_token_id=0, **settings) for s in (sides, truth)
            )
            assert report.is_bound
            assert 0.5 * exact.kl < report.kl < exact.kl
            assert (report.top1, "lower bound" in repr(report)) == (exact.top1, True)
            assert report.perplexity_ratio <= exact.perplexity_ratio + 1e-5
            assert not report.summary().isna().any().any()


def logged(model, prompt, counted=None, entries=4):
    """A request, and the greedy reply that vLLM would give."""
    trace, content = dk.generate(model, prompt, do_sample=False, max_new_tokens=5), []
    for step in trace.steps:
        values, ids = step.logits[0].log_softmax(-1).topk(4)
        top = [
            {"token": f" {i}", "logprob": float(x)}
            for i, x in zip(ids.tolist(), values, strict=True)
        ]
        content.append(top[0] | {"top_logprobs": top})
    choice = {
        "text": trace.text,
        "finish_reason": "length",
        "logprobs": entries and {"content": content},
    }
    usage = {"prompt_tokens": counted or len(trace.prompt_ids)}
    request = {"prompt": prompt, "temperature": 0, "max_tokens": 5}
    return {"request": request, "response": {"choices": [choice], "usage": usage}}


def test_logged_replies_can_be_either_side_or_both():
    a = toy(eos=None)
    b, prompts = nudged(a), [f" 1 {i}" for i in range(8)]
    log_a, log_b = (dk.read_log([logged(m, p) for p in prompts]) for m in (a, b))
    exact = compared(a, b, prompts, do_sample=False, max_new_tokens=5)
    report = compared(log_a, b, None)
    assert 0.5 * exact.kl < report.kl < exact.kl
    assert (report.top1, report.changed) == (exact.top1, exact.changed)
    assert report.perplexity_ratio == pytest.approx(exact.perplexity_ratio, 1e-4)
    assert compared(a, log_a, None).within_rounding
    swapped = compared(a, log_b, None)
    assert (swapped.kl > 0.02, "candidate's own" in repr(swapped)) == (True, True)
    shuffled = dk.read_log([logged(b, p) for p in prompts[::-1]], a)
    both = compared(log_a, shuffled, None)
    assert (both.kl > 0.01, "the two replies part" in repr(both)) == (True, True)
    assert all(r.open().focus == r.worst().step[0] for r in (report, swapped, both))
    traces = [dk.generate(a, p, do_sample=False, max_new_tokens=5) for p in prompts]
    assert compared(traces, b, None).kl == pytest.approx(exact.kl)


def test_a_reply_to_another_prompt_or_with_no_entries_is_left_out_by_name():
    a = toy(eos=None)
    other = logged(nudged(a, 3), " 1 4", counted=9)
    log = dk.read_log([logged(a, " 1 3"), other, logged(a, " 1 5", entries=None)])
    report = compared(a, log, None)
    assert (report.within_rounding, [left.place for left in report.left_out]) == (True, [1, 2])
    assert "another prompt" in report.notes[0]
    assert "no raw log-probabilities" in report.notes[1]
    with pytest.raises(ValueError, match=r"nothing to compare.*another chat template"):
        compared(a, dk.read_log([other]), None)


def test_a_reply_is_followed_until_a_token_has_no_entry():
    a = toy(eos=None)
    lines = [logged(a, f" 1 {gap}") for gap in (0, 2, 4)]
    for line, gap in zip(lines, (0, 2, 4), strict=True):
        entry = line["response"]["choices"][0]["logprobs"]["content"][gap]
        entry |= {"logprob": None, "top_logprobs": []}
    report = compared(a, dk.read_log(lines), None)
    assert list(report.to_frame().steps) == [2, 4]
    assert "at its first step, a reply had no entry" in report.left_out[0].reason
    assert "1 text could be followed only until a reply had no entry" in repr(report)


def test_it_reads_prompts_as_it_goes_and_leaves_the_caches_as_they_were():
    a, b, read = toy(eos=None), toy(eos=None, salt=1), []
    inner = b.fn
    b.fn = lambda ids: (read.append("pass"), inner(ids))[1]
    dk.generate(a, PROMPTS[0], max_new_tokens=3)
    held = a.cache.nbytes
    compared(a, b, (read.append("prompt") or prompt for prompt in PROMPTS))
    assert read[:2] == ["prompt", "pass"]
    assert (a.cache.nbytes, b.cache.nbytes) == (held, 0)


@pytest.mark.parametrize("problem", [KeyboardInterrupt, RuntimeError])
def test_an_interrupt_or_an_error_keeps_what_was_done(problem):
    a = toy(eos=None)
    b = nudged(a)

    def failing(ids):
        if list(ids[:3]) == PROMPTS[9] and len(ids) == 5:
            raise problem
        return b.fn(ids)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            report = compared(a, dk.FunctionModel(failing, 12))
        except RuntimeError as error:
            report = error.report
    assert len(caught) == (problem is KeyboardInterrupt)
    done = len(report.to_frame())
    assert (report.interrupted, 6 <= done <= 9) == (True, True)
    assert report.kl == compared(a, b, PROMPTS[:done]).kl
    with pytest.raises(AssertionError, match="did not finish"):
        report.assert_within(kl=100)


def test_threads_give_the_same_report():
    a = toy()
    with ThreadPoolExecutor(2) as pool:
        threaded = compared(a, nudged(a), executor=pool)
    pd.testing.assert_frame_equal(threaded.steps(), compared(a, nudged(a)).steps())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["processes", "dask"])
def test_workers_give_the_same_report(kind, tmp_path):
    for seed in (0, 1):
        tiny("llama", seed=seed).save_pretrained(tmp_path / str(seed))
    a, b = (dk.load(tmp_path / str(seed)) for seed in (0, 1))
    if kind == "dask":
        from dask.distributed import Client

        pool = Client(n_workers=1, threads_per_worker=1, dashboard_address=None, host="127.0.0.1")
    else:
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with pool:
        report = compared(a, b, executor=pool.get_executor() if kind == "dask" else pool)
    pd.testing.assert_frame_equal(report.to_frame(), compared(a, b).to_frame(), rtol=1e-4)


def test_bad_input_is_named():
    a = toy()
    for arguments, values, message in [
        (("gpt2", a, PROMPTS), {}, "dk.load"),
        ((a, a, None), {}, "need prompts"),
        ((a, a, []), {}, "no prompts"),
        ((a, a, {"a": 1}), {}, "must be a list"),
        ((a, a, [[1], [99]]), {}, "Prompt 1"),
        ((a, a, PROMPTS), {"num_beams": 2}, "num_beams=1"),
        ((a, a, PROMPTS), {"executor": 3}, "Executor"),
        (([dk.generate(a, [1])], a, PROMPTS), {}, "each of the 1 replies"),
    ]:
        with pytest.raises(ValueError, match=message):
            compared(*arguments, **values)


def test_a_real_server_in_float32_is_the_same_and_in_4_bits_is_not(real, llama_server):
    from llama_server import running
    from ollama_server import post

    chats = [[{"role": "user", "content": text}] for text in ("Name a planet.", "Say a poem.")]
    same = compared(real(SMOL), dk.connect(llama_server), chats, repetition_penalty=1.1)
    assert (same.within_rounding, same.top1, same.changed, len(same.notes)) == (True, 1, 0, 1)
    with running(quantisation="Q4_0") as url:
        report = compared(dk.connect(llama_server), dk.connect(url), chats)
        assert report.rounding < 1e-5 < 0.05 < report.kl < 0.6
        assert report.open().steps[report.worst().step[0]].kl > 0.1
        # Such a server rounds otherwise each time, which is not held against its own log.
        asked = {"temperature": 0, "max_tokens": 12, "logprobs": True, "top_logprobs": 20}
        requests = [asked | {"messages": chat} for chat in chats]
        replies = (json.loads(post(url, "/v1/chat/completions", r)[1]) for r in requests)
        log = dk.read_log(
            [{"request": q, "response": r} for q, r in zip(requests, replies, strict=True)]
        )
        assert compared(log, dk.connect(url), None).within_rounding
        assert compared(real(SMOL), log, None).kl > 0.05
