"""The sampled text, the text before it, and how open each step was."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from markupsafe import Markup

from decodekit.analysis.attribute import Effects
from decodekit.analysis.replay import is_foreign_draw
from decodekit.checks.wording import figure
from decodekit.results.step import TokenSummary
from decodekit.tokens.vocabulary import Vocabulary
from decodekit.trace import Trace
from decodekit_widgets.views.chips import (
    BY_PART,
    PIVOT,
    SHADES,
    Chip,
    effect_heat,
    heat,
    one_line,
    readable,
    spell,
)
from decodekit_widgets.views.markup import largest, number, percent, render
from decodekit_widgets.views.scene import Focus, Scene, key_of
from decodekit_widgets.views.strip import Series, strip

_PROMPT_TAIL = 120  # characters
_LISTED_SAMPLES = 64
_BEFORE_CHANGE = 5  # tokens of the old text
_ENTROPY = (
    "How unsure the model was at each step. 0 nats is certain, 0.7 is like a choice between 2 "
    "equal tokens, and 4.6 between 100."
)
_LEFT = "How many tokens could still be drawn after your filters, on a logarithmic scale."


def ribbon(scene: Scene, focus: Focus, every_sample: bool = False) -> Markup:
    trace = scene.trace
    sample = scene.sample(focus)
    old = list(scene.previous[sample].output()) if scene.previous[sample:] else []
    change = first_change(trace.sequences[sample].token_ids, old)
    listed = len(trace.sequences) if every_sample else _LISTED_SAMPLES
    lines = [
        {
            "sequence": sequence,
            "key": key_of(trace, sequence.prefix.path()[0]),
            "chips": (every_sample or i == sample) and _chips(scene, i, focus, change),
        }
        for i, sequence in enumerate(trace.sequences[:listed])
    ]
    shared = min(len(old), len(trace.sequences[sample].token_ids)) if change is None else change
    before_from = max(shared - _BEFORE_CHANGE, 0)
    engine = "another engine" if trace.is_secondhand else trace.engine  # a reply names only an API
    return render(
        "ribbon",
        prompt=prompt_tail(trace),
        lines=lines,
        unlisted=len(trace.sequences) - len(lines),
        shading=SHADES[focus.shade][1],
        before=other_text(trace.vocabulary, old, change)[before_from:],
        before_from=before_from,
        same=old == trace.sequences[sample].token_ids,
        editable=scene.editable,
        is_forked=bool(trace.settings.forced_token_ids),
        has_sliders=scene.has_sliders,
        drawn_by=is_foreign_draw(trace) and engine,
        running=not scene.ended,
    )


def prompt_text(trace: Trace) -> str:
    return trace.vocabulary.spell(trace.prompt_ids).decode(errors="replace")


def prompt_tail(trace: Trace) -> str:
    """The words that lead into the output, on one line. An arrow follows what is answered."""
    prompt, tail = trace.prompt, trace.prompt_ids[-_PROMPT_TAIL:]
    last = prompt.given[-1] if prompt.given else None
    if isinstance(last, Mapping) and isinstance(last.get("content"), str):
        text, is_answered = last["content"], last["role"] != "assistant"
    else:
        text, is_answered = trace.vocabulary.spell(tail).decode(errors="replace"), prompt.source
        text = "…" * (len(tail) < len(trace.prompt_ids)) + text
    text = "…" * (len(text) > _PROMPT_TAIL) + one_line(text[-_PROMPT_TAIL:])
    return text + " ⇒ " * bool(is_answered)


def first_change(ids: Sequence[int], other: Sequence[int]) -> int | None:
    """None if one text only goes on where the other ends."""
    pairs = enumerate(zip(ids, other, strict=False))
    return next((step for step, (one, another) in pairs if one != another), None)


def other_text(vocabulary: Vocabulary, ids: Sequence[int], change: int | None) -> list[Chip]:
    """A text to set against the one on show, from which it parts at step `change`."""
    shared = len(ids) if change is None else change
    return [
        Chip(text, part=part, marks="dk-shared" if t < shared else "dk-change" * (t == shared))
        for t, (text, part) in enumerate(spell(vocabulary, ids, readable))
    ]


def _chips(scene: Scene, sample: int, focus: Focus, change: int | None) -> list[Chip]:
    trace = scene.trace
    sequence, forced = trace.sequences[sample], len(trace.settings.forced_token_ids)
    spelled = spell(trace.vocabulary, sequence.token_ids, readable)
    shades = _shades(scene, replace(focus, sample=sample))
    tokens = zip(sequence.prefix.path(), trace.summaries(sample), spelled, shades, strict=True)
    return [
        Chip(
            text,
            key_of(trace, node),
            shade,
            _describe(t, summary) + more,
            "dk-change " * (t == change) + "dk-forced" * (t == forced - 1),
            part,
        )
        for t, (node, summary, (text, part), (shade, more)) in enumerate(tokens)
    ]


def _shades(scene: Scene, focus: Focus) -> list[tuple[float, str]]:
    """Each token's heat, and what that adds to its tooltip."""
    ids, effects = scene.trace.sequences[focus.sample].token_ids, scene.effects(focus)
    if focus.shade == PIVOT:
        shifts = scene.pivots.get(tuple(ids), [math.nan] * len(ids))
        return [(abs(shift), f", outcome {number(shift, sign='+')}") for shift in shifts]
    if focus.shade not in BY_PART:
        return [(heat(summary, focus.shade), "") for summary in scene.trace.summaries(focus.sample)]
    if not (isinstance(effects, Effects) and effects.parts):
        return [(math.nan, "")] * len(ids)
    most = effects.by_step.nan_to_num(0).amax(0).tolist()
    return [(effect_heat(nats), f", loses up to {number(nats)} nats") for nats in most]


def _describe(step: int, s: TokenSummary) -> str:
    return (
        f"step {step}: {percent(s.raw_prob)} from the model, {percent(s.prob)} after the settings; "
        f"rank {figure(s.rank)}, entropy {number(s.entropy)}, {figure(s.survivors)} left"
    )


def openness(scene: Scene, sample: int) -> Markup:
    trace, summaries = scene.trace, scene.trace.summaries(sample)
    entropies = [s.entropy for s in summaries]
    left = [math.nan if s.survivors is None else max(s.survivors, 1) for s in summaries]
    top, most = largest(entropies), largest(left)
    return strip(
        [key_of(trace, node) for node in trace.sequences[sample].prefix.path()],
        [_describe(t, s) for t, s in enumerate(summaries)],
        Series("uncertainty", f"{top:.1f} nats", [e / (top or 1) for e in entropies], _ENTROPY),
        Series("tokens left", f"{most:,.0f}", [math.log(n, max(most, 2)) for n in left], _LEFT),
        # A running text grows into its final width.
        slots=len(summaries) if scene.ended else min(trace.plan.max_steps, 256),
    )
