"""The recorder, and the "ctranslate2" preset, against the running engine."""

import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from helpers import tiny
from scipy import stats

import decodekit as dk
from decodekit.recorders.ctranslate2 import feed as ct2_feed

pytestmark = pytest.mark.slow

ctranslate2 = pytest.importorskip("ctranslate2")

NAMES = ["<pad>", "<s>", "</s>", "Ġ", *"abcdefghijklmnopqrstuvwxyz0123456789"]
PROMPT = [7, 9, 11, 5, 30, 9]
LONG = {"max_new_tokens": 30, "eos_token_id": None}


def make_tokenizer(names):
    vocab = {name: token_id for token_id, name in enumerate(names)}
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<pad>"}
    return tf.GPT2Tokenizer(vocab=vocab, merges=[], model_max_length=1024, **special)


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer(NAMES)


@pytest.fixture(scope="module")
def plain(tokenizer):
    return dk.load(tiny("gpt2"), tokenizer)


@pytest.fixture(scope="module")
def converted(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("ctranslate2")
    tiny("gpt2").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return ctranslate2.converters.TransformersConverter(str(folder)).convert(str(folder / "ct2"))


@pytest.fixture
def generator(converted):
    return ctranslate2.Generator(converted, intra_threads=1)


@pytest.fixture
def record(generator, tokenizer):
    return lambda prompt=PROMPT, **values: dk.record_ctranslate2(
        generator, tokenizer, prompt, **values
    )


@pytest.fixture
def reported(monkeypatch):
    """The logits of every step that the engine has computed, as it gave them."""
    rows, on_token = [], ct2_feed.EngineFeed._on_token

    def spy(feed, result):
        rows.append(ct2_feed.to_tensor(result.logits)[0])
        return on_token(feed, result)

    monkeypatch.setattr(ct2_feed.EngineFeed, "_on_token", spy)
    return rows


def wait_for_the_engine():
    for feed in list(ct2_feed._running):
        feed.thread.join(60)
        assert not feed.thread.is_alive()


def test_the_trace_holds_the_engines_own_tokens_and_the_models_logits(generator, record, plain):
    trace = record("hello", max_new_tokens=12)
    own = [step.token_id for step in generator.generate_tokens(list("hello"), max_length=12)]
    expected = dk.generate(plain, "hello", preset="ctranslate2", max_new_tokens=12)
    assert trace.token_ids == own == expected.token_ids
    assert (trace.text, trace.finish_reason) == (expected.text, expected.finish_reason)
    assert (trace.engine, trace.notes) == ("ctranslate2 (float32)", ())
    for step, other in zip(trace.steps, expected.steps, strict=True):
        torch.testing.assert_close(step.logits, other.logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("penalize_prompt", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6, "no_repeat_ngram_size": 2},
        {"no_repeat_ngram_size": 1},
        {"repetition_penalty": 1.3, "min_new_tokens": 4, "suppress_tokens": [9, 12]},
    ],
    ids=str,
)
def test_the_presets_penalties_and_bans_equal_the_engines(
    record, plain, reported, values, penalize_prompt
):
    values = values | {"penalize_prompt": penalize_prompt, "max_new_tokens": 12}
    trace, expected = record(**values), dk.generate(plain, PROMPT, preset="ctranslate2", **values)
    assert trace.token_ids == expected.token_ids
    rows = reported[-len(trace.steps) :]
    for row, step, other in zip(rows, trace.steps, expected.steps, strict=True):
        engine = row.where(row > -1e30, -torch.inf)
        for d in (step.distribution(), other.distribution()):  # the replay, and the preset
            assert d.stages[-1].name == "top_k"
            torch.testing.assert_close(d.stages[-2].scores, engine, atol=1e-3, rtol=0)
        known = engine.isfinite()
        torch.testing.assert_close(step.logits[0, known], other.logits[0, known], atol=1e-3, rtol=0)


def test_a_banned_token_is_put_down_to_its_ban_and_keeps_its_own_probability(record):
    free = record(**LONG)
    first, second = free.token_ids[:2]
    trace = record(bad_words_ids=[[first, second]], repetition_penalty=1.01, **LONG)
    assert trace.token_ids[0] == first
    assert trace.token_ids[1] != second
    assert trace.steps[1].distribution().removed_by(second) == "bad_words_ids"
    assert "after its repetition penalty" in trace.notes[0]
    raw = (t.steps[1].distribution().raw.probs for t in (trace, free))
    torch.testing.assert_close(*raw, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("start", "penalize_prompt", "banned"),
    [(PROMPT[-1:], False, False), (PROMPT[1:], True, True), (PROMPT, True, False)],
)
def test_bad_words_see_as_much_of_the_prompt_as_in_the_engine(
    record, plain, start, penalize_prompt, banned
):
    first = record(**LONG).token_ids[0]
    values = {"bad_words_ids": [[*start, first]], "penalize_prompt": penalize_prompt}
    values |= {"no_repeat_ngram_size": 9, "max_new_tokens": 1}
    trace, expected = record(**values), dk.generate(plain, PROMPT, preset="ctranslate2", **values)
    assert trace.token_ids == expected.token_ids
    assert (trace.token_ids != [first]) == banned


@pytest.mark.parametrize(
    "values",
    [
        {"top_k": 5, "temperature": 2.0},
        {"top_k": 0, "top_p": 0.7},
        {"top_k": 8, "top_p": 0.6},
        {"top_k": 12, "top_p": 0.7, "temperature": 3.0},
        {"top_k": 0, "top_p": 0.8, "temperature": 0.6},
    ],
    ids=str,
)
def test_the_engine_draws_the_presets_kept_set_with_its_probabilities(generator, record, values):
    d = record(max_new_tokens=1, seed=0, **values).steps[0].distribution()
    results = generator.generate_batch(
        [[NAMES[i] for i in PROMPT]] * 2_000,
        max_length=1,
        include_prompt_in_result=False,
        return_end_token=True,
        **{f"sampling_{name.replace('_', '')}": value for name, value in values.items()},
    )
    counts = torch.tensor([r.sequences_ids[0][0] for r in results]).bincount(minlength=len(NAMES))
    assert torch.equal(counts > 0, d.final.keep)
    probs = d.probs[d.final.keep].double()
    assert stats.chisquare(counts[d.final.keep], probs / probs.sum() * 2_000).pvalue > 1e-3


def test_a_seed_repeats_a_sample_and_the_replay_keeps_every_drawn_token(record):
    a, b, c = (record(top_k=6, top_p=0.8, temperature=2, seed=s, **LONG) for s in (1, 1, 2))
    assert a.token_ids == b.token_ids != c.token_ids
    assert all(s.removed_by is None for s in a.summaries())
    assert max(s.rank for s in a.summaries()) > 1
    assert "its own random numbers" in a.notes[0]


def test_eos_ends_the_run_and_can_be_turned_off(record):
    only_eos = {"suppress_tokens": [i for i in range(40) if i != 2]}
    assert record(**only_eos, **LONG).token_ids == [2] * 30
    ended = record(**only_eos)
    assert (ended.token_ids, ended.finish_reason) == ([2], "eos")


def test_a_stop_string_stops_the_engine_and_never_leaks(record, reported):
    sampled = {"top_k": 0, "seed": 3, "suppress_tokens": [0, 1, 2], **LONG}
    text = record(**sampled).text
    stop, cut = text[6:9], text.index(text[6:9])
    reported.clear()
    steps = record(stream=True, stop_strings=[stop], **sampled)
    assert "".join(step.text for step in steps) == steps.trace.text == text[:cut]
    wait_for_the_engine()
    assert (steps.trace.finish_reason, len(reported)) == ("stop", cut + 3)


def test_a_long_prompt_is_refused_unless_it_may_be_cut(record):
    prompt = [5] * 1_100 + PROMPT
    with pytest.raises(ValueError, match="max_input_length"):
        record(prompt)
    trace = record(prompt, max_input_length=len(PROMPT), **LONG)
    assert (trace.prompt.dropped, trace.token_ids) == (1_100, record(**LONG).token_ids)


def test_the_run_ends_where_the_context_does(record):
    trace = record([5] * 1_022, min_new_tokens=9, max_new_tokens=9)
    assert (len(trace.steps), trace.finish_reason) == (3, "context")


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_the_engine_waits_for_the_reader_and_stops_with_the_stream(record, reported, ending):
    steps = record(stream=True, **LONG)
    assert not reported
    for count in (1, 2, 3):
        next(steps)
        threading.Event().wait(0.02)  # room for an engine that does not wait to run ahead
        assert len(reported) == count
    if ending == "close":
        steps.close()
        assert (list(steps), steps.trace.finish_reason) == ([], "cancelled")
    else:
        del steps
    wait_for_the_engine()
    assert len(reported) == 3


def test_a_hooks_error_reaches_the_caller_and_frees_the_engine(record, reported):
    with pytest.raises(ZeroDivisionError):
        record(hooks=[lambda step: 1 / (2 - step.index)], **LONG)
    wait_for_the_engine()
    assert len(reported) == 3


def test_a_second_run_that_would_wait_for_ever_is_refused(record):
    with record(stream=True, **LONG) as steps:
        next(steps)
        with pytest.raises(ValueError, match="unfinished stream holds this generator"):
            record()
        assert len(list(steps)) == 29
    assert record(**LONG).token_ids == steps.trace.token_ids


def test_threads_take_turns_on_one_generator(record):
    with ThreadPoolExecutor(3) as pool:
        texts = set(pool.map(lambda _: record(**LONG).text, range(6)))
    assert texts == {record(**LONG).text}


def test_a_generator_can_be_dropped_together_with_its_stream(converted, tokenizer):
    for _ in range(30):
        generator = ctranslate2.Generator(converted, intra_threads=1)
        next(dk.record_ctranslate2(generator, tokenizer, PROMPT, stream=True, **LONG))
        alive = weakref.ref(generator)
        del generator
    wait_for_the_engine()
    assert alive() is None


def test_python_exits_with_streams_left_open_even_if_a_thread_waits_behind_one(converted):
    code = f"""
import ctranslate2, threading, transformers, decodekit as dk
tokenizer = transformers.AutoTokenizer.from_pretrained({converted!r}[:-4])
steps = dk.record_ctranslate2(ctranslate2.Generator({converted!r}), tokenizer, "a", stream=True)
print(next(steps).index)

shared = ctranslate2.Generator({converted!r})
ahead = dk.record_ctranslate2(shared, tokenizer, "a", stream=True)
next(ahead)
behind = lambda: print(len(dk.record_ctranslate2(shared, tokenizer, "a", **{LONG}).steps))
threading.Thread(target=behind).start()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=240)
    assert (result.returncode, result.stdout.split(), result.stderr) == (0, [b"0", b"30"], b"")


def test_a_feed_lasts_until_the_engine_lets_go_of_its_callback():
    """Python joins the feeds at exit. A worker that let go any later would abort the process."""
    held = []
    engine = SimpleNamespace(
        num_generators=1, generate_batch=lambda prompts, callback, **_: held.append(callback)
    )
    feed = ct2_feed.EngineFeed(engine, ["a"], {"include_prompt_in_result": False})
    feed.close()
    assert feed.take() is None
    feed.thread.join(0.2)
    assert feed.thread.is_alive()
    held.clear()
    feed.thread.join(5)
    assert not feed.thread.is_alive()


def test_int8_is_recorded_as_such_with_its_own_numbers(converted, tokenizer, record):
    generator = ctranslate2.Generator(converted, compute_type="int8", intra_threads=1)
    trace = dk.record_ctranslate2(generator, tokenizer, PROMPT, **LONG)
    assert trace.engine == "ctranslate2 (int8_float32)"
    steps = generator.generate_tokens(
        [NAMES[i] for i in PROMPT], max_length=30, end_token=[], return_log_prob=True
    )
    assert trace.sequences[0].logprobs == pytest.approx([s.log_prob for s in steps], abs=1e-4)
    assert (trace.steps[0].logits - record(**LONG).steps[0].logits).abs().max() > 1e-2


def test_compare_follows_int8_along_float32s_tokens_past_the_first_flip(
    converted, tokenizer, record
):
    generator = ctranslate2.Generator(converted, compute_type="int8", intra_threads=1)
    values = {"no_repeat_ngram_size": 1, "do_sample": False, **LONG}
    full, small = record(**values), dk.record_ctranslate2(generator, tokenizer, PROMPT, **values)
    comparison = dk.compare(full, small)
    flips = (t for t in range(30) if full.token_ids[t] != small.token_ids[t])
    assert (len(comparison.steps), comparison.first_flip) == (30, next(flips, None))
    assert comparison.steps[-1].raw_divergence > 0


def test_a_recorded_trace_can_be_saved(record, tmp_path):
    trace = record(repetition_penalty=1.3, suppress_tokens=[9], **LONG)
    trace.save(tmp_path / "run.trace")
    loaded = dk.Trace.load(tmp_path / "run.trace")
    assert (loaded.engine, loaded.notes) == (trace.engine, trace.notes)
    assert loaded.to_frame().equals(trace.to_frame())


def test_a_recorded_trace_can_be_forked(record, plain):
    expected = dk.generate(plain, PROMPT, preset="ctranslate2", **LONG).fork(2, 17)
    assert record(**LONG).fork(2, 17).token_ids == expected.token_ids


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"num_beams": 2}, "num_beams cannot be recorded"),
        ({"num_return_sequences": 2}, "num_return_sequences cannot be recorded"),
        ({"forced_token_ids": [3]}, "forced_token_ids cannot be recorded"),
        ({"stages": [lambda scores, history: scores]}, "stages cannot be recorded"),
        ({"preset": "vllm"}, "not the vllm preset"),
        ({"min_p": 0.1}, "has no min_p"),
        ({"top_k": 41}, "greater than the vocabulary size"),
        ({"suppress_tokens": range(40)}, "No token is left"),
        ({"prompt": [40]}, "outside the vocabulary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")
def test_what_the_engine_cannot_do_is_refused_and_leaves_it_usable(record, values, cause):
    with pytest.raises(ValueError, match=cause):
        record(**values)
    assert len(record(**LONG).steps) == 30


def test_the_wrong_generator_or_tokenizer_is_refused(converted, generator, tokenizer):
    with pytest.raises(ValueError, match="Generator, not str"):
        dk.record_ctranslate2(converted, tokenizer, "a")
    with pytest.raises(ValueError, match="tokenizer, not str"):
        dk.record_ctranslate2(generator, "gpt2", "a")
    with pytest.raises(ValueError, match="not the one that this model was converted with"):
        dk.record_ctranslate2(generator, make_tokenizer(NAMES[:4] + NAMES[:3:-1]), "a")
