"""How often `from_text` finds the very tokens that were sampled, and in how many passes."""

import decodekit as dk
from benchmarks import common as c

OPENINGS = ("The keeper opened the door and saw", "Scientists have found", "Dear Sir,", "In 1969,")
TASKS = (
    "Write a story about a dog.",
    "Why is the sky blue?",
    "Review a restaurant.",
    "Describe Oslo.",
)
PROMPTS = {
    c.DISTILGPT2: OPENINGS,
    c.SMOL: [[{"role": "user", "content": task}] for task in TASKS],
    "google/flan-t5-small": TASKS,  # SentencePiece
}
SETTINGS = {"temperature 0.8, top-p 0.95": {"temperature": 0.8, "top_p": 0.95}, "no filter": {}}
SAMPLES = 10  # of each prompt


def run() -> None:
    columns = "the tokenizer's split is right", "`from_text` is right", "passes a text"
    c.table("Sampled texts of up to 40 tokens", "model", "", "texts", *columns)
    for name, prompts in PROMPTS.items():
        model = c.ours(name)
        for label, settings in SETTINGS.items():
            texts = split = found = passes = 0
            for seed, prompt in enumerate(prompts, 100):
                many = {"seed": seed, "num_return_sequences": SAMPLES, "max_new_tokens": 40}
                for sample in dk.generate(model, prompt, **many, **settings).sequences:
                    model.clear_cache()
                    calls, ids = model.forward_calls, sample.token_ids
                    trace = dk.from_text(model, prompt, sample.text, sample.finish_reason)
                    own = model.vocabulary.encode(sample.text, special_tokens=False)
                    split += own == ids[: len(ids) - (sample.finish_reason == "eos")]
                    texts, found = texts + 1, found + (trace.token_ids == ids)
                    passes += model.forward_calls - calls
            c.row(c.short(name), label, texts, split, found, f"{passes / texts:.1f}")
