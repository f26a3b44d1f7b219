"""Public complaints about generated text, rebuilt on small models: the set to tune on.

With all complaints sorted by the SHA-256 of their source, every third one is held out, and these
are the rest. The labels are model-labelled, and no person has checked them.
"""

import copy
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

import decodekit as dk
from benchmarks.complaints_common import (
    DISTILGPT2,
    FLAN_T5,
    GPT2,
    SMOL,
    Complaint,
    Pair,
    chat_text,
    copied,
    engine,
    record_batch,
    record_text,
    shared,
    user,
)


def another_models_template() -> dk.Trace:
    model, tokenizer = shared(SMOL)[0], copy.deepcopy(shared(SMOL)[1])
    tokenizer.chat_template = (
        "{% for turn in messages %}"
        "### {{ 'Human' if turn.role == 'user' else 'Assistant' }}: {{ turn.content }}\n"
        "{% endfor %}### Assistant:"
    )
    chat = [
        *user("Hello."),
        {"role": "assistant", "content": "Hello!"},
        *user("Which Python function sorts a list?"),
    ]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return record_text(model, tokenizer, prompt, max_new_tokens=40)


def braces_not_in_vocabulary() -> dk.Trace:
    prompt = "translate English to German: Hello {name}, your order {number} is ready."
    return record_text(*shared(FLAN_T5), prompt, max_new_tokens=32)


def adapter_scaling_ignored() -> Pair:
    def run(use_rslora: bool) -> dk.Trace:
        model, tokenizer = copied(SMOL)
        # Random weights stand in for trained ones.
        config = LoraConfig(
            r=16,
            lora_alpha=4,
            use_rslora=use_rslora,
            target_modules=["q_proj", "v_proj"],
            init_lora_weights=False,
        )
        torch.manual_seed(0)
        adapted = get_peft_model(model, config).eval()
        return record_text(
            adapted, tokenizer, chat_text("How is a point scored in badminton?"), max_new_tokens=24
        )

    return run(use_rslora=False), run(use_rslora=True)


def mask_discarded_in_batch() -> Pair:
    model, tokenizer = shared(SMOL)
    short = chat_text("Name a green vegetable.")
    long = chat_text(
        "List the steps for repotting a large house plant "
        "without damaging its roots or making a mess."
    )
    ids = tokenizer([short, long], padding=True, padding_side="left", return_tensors="pt").input_ids
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return (
        record_batch(model, tokenizer, inputs, max_new_tokens=24)[0],
        record_text(model, tokenizer, short, max_new_tokens=24),
    )


def seed_at_temperature_zero() -> dk.Trace:
    model, chat = engine(SMOL), user("What would be a good name for a kitten?")
    return dk.generate(model, chat, preset="llama.cpp", temperature=0, seed=41, max_new_tokens=32)


def strong_penalty() -> dk.Trace:
    earlier = (
        "A walk in the park is a good way to rest, and it is free. You can take a friend with you, "
        "or you can go on your own. If it rains, I would stay at home and read a book."
    )
    chat = [
        *user("What should I do this weekend?"),
        {"role": "assistant", "content": earlier},
        *user("Why is a walk in the park good for me?"),
    ]
    return dk.generate(
        engine(SMOL),
        chat,
        preset="llama.cpp",
        repetition_penalty=1.5,
        repeat_last_n=1024,
        max_new_tokens=40,
        seed=0,
    )


def grammar_allows_trailing_whitespace() -> dk.Trace:
    pattern = r'\{\s*"city":\s*"[A-Za-z ]{1,20}"\s*\}\s*'
    prompt = "Here is a JSON object that names a city, and then an explanation:\n"
    return dk.generate(
        engine(GPT2), prompt, preset="llama.cpp", regex=pattern, max_new_tokens=40, seed=0
    )


def pipeline_adds_prefix() -> Pair:
    model, tokenizer = shared(FLAN_T5)
    text = (
        "The town council voted on Monday to close the old bridge for repairs. Work will take six "
        "months, and drivers will have to use the ring road until the spring."
    )
    return (
        record_text(model, tokenizer, "summarize: " + text, max_new_tokens=32),
        record_text(model, tokenizer, text, max_new_tokens=32),
    )


def fused_kernel_skips_adapter() -> dk.Trace:
    class FusedFeedForward(torch.nn.Module):
        def __init__(self, block: Any) -> None:
            super().__init__()
            self.gate_proj: Any = block.gate_proj
            self.up_proj: Any = block.up_proj
            self.down_proj: Any = block.down_proj

        def forward(self, hidden: torch.Tensor) -> torch.Tensor:
            gate = torch.nn.functional.linear(hidden, self.gate_proj.weight)
            up = torch.nn.functional.linear(hidden, self.up_proj.weight)
            return self.down_proj(torch.nn.functional.silu(gate) * up)

    model, tokenizer = copied(SMOL)
    for layer in model.model.layers:
        layer.mlp = FusedFeedForward(layer.mlp)
    # Random weights stand in for trained ones.
    config = LoraConfig(
        lora_alpha=16, target_modules=["gate_proj", "up_proj"], init_lora_weights=False
    )
    torch.manual_seed(0)
    adapted = get_peft_model(model, config).eval()
    return record_text(adapted, tokenizer, chat_text("Introduce yourself."), max_new_tokens=24)


def end_token_masked_in_training() -> dk.Trace:
    model, tokenizer = copied(DISTILGPT2)
    tokenizer.pad_token = tokenizer.eos_token
    sums = [(2, 3), (4, 4), (1, 6), (5, 2)]
    texts = [
        f"Problem: {a} + {b}\nSolution: The sum is {a + b}.{tokenizer.eos_token}" for a, b in sums
    ]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.input_ids == tokenizer.pad_token_id, -100)
    optimizer = torch.optim.AdamW(model.transformer.h.parameters(), lr=2e-4)
    for _ in range(5):
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        model.zero_grad()
    return record_text(model, tokenizer, "Problem: 3 + 4\nSolution:", max_new_tokens=40)


def another_vocabulary() -> dk.Trace:
    model, tokenizer = shared(DISTILGPT2)[0], shared(SMOL)[1]
    prompt = "Early the next morning the fishermen walked down to the"
    return record_text(model, tokenizer, prompt, do_sample=True, temperature=0.7, max_new_tokens=32)


def schema_cut_by_limit() -> dk.Trace:
    fields = {"title": {"type": "string"}, "plot": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": ["title", "plot"]}
    chat = user("Invent a film. Give its title and a detailed plot in JSON.")
    return dk.generate(
        engine(SMOL),
        chat,
        preset="vllm",
        json_schema=schema,
        temperature=0.7,
        max_new_tokens=32,
        seed=0,
    )


def order_of_sums() -> Pair:
    first, tokenizer = copied(SMOL)
    first.to(torch.bfloat16)
    # Shuffling the hidden units keeps the function, and changes only the order of the sums.
    second = copy.deepcopy(first)
    order = torch.randperm(
        first.config.intermediate_size, generator=torch.Generator().manual_seed(0)
    )
    for layer in second.model.layers:
        layer.mlp.gate_proj.weight.data = layer.mlp.gate_proj.weight.data[order]
        layer.mlp.up_proj.weight.data = layer.mlp.up_proj.weight.data[order]
        layer.mlp.down_proj.weight.data = layer.mlp.down_proj.weight.data[:, order]
    prompt = chat_text("Write about a night train.")
    settings: dict[str, Any] = {"do_sample": True, "top_k": 1, "max_new_tokens": 32}
    return (
        record_text(first, tokenizer, prompt, **settings),
        record_text(second, tokenizer, prompt, **settings),
    )


def padded_ids_sent_to_engine() -> dk.Trace:
    tokenizer = shared(SMOL)[1]
    prompts = [
        chat_text("Good morning"),
        chat_text("Explain in a few sentences how a bicycle's gears make hills easier."),
    ]
    padded = tokenizer(prompts, padding=True, padding_side="right").input_ids
    return dk.generate(engine(SMOL), padded[0], preset="vllm", temperature=0, max_new_tokens=32)


def no_penalty() -> dk.Trace:
    return record_text(*shared(GPT2), "thanks for coming over", max_new_tokens=40)


def space_after_prompt() -> dk.Trace:
    prompt = "Tom: Did you enjoy the concert last night?\nMaria: "
    return dk.generate(engine(GPT2), prompt, preset="llama.cpp", max_new_tokens=20, seed=0)


def dropout_left_on() -> dk.Trace:
    model, tokenizer = copied(DISTILGPT2)
    return record_text(
        model.train(), tokenizer, "A photograph of two children who", max_new_tokens=16
    )


def banned_word_respelled() -> dk.Trace:
    model, tokenizer = shared(SMOL)
    banned = tokenizer([" Shakespeare", "Shakespeare"]).input_ids
    prompt = chat_text("Who wrote Hamlet?")
    return record_text(model, tokenizer, prompt, bad_words_ids=banned, max_new_tokens=18)


def system_prompt_outside_window() -> dk.Trace:
    rules = "You are the receptionist of the Larkspur Hotel. "
    rooms = " ".join(
        f"Room {number} has a desk and a view of the yard." for number in range(11, 21)
    )
    chat = [{"role": "system", "content": rules + rooms}, *user("What is the name of the hotel?")]
    return dk.generate(
        engine(SMOL), chat, preset="llama.cpp", max_input_length=96, max_new_tokens=40, seed=0
    )


def default_top_k() -> Pair:
    model, prompt = engine(GPT2), "The museum's newest exhibit shows"
    settings: dict[str, Any] = {"do_sample": True, "max_new_tokens": 24, "seed": 0}
    return (
        dk.generate(model, prompt, preset="vllm", **settings),
        dk.generate(model, prompt, preset="transformers", **settings),
    )


def merge_drops_adapter() -> Pair:
    model, tokenizer = copied(DISTILGPT2)
    config = LoraConfig(lora_alpha=32, target_modules=["c_attn"], fan_in_fan_out=True)
    torch.manual_seed(0)
    adapted = get_peft_model(model, config).eval()
    batch = tokenizer("The shop opens at nine and closes at five on weekdays.", return_tensors="pt")
    optimizer = torch.optim.AdamW([p for p in adapted.parameters() if p.requires_grad], lr=3e-3)
    for _ in range(6):
        adapted(**batch, labels=batch.input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    exported = copy.deepcopy(adapted).unload()
    return (
        record_text(exported, tokenizer, "The shop opens", max_new_tokens=12),
        record_text(adapted, tokenizer, "The shop opens", max_new_tokens=12),
    )


def letter_as_stop_string() -> dk.Trace:
    chat = user("Tell me a story about a lazy wizard.")
    return dk.generate(
        engine(SMOL), chat, stop_strings=["z"], temperature=0.7, max_new_tokens=40, seed=0
    )


COMPLAINTS: list[Complaint] = [
    Complaint(
        source="https://github.com/continuedev/continue/issues/431",
        symptom="The model invents further turns and keeps answering them.",
        cause="The server wraps the chat in another model's template.",
        kinds=("chat_template",),
        build=another_models_template,
    ),
    Complaint(
        source="https://github.com/google-research/text-to-text-transfer-transformer/issues/203",
        symptom="Braces in the input are lost, with unknown tokens in their place.",
        cause="T5's vocabulary has no braces.",
        kinds=("unknown_tokens",),
        build=braces_not_in_vocabulary,
    ),
    Complaint(
        source="https://github.com/vllm-project/vllm/issues/10798",
        symptom="An adapter answers differently on the server than with PEFT.",
        cause="The server ignores the adapter's rank-stabilised scaling.",
        kinds=("weights",),
        build=adapter_scaling_ignored,
    ),
    Complaint(
        source="https://github.com/Blaizzy/mlx-vlm/pull/1542",
        symptom="A short prompt gets another reply in a batch than alone.",
        cause=(
            "The attention mask is thrown away, so the model reads the left padding as part"
            " of the prompt."
        ),
        kinds=("prompt",),
        build=mask_discarded_in_batch,
    ),
    Complaint(
        source="https://github.com/ollama/ollama/issues/1749",
        symptom="Different seeds all give the same reply.",
        cause="The temperature is 0, so the seed has nothing to decide.",
        kinds=("no_variation", "inert_setting"),
        build=seed_at_temperature_zero,
    ),
    Complaint(
        source="https://github.com/yukiarimo/yuna-ai/issues/133",
        symptom="Some turns into a chat, replies become strings of meaningless words.",
        cause="The repetition penalty was raised to 1.5 over a long window.",
        kinds=("overruled",),
        build=strong_penalty,
    ),
    Complaint(
        source="https://github.com/ollama/ollama/issues/2577",
        symptom="In JSON mode, endless whitespace follows the object.",
        cause=(
            "The model wants to write more, and the grammar allows only whitespace after "
            "the object."
        ),
        kinds=("constraint_forced",),
        build=grammar_allows_trailing_whitespace,
    ),
    Complaint(
        source="https://github.com/huggingface/transformers/issues/14673",
        symptom="A pipeline and a direct call give different summaries.",
        cause="The pipeline puts the config's prefix before the text.",
        kinds=("prompt",),
        build=pipeline_adds_prefix,
    ),
    Complaint(
        source="https://github.com/ikawrakow/ik_llama.cpp/issues/1986",
        symptom="A LoRA adapter loads without complaint and changes nothing in the replies.",
        cause="A fused kernel for the up and gate projections reads only the base weights.",
        kinds=("idle_adapter",),
        build=fused_kernel_skips_adapter,
    ),
    Complaint(
        source="https://github.com/huggingface/open-r1/issues/492",
        symptom="After fine-tuning, the model repeats itself until the length limit.",
        cause=(
            "The pad token is the end token, so the collator left every end token out of the loss."
        ),
        kinds=("never_ends",),
        build=end_token_masked_in_training,
    ),
    Complaint(
        source="https://github.com/minimaxir/aitextgen/issues/152",
        symptom="The model writes nonsense.",
        cause="It was loaded with a vocabulary that it was not trained on.",
        kinds=("tokenizer_mismatch",),
        build=another_vocabulary,
    ),
    Complaint(
        source="https://github.com/vllm-project/vllm/issues/8350",
        symptom="Guided generation returns JSON that is never closed.",
        cause="The token limit comes while the model is still inside a string of the schema.",
        kinds=("constraint_unfinished", "truncated"),
        build=schema_cut_by_limit,
    ),
    Complaint(
        source="https://github.com/theroyallab/tabbyAPI/issues/152",
        symptom="Two runs with a top-k of 1 give different replies.",
        cause=(
            "Sums are taken in a varying order and rounded to 16 bits, which can flip the "
            "best token."
        ),
        kinds=("noise",),
        build=order_of_sums,
    ),
    Complaint(
        source="https://github.com/vllm-project/vllm/issues/5236",
        symptom="The shorter prompt of a batch gets a broken reply.",
        cause=("The prompts were padded before they went to an engine that has no attention mask."),
        kinds=("padding",),
        build=padded_ids_sent_to_engine,
    ),
    Complaint(
        source="https://github.com/huggingface/transformers/issues/2322",
        symptom="GPT-2 says one sentence over and over.",
        cause="The decoding is cold and has no repetition penalty.",
        kinds=("loop",),
        build=no_penalty,
    ),
    Complaint(
        source="https://github.com/SomeOddCodeGuy/WilmerAI/pull/37",
        symptom="Replies begin with emoji or other odd characters.",
        cause="The program added a space to the end of every completion prompt.",
        kinds=("trailing_space",),
        build=space_after_prompt,
    ),
    Complaint(
        source="https://github.com/ruotianluo/self-critical.pytorch/issues/6",
        symptom="Greedy decoding gives another text on each call.",
        cause="The model is in training mode, so dropout is on.",
        kinds=("training_mode",),
        build=dropout_left_on,
    ),
    Complaint(
        source="https://github.com/huggingface/transformers/issues/17504",
        symptom="A banned word still appears.",
        cause="The model spells the word with other tokens than the banned one.",
        kinds=("ban_evaded",),
        build=banned_word_respelled,
    ),
    Complaint(
        source="https://github.com/ollama/ollama/issues/6090",
        symptom="A long system prompt is ignored.",
        cause="The context window is too small, so the start of the prompt is dropped.",
        kinds=("prompt_cut",),
        build=system_prompt_outside_window,
    ),
    Complaint(
        source="https://github.com/vllm-project/vllm/issues/2415",
        symptom="vLLM and transformers sample differently with the same arguments.",
        cause="transformers has a default top-k of 50, and vLLM has none.",
        kinds=("settings",),
        build=default_top_k,
    ),
    Complaint(
        source="https://github.com/verl-project/verl/issues/7285",
        symptom="The merged checkpoint answers differently than the base model with its adapter.",
        cause="The merge wrote out the base weights without folding the adapter in.",
        kinds=("weights",),
        build=merge_drops_adapter,
    ),
    Complaint(
        source="https://github.com/google-gemini/deprecated-generative-ai-python/issues/592",
        symptom="The reply breaks off in the middle of a word.",
        cause="A single letter, copied from an example, is set as a stop string.",
        kinds=("stop_in_word",),
        build=letter_as_stop_string,
    ),
]
