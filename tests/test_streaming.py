"""Streams, their text, and the hooks that watch a run."""

import asyncio
import gc
import threading
import weakref
from dataclasses import FrozenInstanceError

import pytest
import tokenizers
import torch
import transformers as tf
from helpers import DISTILGPT2, FLAN, SMOL, tiny, toy
from hypothesis import given, settings
from hypothesis import strategies as st

import decodekit as dk
from decodekit.tokens.detokenizer import Detokenizer


def speaker(*words):
    """A model that says the words, and then EOS."""
    tokens = ["<s>", *words, "</s>"]
    table = torch.eye(len(tokens)).log()
    return dk.FunctionModel(
        lambda ids: table[ids[-1] + 1], len(tokens), len(words) + 1, bos_token_id=0, tokens=tokens
    )


def pieces(vocabulary, ids):
    text, result = Detokenizer(vocabulary), []
    for token_id in ids:
        before, text = text, text.push(token_id)
        result.append(text.released[len(before.released) :])
    return [*result, text.flush().released[len(text.released) :]]


@pytest.fixture(scope="module")
def byte_fallback():
    """A tokenizer of Llama 2's kind, which spells unknown characters with byte tokens."""
    names = ["<unk>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    ids = {name: token_id for token_id, name in enumerate(names)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = tokenizers.decoders
    core.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    hf = tiny("llama")
    hf.resize_token_embeddings(len(names), mean_resizing=False)
    return dk.load(hf, tf.PreTrainedTokenizerFast(tokenizer_object=core)).vocabulary


@pytest.mark.parametrize("text", ["😀😀😀 a", "a\n漢字😀é", "a  a 😀\n\n😀"])
def test_runs_of_byte_tokens_stream_as_whole_characters(byte_fallback, text):
    assert "".join(pieces(byte_fallback, byte_fallback.encode(text))) == text


@pytest.mark.parametrize("name", [DISTILGPT2, SMOL, FLAN])
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(data=st.data())
def test_pieces_of_any_ids_join_to_the_tokenizers_decode(real, name, data):
    vocabulary = real(name).vocabulary
    # The lowest ids are the special tokens, the bare space and the single bytes.
    ids = data.draw(st.lists(st.integers(0, 5) | st.integers(0, 260) | st.integers(0, 32_000)))
    expected = vocabulary.tokenizer.decode(
        ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    assert "".join(pieces(vocabulary, ids)) == expected


@pytest.mark.parametrize(
    ("stops", "expected", "reason"),
    [
        ([], ["to", " New", " Y", "ork", "!", ""], "eos"),
        (["New York"], ["to", " ", "", ""], "stop"),
        (["New Jersey"], ["to", " ", "New Y", "ork", "!", ""], "eos"),
        (["r"], ["to", " New", " Y", "o"], "stop"),
        (["rk", "Yor"], ["to", " New", " ", ""], "stop"),
        (["to"], [""], "stop"),
        (["!?"], ["to", " New", " Y", "ork", "", "!"], "eos"),
        (["!?", "</s>"], ["to", " New", " Y", "ork", "", "!"], "eos"),
    ],
    ids=str,
)
def test_text_is_held_only_while_it_may_start_a_stop_string(stops, expected, reason):
    steps = dk.stream(speaker("to", " New", " Y", "ork", "!"), [0], stop_strings=stops)
    assert [step.text for step in steps] == expected
    assert (steps.trace.text, steps.trace.finish_reason) == ("".join(expected), reason)


def test_a_special_token_can_be_a_stop_string():
    trace = dk.generate(speaker("a", "b"), [0], eos_token_id=None, stop_strings=["</s>", "bc"])
    assert (trace.text, trace.finish_reason) == ("ab", "stop")


def test_each_sample_streams_its_own_text():
    steps = dk.stream(toy(), [1], num_return_sequences=4, seed=0)
    texts = [step.texts for step in steps]
    for sample, sequence in enumerate(steps.trace.sequences):
        assert "".join(new.get(sample, "") for new in texts) == sequence.text


def test_max_input_length_keeps_the_last_tokens():
    trace = dk.generate(toy(), [3, 4, 5, 6], max_input_length=2, seed=0)
    assert (trace.prompt_ids, trace.prompt.dropped) == ([5, 6], 2)
    assert trace.token_ids == dk.generate(toy(), [5, 6], seed=0).token_ids


def test_the_model_runs_only_when_a_step_is_asked_for():
    model = toy(eos=None)
    with dk.stream(model, [1]) as steps:
        assert model.forward_calls == 0
        next(steps), next(steps)
        assert (model.forward_calls, steps.trace.finish_reason) == (2, None)
    assert list(steps) == []
    assert (model.forward_calls, steps.trace.finish_reason) == (2, "cancelled")
    assert len(steps.trace.to_frame()) == 2


@pytest.mark.parametrize("beams", [1, 3])
def test_a_stream_closed_before_its_first_step_has_an_empty_trace(beams):
    steps = dk.stream(toy(), [1], num_beams=beams)
    steps.close()
    assert repr(steps.trace) == "Trace(text='', steps=0, finish_reason='cancelled')"


def test_a_paused_or_dropped_stream_holds_no_lock_mode_or_model():
    model = toy(eos=None)
    steps = dk.stream(model, [1])
    next(steps)
    assert not torch.is_inference_mode_enabled()
    other = threading.Thread(target=model.clear_cache, daemon=True)
    other.start()
    other.join(60)
    assert not other.is_alive()
    alive = weakref.ref(model)
    del steps, model, other
    gc.collect()
    assert alive() is None


def test_astream_equals_stream_and_waits_for_its_reader():
    model = toy(eos=None)

    async def read():
        async with dk.astream(model, [1], seed=0) as steps:
            async for step in steps:
                await asyncio.sleep(0.01)
                assert model.forward_calls == step.index + 1
                if step.index == 3:
                    break
        assert [step async for step in steps] == []
        return steps.trace

    trace = asyncio.run(read())
    assert trace.finish_reason == "cancelled"
    assert trace.token_ids == dk.generate(toy(eos=None), [1], seed=0).token_ids[:4]


def test_cancelling_the_reader_ends_astream_within_one_step():
    entered, release = threading.Event(), threading.Event()

    def slow(ids):
        entered.set()
        release.wait(60)
        return [0.0, 0.0]

    async def cancel(steps):
        reading = asyncio.ensure_future(anext(steps))
        await asyncio.to_thread(entered.wait, 60)
        reading.cancel()
        with pytest.raises(asyncio.CancelledError):
            await reading
        release.set()
        return [step async for step in steps]

    steps = dk.astream(dk.FunctionModel(slow, 2), [1])
    assert asyncio.run(cancel(steps)) == []
    assert (len(steps.trace.steps), steps.trace.finish_reason) == (1, "cancelled")


def test_hooks_see_every_step_in_order_and_may_use_the_model():
    model, seen = toy(), []
    hooks = [seen.append, lambda step: dk.generate(model, [5], max_new_tokens=2)]
    trace = dk.generate(model, [1], hooks=hooks, seed=0)
    assert seen == list(trace.steps)
    assert trace.token_ids == dk.generate(toy(), [1], seed=0).token_ids


@pytest.mark.parametrize("search", [{}, {"num_beams": 3, "do_sample": True}], ids=str)
def test_a_hook_cannot_corrupt_the_run_its_record_or_the_cache(search):
    def vandal(step):
        d = step.distribution()
        for tensor in (step.logits, d.probs, d.raw.scores, *(s.scores for s in d.stages)):
            tensor.zero_()
        step.token_ids.clear()
        with pytest.raises(FrozenInstanceError):
            step.candidates = ()
        with pytest.raises(TypeError):
            step.texts[0] = "x"

    options = search | {"seed": 0, "top_k": 5, "stages": [torch.tanh], "max_new_tokens": 6}
    model, clean = toy(), dk.generate(toy(), [1], **options)
    for hooks in ([vandal], []):
        trace = dk.generate(model, [1], hooks=hooks, **options)
        assert trace.to_frame().equals(clean.to_frame())
        assert torch.equal(trace.steps[-1].logits, clean.steps[-1].logits)


def test_stop_iteration_in_a_hook_is_not_taken_for_the_end_of_the_stream():
    with pytest.raises(RuntimeError, match="hook"):
        list(dk.stream(toy(), [1], hooks=[lambda step: next(iter(()))]))
