"""How often `diagnose` names a planted fault first, cures it, and leaves a healthy call alone.

Every label is planted: a faulty call is a healthy one with one thing changed.
"""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import decodekit as dk
from benchmarks import common as c
from benchmarks import diagnosis_prompts as texts

PYTHIA, SMOL_BASE = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"
# Each base model, and whose tokenizer it is given by mistake.
BASES = {c.DISTILGPT2: SMOL_BASE, PYTHIA: SMOL_BASE, SMOL_BASE: PYTHIA}
HALVES = {"tuning": 0, "held-out": 1}
NEW_TOKENS = 12
SAMPLED = {"do_sample": True, "temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.02}
BEFORE_SETTINGS = ("tokenizer_mismatch", "chat_template", "double_bos", "padding", "trailing_space")


@dataclass(frozen=True)
class Case:
    trace: dk.Trace
    kind: str | None = None  # None for a healthy call
    variant: str = ""
    repaired: dk.Trace | None = None  # the corrected call, for a fault that no rerun can cure


def recorded(
    model: Any,
    tokenizer: Any,
    prompts: list[str],
    side: str = "left",
    mask: bool = True,
    **call: Any,
) -> list[dk.Trace]:
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt")
    seen = inputs.attention_mask if mask else torch.ones_like(inputs.input_ids)
    torch.manual_seed(0)
    with dk.record(model, tokenizer) as recording:
        model.generate(inputs.input_ids, attention_mask=seen, max_new_tokens=NEW_TOKENS, **call)
    return recording.traces


def changed(
    kind: str,
    variant: str,
    faulty: list[dk.Trace],
    healthy: list[dk.Trace],
    needs_new_call: bool = False,
) -> Iterator[Case]:
    """A case for each fault that changed the text. `needs_new_call`: no rerun can cure it."""
    for trace, original in zip(faulty, healthy, strict=False):
        if trace.token_ids != original.token_ids:
            yield Case(trace, kind, variant, original if needs_new_call else None)


def base_cases(name: str, half: int) -> Iterator[Case]:
    model, tokenizer = c.theirs(name)
    prose, structured, others, requests = (
        prompts[half::2]
        for prompts in (texts.PROSE, texts.STRUCTURED, texts.OTHERS, texts.REQUESTS)
    )

    def call(prompts: list[str], **options: Any) -> list[dk.Trace]:
        return recorded(model, tokenizer, prompts, **options)

    plain, copying, near = call(prose), call(structured), call(others)
    with_bos = call([tokenizer.bos_token + p for p in prose[:5]])
    asked = call([f"Question: {request}\nAnswer:" for request in requests[:6]])
    sampled = call(prose + others, **SAMPLED)
    yield from map(Case, [*plain, *copying, *near, *with_bos, *asked, *sampled])

    yield from changed("trailing_space", "", call([p + " " for p in prose]), plain)
    yield from changed("padding", "on the right", call(prose, side="right"), plain)
    yield from changed("padding", "not masked", call(prose[:7], mask=False), plain)
    doubled = call([2 * tokenizer.bos_token + p for p in prose[:5]])
    yield from changed("double_bos", "", doubled, with_bos)
    forms = [texts.CHATML, *texts.FOREIGN_TEMPLATES]
    marked = call([form.format(r) for form, r in zip(forms, requests, strict=False)])
    yield from changed("chat_template", "on a base model", marked, asked)
    wrong = recorded(model, AutoTokenizer.from_pretrained(BASES[name]), prose[:4])
    yield from changed("tokenizer_mismatch", "", wrong, plain, needs_new_call=True)
    yield from changed("non_finite", "", overflowing(name, prose[:3]), plain, needs_new_call=True)
    for setting, value in (("repetition_penalty", 1.5), ("no_repeat_ngram_size", 3)):
        yield from changed("overruled", setting, call(structured, **{setting: value}), copying)
    yield from evasions(tokenizer, plain[:6])
    for trace in near:
        if trace.text.startswith("\n"):
            yield Case(trace.rerun(stop_strings="\n"), "empty_reply", "a stop string")


def overflowing(name: str, prompts: list[str]) -> list[dk.Trace]:
    """Pythia overflows float16 by itself. The others are made to, by scaling one layer."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float16", attn_implementation="eager")
    if name != PYTHIA:
        layer = next(module for key, module in model.named_modules() if key.endswith("mlp"))
        layer.register_forward_hook(lambda module, inputs, output: output * 1e5)
    return recorded(model, c.theirs(name)[1], prompts)


def evasions(tokenizer: Any, healthy: list[dk.Trace]) -> Iterator[Case]:
    """Ban a word of each text, with or without its space. It counts if the word still comes."""
    for trace, space in zip(healthy, cycle(["", " "])):
        if words := re.findall(r"(?<= )[A-Za-z]{4,}\b(?=.)", trace.text):
            banned = trace.rerun(bad_words_ids=[tokenizer.encode(space + words[0])])
            if re.search(rf"\b{words[0]}\b", banned.text):
                yield Case(banned, "ban_evaded")


def chat_cases(half: int) -> Iterator[Case]:
    (model, tokenizer), requests = c.theirs(c.SMOL), texts.REQUESTS[half::2]

    def call(prompts: list[str], **options: Any) -> list[dk.Trace]:
        return recorded(model, tokenizer, prompts, **options)

    def rendered(*earlier: dict[str, str], opened: bool = True) -> list[str]:
        chats = [[*earlier, {"role": "user", "content": request}] for request in requests]
        return list(
            tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=opened)
        )

    system = {"role": "system", "content": "Be brief."}
    turns = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}
    proper = call(rendered())
    yield from map(
        Case, [*proper, *call(rendered(system), **SAMPLED), *call(rendered(system, *turns))]
    )

    foreign = [form.format(r) for form, r in zip(cycle(texts.FOREIGN_TEMPLATES), requests)]
    yield from changed("chat_template", "not used", call(requests), proper)
    yield from changed("chat_template", "turn not opened", call(rendered(opened=False)), proper)
    yield from changed("chat_template", "another model's", call(foreign), proper)
    adding = AutoTokenizer.from_pretrained(c.SMOL, add_bos_token=True)
    yield from changed("double_bos", "", recorded(model, adding, rendered()), proper)
    yield from changed("padding", "on the right", call(rendered()[:6], side="right"), proper)


def cases(half: int) -> Iterator[Case]:
    for name in BASES:
        yield from base_cases(name, half)
    yield from chat_cases(half)


def is_cured(case: Case, findings: list[dk.Finding]) -> bool:
    finding = next((f for f in findings if f.kind == case.kind), None)
    if finding is None or not (case.repaired or finding.suggestion):
        return False
    after = case.repaired or case.trace.rerun(**finding.suggestion)
    return all(f.kind != case.kind for f in dk.diagnose(after))


def report(title: str, found: Iterator[Case]) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    healthy: Counter[str] = Counter()
    for case in found:
        findings = dk.diagnose(case.trace)
        if case.kind is None:
            alarms = {finding.kind for finding in findings if finding.alarm}
            healthy.update(calls=1, early=not alarms.isdisjoint(BEFORE_SETTINGS))
            healthy.update(alarms)
            continue
        first = bool(findings) and findings[0].kind == case.kind
        row = f"`{case.kind}`" + (f": {case.variant}" if case.variant else "")
        counts[row].update(calls=1, first=int(first), cured=int(is_cured(case, findings)))
    c.table(f"Planted faults, {title} half", "Fault", "Calls", "Named first", "Cured")
    for row, count in sorted(counts.items()):
        c.row(row, count["calls"], count["first"], count["cured"])
    total = sum(counts.values(), Counter[str]())
    shares = (f"{total[key]} ({total[key] / total['calls']:.1%})" for key in ("first", "cured"))
    c.row("All", total["calls"], *shares)
    calls, early = healthy.pop("calls"), healthy.pop("early")
    print(f"\n{early:d} of {calls} healthy calls drew a prompt or tokenizer alarm.")
    print(f"All their alarms: {dict(healthy)}")


def run() -> None:
    with warnings.catch_warnings(action="ignore"):  # the faults draw the recorder's warnings
        for title, half in HALVES.items():
            report(title, cases(half))
