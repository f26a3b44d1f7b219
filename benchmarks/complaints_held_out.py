"""Public complaints about generated text, rebuilt on small models: the held-out set.

Do not read these cases while working on `diagnose` or `compare`.

With all complaints sorted by the SHA-256 of their source, these are every third one. The labels
are model-labelled, and no person has checked them.
"""

import copy
from typing import Any

import torch
from transformers import LogitsProcessor

import decodekit as dk
from benchmarks.complaints_common import (
    DISTILGPT2,
    FLAN_T5,
    SMOL,
    Complaint,
    Pair,
    chat_text,
    copied,
    engine,
    record_text,
    shared,
    user,
)


def end_of_turn_not_a_stop() -> dk.Trace:
    model, tokenizer = copied(SMOL)
    tokenizer.eos_token = "<|endoftext|>"
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    prompt = chat_text("How many legs does a spider have? Answer briefly.")
    return record_text(model, tokenizer, prompt, max_new_tokens=40)


def overflow_in_float16() -> dk.Trace:
    model, tokenizer = copied(SMOL)
    # A larger residual stream changes nothing in float32, because each norm undoes the scale.
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.config.tie_word_embeddings = False
    with torch.no_grad():
        model.model.embed_tokens.weight *= 8
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight *= 8
            layer.mlp.down_proj.weight *= 8
    return record_text(model.half(), tokenizer, chat_text("What do bees make?"), max_new_tokens=12)


def temperature_too_high() -> dk.Trace:
    chat = user("Give me a tip for keeping basil alive.")
    return dk.generate(
        engine(SMOL), chat, preset="vllm", temperature=1.7, max_new_tokens=32, seed=0
    )


def penalty_with_wrong_sign() -> dk.Trace:
    class DividingPenalty(LogitsProcessor):
        def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return scores.scatter(1, input_ids, scores.gather(1, input_ids) / 1.5)

    return record_text(
        *shared(DISTILGPT2),
        "Our neighbour",
        do_sample=True,
        logits_processor=[DividingPenalty()],
        max_new_tokens=24,
    )


def output_layer_not_tied() -> dk.Trace:
    model, tokenizer = copied(SMOL)
    model.config.tie_word_embeddings = False
    noise = torch.randn(model.lm_head.weight.shape, generator=torch.Generator().manual_seed(0))
    model.lm_head.weight = torch.nn.Parameter(noise * model.config.initializer_range)
    return record_text(model, tokenizer, chat_text("Why do leaves fall?"), max_new_tokens=24)


def rotary_order_not_undone() -> dk.Trace:
    model, tokenizer = copied(SMOL)
    half = model.config.head_dim // 2
    for layer in model.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            weight = projection.weight.data
            interleaved = weight.view(-1, 2, half, weight.shape[1]).transpose(1, 2)
            projection.weight.data = interleaved.reshape(weight.shape)
    return record_text(model, tokenizer, chat_text("Tell me about otters."), max_new_tokens=32)


def lower_precision() -> Pair:
    model, tokenizer = shared(SMOL)
    rounded = copy.deepcopy(model).to(torch.bfloat16)
    prompt = chat_text("Tell me a story about a fox.")
    return (
        record_text(rounded, tokenizer, prompt, max_new_tokens=32),
        record_text(model, tokenizer, prompt, max_new_tokens=32),
    )


def end_token_banned() -> dk.Trace:
    model = engine(SMOL)
    chat = user("What is the capital of Portugal?")
    return dk.generate(model, chat, preset="llama.cpp", min_length=2**31, max_new_tokens=36, seed=0)


def default_system_prompt() -> Pair:
    question = "Is a cracked mug safe to drink from?"
    by_hand = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    settings: dict[str, Any] = {"preset": "vllm", "temperature": 0, "max_new_tokens": 28}
    return (
        dk.generate(engine(SMOL), user(question), **settings),
        dk.generate(engine(SMOL), by_hand, **settings),
    )


def default_length() -> dk.Trace:
    prompt = (
        "translate English to German: The ferry leaves the harbour at seven in the morning, "
        "stops at two small islands, and returns to the city shortly before the sun goes down."
    )
    return record_text(*shared(FLAN_T5), prompt)


def completions_route() -> dk.Trace:
    prompt = "Write comments for this code:\n\nx = a + b\n\n"
    return dk.generate(
        engine(SMOL), prompt, preset="vllm", temperature=0.8, max_new_tokens=30, seed=0
    )


COMPLAINTS: list[Complaint] = [
    Complaint(
        source="https://github.com/meta-llama/llama3/issues/76",
        symptom="The chat model finishes its answer and then talks to itself.",
        cause="The program stops at the end-of-text id but not at the end-of-turn id.",
        kinds=("eos_suppressed",),
        build=end_of_turn_not_a_stop,
    ),
    Complaint(
        source="https://github.com/QwenLM/Qwen3/issues/761",
        symptom="In float16 the model writes only the token with id 0, while bfloat16 is fine.",
        cause="The model's numbers do not fit in float16, so the logits are NaN.",
        kinds=("non_finite",),
        build=overflow_in_float16,
    ),
    Complaint(
        source="https://github.com/ChatGPTNextWeb/NextChat/issues/1090",
        symptom="Replies are a jumble of unrelated words.",
        cause="The app's temperature was set above 1.",
        kinds=("tail_draw",),
        build=temperature_too_high,
    ),
    Complaint(
        source="https://github.com/huggingface/transformers/issues/2302",
        symptom="Raising the repetition penalty makes the model repeat a word endlessly.",
        cause="The penalty divides negative logits too, which raises them.",
        kinds=("overruled",),
        build=penalty_with_wrong_sign,
    ),
    Complaint(
        source="https://github.com/huggingface/transformers/pull/43429",
        symptom="A freshly loaded model writes gibberish.",
        cause="The output layer was not tied to the embeddings, so it kept its random values.",
        kinds=("broken_model",),
        build=output_layer_not_tied,
    ),
    Complaint(
        source="https://github.com/karpathy/llama2.c/pull/286",
        symptom="An exported model's text decays into gibberish.",
        cause=(
            "The export left the query and key weights in the order of another rotary convention."
        ),
        kinds=("broken_model",),
        build=rotary_order_not_undone,
    ),
    Complaint(
        source="https://github.com/dphnAI/sonar/issues/63",
        symptom="An engine's greedy text differs from that of transformers.",
        cause="The engine computes in 16 bits, and rounding tips a close call.",
        kinds=("noise",),
        build=lower_precision,
    ),
    Complaint(
        source="https://github.com/LostRuins/koboldcpp/issues/256",
        symptom="Every reply uses the whole token budget, however short the answer.",
        cause="The program bans the end token by default.",
        kinds=("eos_suppressed",),
        build=end_token_banned,
    ),
    Complaint(
        source="https://github.com/vllm-project/vllm/issues/16718",
        symptom="The server and the offline engine give different greedy replies.",
        cause=(
            "The server's template adds a default system prompt that the offline script leaves out."
        ),
        kinds=("prompt",),
        build=default_system_prompt,
    ),
    Complaint(
        source="https://github.com/MathewAlexander/T5_nlg/issues/4",
        symptom="T5's output breaks off in the middle of a sentence.",
        cause="No length was passed, so the default of 20 tokens applied.",
        kinds=("truncated", "hidden_default"),
        build=default_length,
    ),
    Complaint(
        source="https://github.com/continuedev/continue/issues/1132",
        symptom="Asked to comment some code, the model writes something unrelated.",
        cause="The request went to the completions route, which applies no chat template.",
        kinds=("chat_template",),
        build=completions_route,
    ),
]
