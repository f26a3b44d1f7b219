"""Two settings, engines or models along the same tokens."""

from collections.abc import Callable

from markupsafe import Markup

from decodekit.analysis.compare import Comparison
from decodekit.config.options import OPTIONS
from decodekit.config.settings import PRESET
from decodekit.stages import STAGES, stage_label
from decodekit_widgets.views.chips import Chip, spell
from decodekit_widgets.views.markup import percent, render
from decodekit_widgets.views.ribbon import prompt_tail
from decodekit_widgets.views.scene import Focus, key_of
from decodekit_widgets.views.strip import Series, strip
from decodekit_widgets.views.table import ROWS, find_tokens

_ONLY = 14  # tokens named for each side


def versus(comparison: Comparison, editable: bool) -> Markup:
    a, steps, label = comparison.a, comparison.steps, _labeller(comparison)
    keys = [key_of(a, node) for node in a.sequences[0].prefix.path()[: len(steps)]]
    titles = [
        f"step {s.index}: {percent(s.divergence)} apart; B picks {label(s.pick_b)}" for s in steps
    ]
    spelled = spell(a.vocabulary, a.token_ids)
    top = max((s.divergence for s in steps), default=0.0)
    chips = [
        Chip(text, key, s.divergence / max(top, 0.25), title, _marks(comparison, s.index), part)
        for s, key, title, (text, part) in zip(steps, keys, titles, spelled, strict=False)
    ]
    alone = [s.only_a + s.only_b for s in steps]
    most, flip = max(alone, default=0), comparison.first_flip
    return render(
        "versus",
        prompt=prompt_tail(a),
        items=chips,
        differences=_differences(comparison),
        flip=None if flip is None else steps[flip],
        flip_key="" if flip is None else keys[flip],
        label=label,
        notes=comparison.notes,
        editable=editable,
        strip=strip(
            keys,
            titles,
            Series(
                "divergence", f"up to {percent(top)}", [s.divergence / (top or 1) for s in steps]
            ),
            Series(
                "tokens that only one side keeps",
                f"up to {most:,}",
                [n / (most or 1) for n in alone],
            ),
        ),
    )


def versus_step(comparison: Comparison, focus: Focus) -> Markup:
    step = comparison.steps[min(focus.step, len(comparison.steps) - 1)]
    sides, vocabulary = comparison.distributions(step.index), comparison.a.vocabulary
    picks = [i for i in (step.token_id, step.pick_a, step.pick_b) if i is not None]
    required = picks + find_tokens(vocabulary, focus.find)
    larger, raw = sides[0].probs.maximum(sides[1].probs), sides[0].raw.probs
    # Tokens that both sides removed fill any spare rows, in the model's order.
    likely = larger.where(larger > 0, raw - 1).topk(min(ROWS, vocabulary.size)).indices.tolist()
    ids = list(dict.fromkeys([*required, *likely]))[: max(ROWS, len(set(required)))]
    rows = [
        (i, [(float(d.probs[i]), stage_label(d.removed_by(i) or "")) for d in sides])
        for i in sorted(ids, key=lambda i: -float(raw[i]))
    ]
    only = [[int(i) for i in side[:_ONLY]] for side in comparison.only(step.index)]
    return render(
        "versus_step",
        step=step,
        rows=rows,
        longest=float(larger.max()) or 1.0,
        survivors=[d.final.survivors for d in sides],
        only=zip("AB", (step.only_a, step.only_b), only, strict=True),
        label=vocabulary.label,
    )


def _labeller(comparison: Comparison) -> Callable[[int | None], str]:
    return lambda i: "nothing" if i is None else comparison.a.vocabulary.label(i)


def _marks(comparison: Comparison, index: int) -> str:
    step = comparison.steps[index]
    if index == comparison.first_flip:
        return "dk-change"
    return "dk-flip" if step.pick_b != step.pick_a else ""


def _differences(comparison: Comparison) -> list[tuple[str, object, object]]:
    a, b = comparison.a.settings, comparison.settings_b
    # A preset's options, such as its penalty window, matter only through its stages.
    names = [n for n in OPTIONS if n in STAGES or PRESET not in (a.origin(n), b.origin(n))]
    pairs = [
        ("model", comparison.a.model_name, comparison.name_b),
        ("preset", a.preset or "none", b.preset or "none"),
        ("sampling", a.sampling, b.sampling),
        *((name, getattr(a, name), getattr(b, name)) for name in names if name != "do_sample"),
    ]
    return [(name, left, right) for name, left, right in pairs if left != right]
