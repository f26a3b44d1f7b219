"""A whole generation against transformers' `generate`, and against reading the weights."""

from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks import common as c

CASES = {
    "sampling": c.SAMPLING,
    "4 beams": {"num_beams": 4, "do_sample": False},
    "16 samples": c.SAMPLING | {"num_return_sequences": 16},
}
WIDE, LONG = 151_936, 2_000  # Qwen's vocabulary, and a prompt's tokens
_SENTENCE = "On day {} the keeper climbed the stairs, trimmed the lamp and wrote down the weather. "


def reading(name: str) -> Callable[[], object]:
    """A pass over as many bytes as the weights take, with next to no arithmetic."""
    model = c.theirs(name)[0]
    return torch.ones(sum(weight.numel() for weight in model.parameters())).amax


def compare(
    label: str, name: str, case: str, rounds: int, prompt: str = c.PROMPT, onnx: bool = True
) -> None:
    settings, read = CASES[case] | c.LENGTH, reading(name)
    sides: dict[str, Any] = {
        "read": lambda: [read() for _ in range(settings["max_new_tokens"])],
        "generate": partial(c.their_generate, name, prompt, **settings),
        "torch": partial(c.cold, c.ours(name), prompt, **settings),
    }
    if onnx:
        sides["onnx"] = partial(c.cold, c.ours(name, "onnx"), prompt, **settings)
    reads, base, own, *more = c.race(sides, rounds).values()
    cells = [c.ms(base), c.versus(base, own), *([c.versus(base, t) for t in more] or ["not run"])]
    c.row(label, case, *cells, c.ms(reads), f"{base / reads:.1f}, {own / reads:.1f}")


def sixteen_bits() -> None:
    model: Any = c.ours(c.SMOL, dtype="bfloat16")
    generate = partial(model.module.generate, **model.tokenizer(c.PROMPT, return_tensors="pt"))
    greedy, sampling = c.LENGTH | {"do_sample": False}, c.LENGTH | c.SAMPLING
    theirs = generate(**greedy, output_logits=True, return_dict_in_generate=True).logits
    ours = [step.logits for step in c.cold(model, c.PROMPT, **greedy).steps]
    sides = {
        "generate": partial(generate, **sampling),
        "torch": partial(c.cold, model, c.PROMPT, **sampling),
    }
    base, own = c.race(sides).values()
    c.table(
        "32 sampled tokens, bfloat16", "model", "`generate`", "default backend", "the same bits"
    )
    is_same = torch.equal(torch.cat(ours), torch.cat(theirs))
    c.row(c.short(c.SMOL), c.ms(base), c.versus(base, own), "yes" if is_same else "no")


def run() -> None:
    columns = ("`generate`", "default backend", "ONNX backend", "32 reads")
    ratios = "reads a token: `generate`, default"
    c.table("32 new tokens, float32, empty cache, full trace", "model", "", *columns, ratios)
    for name in (c.DISTILGPT2, c.SMOL):
        for case in CASES:
            compare(c.short(name), name, case, rounds=5)
    tokenizer = c.theirs(c.SMOL)[1]
    with TemporaryDirectory() as folder:
        torch.manual_seed(0)
        wide = AutoModelForCausalLM.from_pretrained(c.SMOL, dtype=torch.float32)
        wide.resize_token_embeddings(WIDE, mean_resizing=False)
        wide.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        for case in ("sampling", "4 beams"):
            compare(f"SmolLM2, widened to {WIDE:,} tokens", folder, case, rounds=3, onnx=False)
    ids = tokenizer.encode("".join(map(_SENTENCE.format, range(LONG // 10))))
    prompt = tokenizer.decode(ids[:LONG])
    label = f"SmolLM2, after {len(tokenizer.encode(prompt)):,} tokens"
    compare(label, c.SMOL, "sampling", rounds=3, prompt=prompt)
    sixteen_bits()
