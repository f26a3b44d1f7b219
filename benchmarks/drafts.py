"""`predict_drafts` on plain runs, against recorded runs of transformers' speculative decoding."""

from typing import Any

import torch

import decodekit as dk
from benchmarks import common as c

PAIRS = (("openai-community/gpt2", c.DISTILGPT2), ("HuggingFaceTB/SmolLM2-360M-Instruct", c.SMOL))
LENGTH = 4  # tokens drafted a round
PROMPTS = (
    *("The city council voted on Tuesday to", "She opened the door and saw"),
    *("Scientists have found that the", "def parse_args():", "The best way to learn a language is"),
    *("When the storm finally passed, the", "In the second half, the team", "Dear customer, we"),
)


def run() -> None:
    columns = ("temperature", "predicted", "recorded", "predicted along the recorded texts")
    c.table(
        f"Tokens for each pass of the target, with {LENGTH} drafted", "target", "draft", *columns
    )
    for target, draft in PAIRS:
        (hf_model, tokenizer), assistant = c.theirs(target), c.theirs(draft)[0]
        assistant.generation_config.update(
            num_assistant_tokens=LENGTH,
            num_assistant_tokens_schedule="constant",
            assistant_confidence_threshold=0,
        )
        for temperature in (0, 0.8):
            settings: dict[str, Any] = c.LENGTH | (
                {**c.SAMPLING} if temperature else {"do_sample": False}
            )
            torch.manual_seed(0)
            with dk.record(hf_model, tokenizer) as recording:
                for prompt in PROMPTS:
                    inputs = tokenizer(prompt, return_tensors="pt")
                    hf_model.generate(**inputs, assistant_model=assistant, **settings)
            plain = [
                dk.generate(c.ours(target), p, seed=i, **settings) for i, p in enumerate(PROMPTS)
            ]
            predicted, along = (
                dk.predict_drafts(traces, c.ours(draft), LENGTH).tokens_per_pass[0]
                for traces in (plain, recording.traces)
            )
            tokens = sum(len(trace.steps) for trace in recording.traces)
            seen = tokens / sum(len(trace.draft_rounds) for trace in recording.traces)
            names = map(c.short, (target, draft))
            c.row(*names, temperature, *(f"{x:.2f}" for x in (predicted, seen, along)))
