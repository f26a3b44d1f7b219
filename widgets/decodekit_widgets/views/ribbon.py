"""The sampled text, the text before it, and how open each step was."""

import math

from markupsafe import Markup

from decodekit.analysis.replay import is_foreign_draw
from decodekit.checks.wording import figure
from decodekit.results.step import TokenSummary
from decodekit.trace import Trace
from decodekit_widgets.views.chips import PIVOT, Chip, heat, spell
from decodekit_widgets.views.markup import largest, number, percent, render
from decodekit_widgets.views.scene import Focus, Scene, key_of
from decodekit_widgets.views.strip import Series, strip

_PROMPT_TAIL = 120  # characters
_LISTED_SAMPLES = 64


def ribbon(scene: Scene, focus: Focus, every_sample: bool = False) -> Markup:
    trace = scene.trace
    sample = scene.sample(focus)
    old = list(scene.previous[sample].output()) if scene.previous[sample:] else []
    pairs = zip(trace.sequences[sample].token_ids, old, strict=False)
    change = next((t for t, (new, was) in enumerate(pairs) if new != was), None)
    listed = len(trace.sequences) if every_sample else _LISTED_SAMPLES
    lines = [
        {
            "sequence": sequence,
            "key": key_of(trace, sequence.prefix.path()[0]),
            "chips": (every_sample or i == sample) and _chips(scene, i, focus.shade, change),
        }
        for i, sequence in enumerate(trace.sequences[:listed])
    ]
    before = [
        Chip(text, part=part, marks=_relative(t, change))
        for t, (text, part) in enumerate(spell(trace.vocabulary, old))
    ]
    return render(
        "ribbon",
        prompt=prompt_tail(trace),
        lines=lines,
        unlisted=len(trace.sequences) - len(lines),
        before=before,
        same=old == trace.sequences[sample].token_ids,
        editable=scene.editable,
        drawn_by=is_foreign_draw(trace) and trace.engine,
        running=not scene.ended,
    )


def prompt_text(trace: Trace) -> str:
    return trace.vocabulary.spell(trace.prompt_ids).decode(errors="replace")


def prompt_tail(trace: Trace) -> str:
    ids = trace.prompt_ids
    text = trace.vocabulary.spell(ids[-_PROMPT_TAIL:]).decode(errors="replace")
    cut = len(text) > _PROMPT_TAIL or len(ids) > _PROMPT_TAIL
    text = text[-_PROMPT_TAIL:].replace("\n", "↵")
    return f"{'…' if cut else ''}{text}{' ⇒' if trace.prompt.source else ''}"


def _relative(step: int, change: int | None) -> str:
    return "dk-shared" if change is None or step < change else "dk-change" * (step == change)


def _chips(scene: Scene, sample: int, shade: str, change: int | None) -> list[Chip]:
    trace = scene.trace
    sequence, forced = trace.sequences[sample], len(trace.settings.forced_token_ids)
    spelled = spell(trace.vocabulary, sequence.token_ids)
    shifts = scene.pivots.get(tuple(sequence.token_ids), [math.nan] * len(spelled))
    tokens = zip(sequence.prefix.path(), trace.summaries(sample), spelled, strict=True)
    return [
        Chip(
            text,
            key_of(trace, node),
            abs(shifts[t]) if shade == PIVOT else heat(summary, shade),
            _describe(t, summary) + f", outcome {number(shifts[t], sign='+')}" * (shade == PIVOT),
            "dk-change " * (t == change) + "dk-forced" * (t == forced - 1),
            part,
        )
        for t, (node, summary, (text, part)) in enumerate(tokens)
    ]


def _describe(step: int, s: TokenSummary) -> str:
    return (
        f"step {step}: {percent(s.raw_prob)} → {percent(s.prob)}, rank {figure(s.rank)}, "
        f"entropy {number(s.entropy)}, {figure(s.survivors)} left"
    )


def openness(scene: Scene, sample: int) -> Markup:
    trace, summaries = scene.trace, scene.trace.summaries(sample)
    entropies = [s.entropy for s in summaries]
    left = [math.nan if s.survivors is None else max(s.survivors, 1) for s in summaries]
    top, most = largest(entropies), largest(left)
    return strip(
        [key_of(trace, node) for node in trace.sequences[sample].prefix.path()],
        [_describe(t, s) for t, s in enumerate(summaries)],
        Series("entropy", f"{top:.1f} nats", [e / (top or 1) for e in entropies]),
        Series("survivors", f"{most:,.0f}", [math.log(n, max(most, 2)) for n in left]),
        # A running text grows into its final width.
        slots=len(summaries) if scene.ended else min(trace.plan.max_steps, 256),
    )
