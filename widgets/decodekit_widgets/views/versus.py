"""Two settings, engines or models along the same tokens."""

import math
from collections.abc import Callable
from typing import NamedTuple

from markupsafe import Markup

from decodekit.analysis.compare import ComparedStep, Comparison
from decodekit.config.options import OPTIONS
from decodekit.config.settings import PRESET
from decodekit.results.distributions import UNKNOWN, Distribution
from decodekit.stages import STAGES, stage_label
from decodekit_widgets.views.chips import Chip, readable, spell
from decodekit_widgets.views.find import matching_tokens
from decodekit_widgets.views.markup import digits, largest, percent, render
from decodekit_widgets.views.ribbon import first_change, other_text, prompt_tail
from decodekit_widgets.views.scene import Focus, key_of
from decodekit_widgets.views.strip import Series, strip
from decodekit_widgets.views.table import ROWS, cut_by

_ONLY = 14  # tokens named for each side
_UNLISTED = ("do_sample", "num_return_sequences")  # "sampling" stands for one; B has one text
_APART = "The share of the probability that A and B give to different tokens, after A's text."
_ALONE = "How many tokens one side could draw and the other could not."


class SideFigures(NamedTuple):
    """One token on one side."""

    raw: float
    final: float
    cut: str


def versus(comparison: Comparison, editable: bool) -> Markup:
    a, steps, label = comparison.a, comparison.steps, _labeller(comparison)
    keys = [key_of(a, node) for node in a.sequences[0].prefix.path()[: len(steps)]]
    titles = [
        f"step {s.index}: {percent(s.divergence)} apart; "
        + (f"B picks {label(s.pick_b)}" if s.known else "the picks are unknown")
        for s in steps
    ]
    spelled = spell(a.vocabulary, a.token_ids, readable)
    top = largest(s.divergence for s in steps)
    chips = [
        Chip(text, key, s.divergence / max(top, 0.25), title, _marks(comparison, s), part)
        for s, key, title, (text, part) in zip(steps, keys, titles, spelled, strict=False)
    ]
    alone = [
        math.nan if s.only_a is None or s.only_b is None else s.only_a + s.only_b for s in steps
    ]
    most, flip = largest(alone), comparison.first_flip
    raw, differences = [s.raw_divergence for s in steps], _differences(comparison)
    return render(
        "versus",
        prompt=prompt_tail(a),
        items=chips,
        text_b=_text_b(comparison),
        has_b=bool(comparison.b),
        differences=differences,
        shares_seed=all(name != "seed" for name, *_ in differences),
        orders=[_order(d) for d in comparison.distributions(0)] if steps else [],
        flip=None if flip is None else steps[flip],
        flip_key="" if flip is None else keys[flip],
        unknown_from=comparison.unknown_from,
        gap_digits=2 if flip is None else digits([0, steps[flip].gap, steps[flip].gap_b], 2),
        tie=comparison.rounding_tie,
        raw=largest(raw),
        raw_known=not any(map(math.isnan, raw)),
        label=label,
        notes=comparison.notes,
        cause=comparison.cause,
        evidence=comparison.evidence,
        editable=editable,
        strip=strip(
            keys,
            titles,
            Series("divergence", percent(top), [s.divergence / (top or 1) for s in steps], _APART),
            Series(
                "kept by one side only", f"{most:,.0f}", [n / (most or 1) for n in alone], _ALONE
            ),
        ),
    )


def versus_step(comparison: Comparison, focus: Focus) -> Markup:
    step = comparison.steps[min(focus.step, len(comparison.steps) - 1)]
    a, b = sides = comparison.distributions(step.index)
    vocabulary, found = a.vocabulary, matching_tokens(a.vocabulary, focus.find)
    required = [i for i in (step.token_id, step.pick_a, step.pick_b) if i is not None] + found.ids
    cells = {
        i: [SideFigures(float(d.raw.probs[i]), float(d.probs[i]), cut_by(d, i)) for d in sides]
        for i in (*required, *a.raw.best(ROWS), *a.final.best(ROWS), *b.final.best(ROWS))
    }
    larger = {i: largest(cell.final for cell in pair) for i, pair in cells.items()}
    raw = {i: largest([pair[0].raw]) for i, pair in cells.items()}
    # Tokens that both sides removed fill any spare rows, in the model's order.
    likely = sorted(cells, key=lambda i: (-larger[i], -raw[i]))
    ids = list(dict.fromkeys([*required, *likely]))[: max(ROWS, len(set(required)))]
    only_a, only_b = comparison.only(step.index)
    return render(
        "versus_step",
        step=step,
        rows=[(i, cells[i]) for i in sorted(ids, key=lambda i: -raw[i])],
        longest=max(larger.values()) or 1.0,
        survivors=[d.final.survivors for d in sides],
        only=[
            ("A", "B", step.only_a, _by_stage(b, only_a[:_ONLY])),
            ("B", "A", step.only_b, _by_stage(a, only_b[:_ONLY])),
        ],
        named=_ONLY,
        remarks=found.remarks,
        label=vocabulary.label,
    )


def _text_b(comparison: Comparison) -> list[Chip]:
    """Without a run of its own, B's text is known as far as its first flip."""
    a, flip = comparison.a, comparison.first_flip
    if b := comparison.b:
        return other_text(b.vocabulary, b.token_ids, first_change(a.token_ids, b.token_ids))
    if flip is None:
        return other_text(a.vocabulary, a.token_ids[: comparison.unknown_from], None)
    pick = comparison.steps[flip].pick_b
    return other_text(a.vocabulary, a.token_ids[:flip] + ([] if pick is None else [pick]), flip)


def _by_stage(other: Distribution, ids: list[int]) -> dict[str, list[int]]:
    """Tokens, under the stage that removed them on the other side."""
    groups: dict[str, list[int]] = {}
    for token_id in ids:
        groups.setdefault(cut_by(other, token_id) or UNKNOWN, []).append(token_id)
    return groups


def _order(d: Distribution) -> str:
    stages = (f"{stage_label(result.name)} {result.value_text}".strip() for result in d.stages)
    return " → ".join(stages) or "no stage"


def _labeller(comparison: Comparison) -> Callable[[int | None], str]:
    return lambda i: "nothing" if i is None else comparison.a.vocabulary.label(i)


def _marks(comparison: Comparison, step: ComparedStep) -> str:
    if step.index == comparison.first_flip:
        return "dk-change"
    return "dk-flip" if step.known and step.pick_b != step.pick_a else ""


def _differences(comparison: Comparison) -> list[tuple[str, object, object]]:
    a, b = comparison.a.settings, comparison.settings_b
    b = b.replace(seed=comparison.b.settings.seed) if comparison.b and b.sampling else b
    # A preset's options, such as its penalty window, matter only through its stages.
    names = [n for n in OPTIONS if n in STAGES or PRESET not in (a.origin(n), b.origin(n))]
    pairs = [
        ("model", comparison.a.model_name, comparison.name_b),
        ("preset", a.preset or "none", b.preset or "none"),
        ("sampling", a.sampling, b.sampling),
        *((name, getattr(a, name), getattr(b, name)) for name in names if name not in _UNLISTED),
    ]
    return [(name, left, right) for name, left, right in pairs if left != right]
