"""`attribute` against leaving each part out by hand."""

import math

import pytest
import torch
from driving import chat, chatty
from helpers import FLAN, SMOL, toy

import decodekit as dk

TURNS = chat("w3 w4", "w5 w6 w7 w8 w9", "w10", "w11 w12")


def logprobs(model, prompt, ids):
    """From one plain pass of transformers' own model."""
    if isinstance(prompt, list):
        prompt = model.tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, tokenize=False
        )
    start, chosen = model.tokenizer(prompt).input_ids, torch.tensor([ids])
    with torch.no_grad():
        if model.hf_model.config.is_encoder_decoder:
            logits = model.hf_model(torch.tensor([start]), labels=chosen).logits
        else:
            logits = model.hf_model(torch.tensor([start + ids])).logits[:, len(start) - 1 : -1]
    return logits.log_softmax(-1).gather(2, chosen[..., None]).flatten()


@pytest.mark.parametrize("step", [None, 0, 3, -1])
def test_each_message_is_left_out_and_the_last_is_emptied(step):
    model = chatty()
    trace = dk.generate(model, TURNS, seed=0, do_sample=True, max_new_tokens=6, eos_token_id=None)
    prompts = [[*TURNS[:at], *TURNS[at + 1 :]] for at in range(3)]
    prompts.append([*TURNS[:3], {"role": "user", "content": ""}])
    whole = logprobs(model, TURNS, trace.token_ids)
    lost = torch.stack([whole - logprobs(model, p, trace.token_ids) for p in prompts])
    table = dk.attribute(trace, step)
    expected = lost.sum(1) if step is None else lost[:, step]
    assert table.effect.tolist() == pytest.approx(expected.tolist(), abs=1e-3)
    assert table.role.tolist() == ["system", "user", "assistant", "user"]


def test_the_passes_are_batched():
    model = chatty()
    turns = chat(*(f"w{3 + i}" for i in range(16)))
    trace = dk.generate(model, turns, do_sample=False, max_new_tokens=4)
    calls = model.forward_calls
    assert len(dk.attribute(trace)) == 16 and model.forward_calls - calls <= 4


FACTS = ["Ann has a dog.", "The key is under the blue pot.", "It rained at 3.5 knots."]


@pytest.mark.parametrize(("name", "as_chat"), [(SMOL, True), (SMOL, False), (FLAN, False)])
def test_the_sentence_that_holds_the_answer_matters_most(real, name, as_chat):
    def prompt(sentences):
        text = " ".join([*sentences, "Where is the key?"])
        return [{"role": "user", "content": text}] if as_chat else text

    model = real(name)
    trace = dk.from_text(model, prompt(FACTS), "It is under the blue pot", ended=False)
    table, ids = dk.attribute(trace, by="sentence"), trace.token_ids
    assert table.text.tolist() == [*FACTS, "Where is the key?"] and table.effect.idxmax() == 1
    lost = logprobs(model, prompt(FACTS), ids) - logprobs(model, prompt(FACTS[::2]), ids)
    assert table.effect[1] == pytest.approx(float(lost.sum()), abs=2e-3)


def test_a_prompt_of_one_part_has_an_unknown_effect():
    model = toy(tokens=[f" w{i}" for i in range(12)])
    [effect] = dk.attribute(dk.generate(model, " w3 w4", max_new_tokens=2)).effect
    assert math.isnan(effect)


@pytest.mark.parametrize(("options", "words"), [({"step": 9}, "step"), ({"by": "word"}, "by")])
def test_bad_arguments_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        dk.attribute(dk.generate(toy(), [1], max_new_tokens=2), **options)
