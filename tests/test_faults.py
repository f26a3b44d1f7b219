"""Kinds of fault that other decoders have shipped, each with the right behaviour."""

import asyncio
import copy
import math

import pytest
import torch
from helpers import FLAN, SMOL, constant, tiny, tree

import decodekit as dk

LONG = "The old keeper climbed the stairs, lit the lamp and looked out over the water at the"


def kept(logits, **settings):
    return dk.distribution(logits, **settings).final.keep.nonzero().flatten().tolist()


@pytest.mark.parametrize(
    "search", [{}, {"temperature": 0}, {"top_k": 1}, {"num_beams": 2}], ids=str
)
@pytest.mark.parametrize(("bad", "name"), [(math.nan, "NaN"), (math.inf, r"\+inf")])
def test_a_nan_logit_is_an_error_that_names_the_step(search, bad, name):
    model = dk.FunctionModel(lambda ids: [1, bad if len(ids) == 3 else 2, 3], 3)
    with pytest.raises(ValueError, match=f"logits contain {name} at step 2"):
        dk.generate(model, [0], **search)


@pytest.mark.parametrize("temperature", [1e-4, 1e-40, 5e-324])
def test_a_tiny_temperature_does_not_overflow(temperature):
    logits = torch.tensor([10, 9, -100], dtype=torch.float16)
    assert dk.distribution(logits, temperature=temperature).probs.tolist() == [1, 0, 0]
    assert set(dk.generate(constant(logits), [0], temperature=temperature).token_ids) == {0}


def test_ties_at_rank_k_follow_the_presets_rule():
    assert kept([1, 4, 4, 0], top_k=1, preset="transformers", do_sample=True) == [1, 2]
    assert kept([1, 4, 4, 0], top_k=1, preset="llama.cpp") == [1]


@pytest.mark.parametrize("preset", [None, "vllm", "llama.cpp"])
def test_top_p_exactly_on_the_boundary_keeps_two(preset):
    assert kept(torch.tensor([0.5, 0.25, 0.125, 0.125]).log(), top_p=0.75, preset=preset) == [0, 1]


@pytest.mark.parametrize("search", [{}, {"temperature": 0}, {"top_p": 0.5}, {"num_beams": 2}])
def test_banning_every_token_is_an_error_that_names_the_clash(search):
    with pytest.raises(ValueError, match="step 0: min_new_tokens and allowed_token_ids removed"):
        dk.generate(constant([1, 2, 3], 2), [0], allowed_token_ids=[2], min_new_tokens=3, **search)


def test_a_penalty_lowers_a_negative_logit():
    assert kept([-2, -2.2], history=[0], repetition_penalty=1.5, temperature=0) == [1]


def test_padding_does_not_shift_positions(distil):
    alone = dk.generate(distil, "Hi", temperature=0, max_new_tokens=4)
    distil.clear_cache()
    batched, _ = dk.generate_batch(distil, ["Hi", LONG], temperature=0, max_new_tokens=4)
    for a, b in zip(alone.steps, batched.steps, strict=True):
        torch.testing.assert_close(a.logits, b.logits, atol=1e-3, rtol=0)


def test_either_eos_id_ends_a_run(distil):
    trace = dk.generate(distil, LONG, temperature=0, eos_token_id=[50256, 13])
    assert (trace.token_ids[-1], trace.finish_reason) == (13, "eos")
    assert trace.token_ids.count(13) == 1
    assert trace.fork(0, 50256).token_ids == [50256]


def test_the_length_penalty_leaves_the_prompt_out():
    prompt, short, long = [0] * 50, (1, 3), (2, 2, 2, 2, 2, 3)

    def logits(ids):
        output = ids[50:]
        if not output:
            return torch.tensor(
                [1 - math.exp(-2) - math.exp(-3), math.exp(-2), math.exp(-3), 0]
            ).log()
        return torch.eye(4)[(short if output[0] == 1 else long)[len(output)]].log()

    options = {"num_beams": 2, "num_return_sequences": 2, "suppress_tokens": [0]}
    trace = dk.generate(dk.FunctionModel(logits, 4, 3), prompt, **options)
    assert [tuple(s.token_ids) for s in trace.sequences] == [long, short]
    assert [s.score for s in trace.sequences] == pytest.approx([-3 / 6, -2 / 2])


def test_the_search_goes_on_while_a_live_beam_beats_the_finished_ones():
    first, second = 1 - math.exp(-3), math.exp(-4) / (1 - math.exp(-3))
    model = tree({(): {3: 1 - first, 1: first}, (1,): {3: second, 1: 1 - second}}, 4, eos=3)
    trace = dk.generate(model, [0], num_beams=2, length_penalty=0)
    assert [s.score for s in trace.steps[1].pool] == pytest.approx([-3, -4])
    assert trace.token_ids == [1, 1, 3]


def test_beams_are_distinct(distil):
    trace = dk.generate(distil, "The river", num_beams=4, num_return_sequences=4, max_new_tokens=4)
    assert len({sequence.text for sequence in trace.sequences}) == 4


def test_step_scores_add_up_to_each_beams_score(real):
    prompts = ["Say hello.", "Translate to German: the river is wide."]
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 8}
    for trace in dk.generate_batch(real(FLAN), prompts, repetition_penalty=1.2, **options):
        for s in trace.sequences:
            path = zip(trace.steps, s.rows, s.token_ids, strict=False)
            total = sum(step.distribution(row).final.scores[i].item() for step, row, i in path)
            assert total / len(s.token_ids) == pytest.approx(s.score, abs=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "gemma", "mamba", "hybrid"])
def test_the_kv_state_is_reordered_with_the_beams(kind):
    hf, options = tiny(kind), {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 8}
    uncached = dk.FunctionModel(lambda ids: hf(torch.tensor([ids])).logits[0, -1], 40, 2)
    a, b = (dk.generate(model, [1, 7, 9], **options) for model in (dk.load(hf), uncached))
    assert [s.token_ids for s in a.sequences] == [s.token_ids for s in b.sequences]
    assert any(c.parent != row for step in a.steps[1:] for row, c in enumerate(step.beams[:3]))


def said(model, ids, **settings):
    steps = dk.stream(model, "A", forced_token_ids=ids, max_new_tokens=len(ids), **settings)
    return [step.text for step in steps], steps.trace.finish_reason


def test_partial_bytes_are_held_until_the_character_is_whole(distil):
    assert said(distil, [47249, 222]) == (["", "😀"], "length")


def test_a_stop_string_across_tokens_never_leaks_and_held_text_is_flushed(distil):
    assert said(distil, [968, 1971, 13], stop_strings=["New York"]) == ([" ", ""], "stop")
    assert said(distil, [13, 968], stop_strings=["New York"]) == ([".", " New"], "length")


def test_a_full_context_ends_the_run(distil):
    trace = dk.generate(distil, [262] * 1020, max_new_tokens=10, temperature=0)
    assert (len(trace.token_ids), trace.finish_reason) == (5, "context")


def test_a_long_prompt_is_cut_only_on_request(distil):
    prompt = " the" * 1099 + " end"
    with pytest.raises(ValueError, match=r"1,100 tokens.*1,024.*max_input_length"):
        dk.generate(distil, prompt)
    trace = dk.generate(distil, prompt, max_input_length=2, max_new_tokens=1)
    assert distil.vocabulary.decode(trace.prompt_ids) == " the end"
    assert "dropped_prompt_tokens=1098" in repr(trace)


def test_a_chat_prompt_has_one_bos(real):
    tokenizer = copy.deepcopy(real(SMOL).tokenizer)
    tokenizer.add_bos_token = True
    bos, messages = tokenizer.bos_token_id, [{"role": "user", "content": "Hi"}]
    assert tokenizer.encode("Hi")[0] == bos
    model = dk.load(real(SMOL).hf_model, tokenizer)
    ids = dk.generate(model, messages, max_new_tokens=1).prompt_ids
    template = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    assert ids == template["input_ids"]
    assert ids[0] == bos != ids[1]


def test_there_is_no_hidden_top_k(distil):
    plain = dk.generate(distil, "The", max_new_tokens=1)
    assert plain.steps[0].distribution().final.survivors == 50257
    preset = plain.rerun(preset="transformers", do_sample=True)
    assert preset.steps[0].distribution().final.survivors == 50
    assert preset.settings.to_frame().loc["top_k"].tolist() == [50, "preset"]


def test_a_seeded_sample_does_not_depend_on_its_batch(distil):
    alone = dk.generate(distil, "The river", seed=0, max_new_tokens=8)
    distil.clear_cache()
    _, batched = dk.generate_batch(distil, [LONG, "The river"], seed=0, max_new_tokens=8)
    assert batched.token_ids == alone.token_ids


@pytest.mark.parametrize(
    "ban",
    [{"suppress_tokens": [0]}, {"stages": [lambda s: s.index_fill_(1, torch.tensor(0), -99)]}],
)
def test_recorded_logits_are_raw(ban):
    logits = torch.tensor([3.0, 2, 1])
    trace = dk.generate(constant(logits), [0], temperature=0, max_new_tokens=1, **ban)
    assert (trace.token_ids, logits.tolist()) == ([1], [3, 2, 1])
    logits.zero_()
    assert trace.steps[0].logits.tolist() == [[3, 2, 1]]


def test_a_hooks_error_reaches_the_reader_of_a_stream():
    def fail(step):
        if step.index == 2:
            raise KeyError("step 2")

    async def read():
        return [step async for step in dk.astream(constant([1, 2]), [0], hooks=[fail])]

    with pytest.raises(KeyError, match="step 2"):
        list(dk.stream(constant([1, 2]), [0], hooks=[fail]))
    with pytest.raises(KeyError, match="step 2"):
        asyncio.run(read())
