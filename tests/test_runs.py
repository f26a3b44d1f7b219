"""What a run costs, what it keeps, and how it stands up to interrupts and threads."""

import itertools
import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import constant, tiny, toy

import decodekit as dk

SEARCHES = [
    {},
    {"num_return_sequences": 3},
    {"num_beams": 3},
    {"num_beams": 3, "stochastic_beams": True},
]


def outcome(trace):
    return [(sequence.token_ids, sequence.finish_reason) for sequence in trace.sequences]


def wide(size=5_000):
    def logits(ids):
        return 3 * torch.randn(size, generator=torch.Generator().manual_seed(hash(ids) % 2**32))

    return dk.FunctionModel(logits, size)


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_a_repeat_costs_no_forward_pass_until_the_cache_is_cleared(search):
    model = dk.load(tiny("llama"))
    first = dk.generate(model, [1, 5], seed=0, max_new_tokens=8, **search)
    assert model.forward_calls == len(first.steps)
    assert outcome(first.rerun()) == outcome(first)
    assert model.forward_calls == len(first.steps)
    model.clear_cache()
    assert outcome(first.rerun()) == outcome(first)
    assert model.forward_calls == 2 * len(first.steps)


def test_a_changed_setting_costs_nothing_before_the_first_changed_token(distil):
    first = dk.generate(distil, "The keeper saw", seed=1, temperature=0.8, max_new_tokens=16)
    with patch.object(distil, "_pass", wraps=distil._pass) as passes:
        second = first.rerun(temperature=0.9)
    fed = [len(row) for call in passes.call_args_list for row in call.args[0].ids]
    change = next(t for t in range(16) if first.token_ids[t] != second.token_ids[t])
    assert 0 < change < 15
    assert fed == [1] * (15 - change)  # the KV state of the start is shared


def test_the_cache_keeps_to_its_bytes_and_drops_the_least_recently_used():
    model = wide()
    model.cache.max_bytes = 70_000  # three rows

    def cost(token_id):
        before = model.forward_calls
        dk.generate(model, [token_id], max_new_tokens=1)
        assert model.cache.nbytes <= 70_000
        return model.forward_calls - before

    assert [cost(i) for i in (1, 2, 3, 1, 4, 1, 3, 2)] == [1, 1, 1, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_past_its_budget_a_trace_is_compact_says_so_and_decodes_the_same(search):
    options = search | {"seed": 0, "max_new_tokens": 12}
    exact = dk.generate(wide(), [1], **options)
    small = dk.generate(wide(), [1], max_trace_bytes=150_000, **options)
    assert outcome(small) == outcome(exact)
    assert exact.approximate_steps == []
    assert 0 < len(small.approximate_steps) < 12
    assert f"approximate_steps={len(small.approximate_steps)}" in repr(small)
    held = [row for s in small.steps for rows in (s.stored, *s.effects.values()) for row in rows]
    sizes = (row.untyped_storage() if isinstance(row, torch.Tensor) else row for row in held)
    assert sum(s.nbytes() if callable(s.nbytes) else s.nbytes for s in sizes) <= 150_000
    # The tail keeps its mass, so the chosen tokens keep their probabilities.
    raw = [[summary.raw_prob for summary in trace.summaries()] for trace in (small, exact)]
    assert raw[0] == pytest.approx(raw[1], rel=1e-4)


def test_a_fork_keeps_the_start_and_the_noise_and_leaves_the_original():
    model = toy(eos=None)
    trace = dk.generate(model, [1], seed=0, top_k=3, max_new_tokens=8)
    ids, calls = trace.token_ids, model.forward_calls
    removed = int(trace.steps[3].logits.argmin())
    fork = trace.fork(3, removed)
    assert fork.token_ids[:4] == [*ids[:3], removed]
    assert len(fork.token_ids) == 8
    assert model.forward_calls == calls + 4
    assert fork.to_frame()["removed_by"][3] == "top_k"
    assert trace.token_ids == ids == trace.fork(3, ids[3]).token_ids
    with pytest.raises(ValueError, match="step must be"):
        trace.fork(8, 0)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        trace.fork(0, 12)


def test_the_frame_has_a_row_per_token_with_its_probability_before_and_after():
    model = constant([math.log(p) for p in (0.5, 0.25, 0.25)], tokens=["a", " b", "\n"])
    frame = dk.generate(
        model, "a", suppress_tokens=[0], forced_token_ids=[1, 2], max_new_tokens=2
    ).to_frame()
    assert frame[
        ["step", "sequence", "token_id", "token", "rank", "survivors"]
    ].values.tolist() == [
        [0, 0, 1, "·b", 2, 2],
        [1, 0, 2, "↵", 2, 2],
    ]
    numbers = frame.loc[0, ["raw_prob", "prob", "logprob", "entropy", "removed_mass"]].tolist()
    assert numbers == pytest.approx([0.25, 0.5, math.log(0.25), 1.5 * math.log(2), 0.5])


def test_a_long_sequence_can_be_pickled():
    (sequence,) = dk.generate(constant([0.0, 1.0]), [1], max_new_tokens=600).sequences
    restored = pickle.loads(pickle.dumps(sequence))
    assert (restored, restored.logprobs) == (sequence, sequence.logprobs)


def test_a_batch_shares_forward_passes_and_can_be_larger_than_one_pass_holds():
    model, prompts = toy(eos=None), [[i % 12, i // 12] for i in range(40)]
    traces = dk.generate_batch(model, prompts, seed=0, max_new_tokens=3)
    assert model.forward_calls == 6
    for prompt, trace in zip(prompts, traces, strict=True):
        assert outcome(trace) == outcome(dk.generate(toy(eos=None), prompt, trace.settings))


def test_a_short_prompt_goes_on_after_a_long_one_in_its_batch_fills_the_context():
    hf = tiny("neo")
    hf.config.max_position_embeddings = 12
    hf, options = type(hf)(hf.config).eval(), {"temperature": 0, "eos_token_id": None}
    long, short = dk.generate_batch(dk.load(hf), [[3] * 10, [4, 5]], **options)
    assert (len(long.steps), len(short.steps)) == (3, 11)
    assert outcome(short) == outcome(dk.generate(dk.load(hf), [4, 5], **options))


def interrupt_at(count):
    """A tracer that interrupts the library at its `count`-th function call or return."""
    events, package = itertools.count(), str(Path(dk.__file__).parent)

    def tracer(frame, event, argument):
        code = frame.f_code
        if not code.co_filename.startswith(package) or code.co_name == "<genexpr>":
            return None
        frame.f_trace_lines = False
        if next(events) == count:
            raise KeyboardInterrupt
        return tracer

    return tracer


@pytest.mark.slow
@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_an_interrupt_anywhere_leaves_a_whole_trace_and_a_sound_model(search):
    options = search | {"seed": 0, "max_new_tokens": 2, "repetition_penalty": 1.2}
    model, own_tracer = toy(), sys.gettrace()
    expected, lengths = dk.generate(model, [1], **options), set()
    for count in itertools.count(0, 7):
        model.clear_cache()
        steps = dk.stream(model, [1], **options)
        sys.settrace(interrupt_at(count))
        try:
            list(steps)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(own_tracer)
        trace = steps.trace
        assert max(len(sequence.token_ids) for sequence in trace.sequences) <= len(trace.steps)
        assert len(trace.summaries()) == len(trace.token_ids)
        assert outcome(trace.rerun()) == outcome(expected)
        lengths.add(len(trace.steps))
    assert lengths >= {0, 1}


@pytest.mark.parametrize("kind", ["hooks", "stages"])
@pytest.mark.parametrize("at", range(3))
def test_an_error_in_a_hook_or_stage_keeps_the_steps_so_far(kind, at):
    calls = itertools.count()

    def fail(value):
        if next(calls) == at:
            raise ZeroDivisionError
        return value

    hf, options = tiny("gemma"), {"seed": 0, "max_new_tokens": 6, "min_new_tokens": 6}
    expected, model = dk.generate(dk.load(hf), [1, 5], **options).token_ids, dk.load(hf)
    steps = dk.stream(model, [1, 5], **options, **{kind: [fail]})
    with pytest.raises(ZeroDivisionError):
        list(steps)
    assert steps.trace.token_ids == expected[: at + (kind == "hooks")]
    assert steps.trace.finish_reason == "cancelled"
    assert dk.generate(model, [1, 5], **options).token_ids == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_threads_that_share_a_model_get_what_they_would_alone(kind):
    hf = tiny(kind)
    jobs = [([1, 4 + i % 3], {"seed": i, "max_new_tokens": 8} | SEARCHES[i % 4]) for i in range(12)]
    expected = [outcome(dk.generate(dk.load(hf), prompt, **options)) for prompt, options in jobs]
    shared = dk.load(hf)

    def work(job):
        clear = [lambda step: shared.clear_cache()] if job is jobs[5] else []
        return outcome(dk.generate(shared, job[0], hooks=clear, **job[1]))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, jobs)) == expected


def test_a_copy_of_a_model_gives_the_same_text_from_a_cache_of_its_own():
    model = dk.load(tiny("gpt2"), cache_bytes=10**6)
    trace = dk.generate(model, [1, 7], max_new_tokens=4, seed=0)
    other = pickle.loads(pickle.dumps(model))
    assert (other.cache.nbytes, other.cache.max_bytes) == (0, 10**6)
    assert trace.with_model(other).rerun().token_ids == trace.token_ids
    assert model.cache.nbytes == other.cache.nbytes > 0


def test_a_rerun_warns_only_of_a_change_that_cannot_act(recwarn):
    trace = dk.generate(toy(), [1], temperature=0, top_k=3, max_new_tokens=2)
    recwarn.clear()
    trace.rerun(top_p=0.5)
    assert [str(warning.message).split()[0] for warning in recwarn] == ["top_p"]
    assert recwarn[0].filename == __file__


def test_torchs_default_dtype_does_not_change_a_run(change_default_dtype):
    settings = {"no_repeat_ngram_size": 2, "xtc_probability": 0.5, "num_return_sequences": 40}
    expected = dk.generate(toy(eos=None), [1], max_new_tokens=12, seed=0, **settings)
    change_default_dtype()
    trace = dk.generate(toy(eos=None), [1], max_new_tokens=12, seed=0, **settings)
    assert trace.sequences == expected.sequences
