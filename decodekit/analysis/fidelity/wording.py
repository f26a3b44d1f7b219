"""A report's figures, its worst step and its caveats, as text."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from decodekit.analysis.fidelity.cases import LeftOut, Sides
from decodekit.analysis.fidelity.scoring import ScoredText
from decodekit.analysis.findings.symptoms import text_of
from decodekit.checks.wording import listing, number, percent, plural, shortened
from decodekit.tokens.prefix import Prompt


def figure_text(name: str, value: float) -> str:
    if name in ("top1", "changed"):
        return percent(value, aligned=True)
    return number(value, ".4f" if name == "perplexity_ratio" and value < 100 else ".3g")


def prompt_text(given: Any) -> str:
    """Of a chat, the last message."""
    return text_of(given[-1]) if Prompt((), given=given).is_chat else str(given)


def worst_step(row: Any, given: Any, bound: str) -> str:
    """`row` is from `ModelReport.worst`."""
    after = f", after {row.after!r}" * bool(row.after)
    sentence = (
        f"The worst is step {row.step} of prompt {row.prompt!r} "
        f"({shortened(prompt_text(given), 60)!r}){after}, with a KL of {bound}"
        f"{number(row.kl, '.3g')}."
    )
    if row.top_reference is None:
        return sentence
    sentence += f" The reference gives “{row.top_reference}” {percent(row.prob_reference)}"
    if not math.isnan(row.prob_candidate):
        sentence += f", and the candidate {percent(row.prob_candidate)}"
    prefers = row.top_candidate not in (None, row.top_reference)
    return f"{sentence}." + f" The candidate prefers “{row.top_candidate}”." * prefers


def caveats(sides: Sides, texts: Sequence[ScoredText]) -> list[str]:
    notes = []
    if any(text.is_bound for text in texts):
        notes.append("One side lists only its top tokens, so the KL is a lower bound.")
    if others := [(text.label, text.prompt_counts) for text in texts if text.prompt_counts]:
        label, (count, other_count) = others[0]
        who = "The candidate" if sides.logged is None else "The model"
        example = (
            f"Prompt {label!r} has {plural(count, 'token')}, and {other_count:,} "
            "there, as with another chat template, BOS or tokenizer"
            if other_count
            else f"It cannot encode prompt {label!r}"
        )
        notes.append(
            f"{who} would read {plural(len(others), 'prompt')} as other tokens. {example}. Both "
            "sides were given the same tokens, so this is not in the figures."
        )
    for why, count in Counter(text.cut_by for text in texts if text.cut_by).items():
        notes.append(f"{plural(count, 'text')} could be followed only until {why}.")
    if sides.logged is None:
        own, other = (
            m.vocabulary.conventions(m.generation_config).model_eos_ids for m in sides.models
        )
        if lost := [i for i in own if i not in other]:
            ends = listing([f"“{sides.models[0].vocabulary.label(i)}”" for i in lost])
            notes.append(f"The candidate does not end a text at {ends}. No figure shows that.")
    if sides.logged is sides.candidate:
        notes.append("The texts are the candidate's own, which favours it in perplexity_ratio.")
    return notes


def left_out_notes(left_out: Sequence[LeftOut]) -> list[str]:
    places: dict[str, list[int]] = {}
    for place, reason in sorted(left_out):
        places.setdefault(reason, []).append(place)
    return [
        f"{plural(len(found), 'prompt')} left out, the first being number {found[0]:,}: {reason}."
        for reason, found in places.items()
    ]
