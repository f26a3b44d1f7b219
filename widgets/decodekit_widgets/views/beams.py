"""Beam search: the ranked outcomes, above the lattice that led to them."""

import math

from markupsafe import Markup

from decodekit.results.step import Sequence
from decodekit.trace import Trace
from decodekit_widgets.views.chips import Chip, spell, surprise
from decodekit_widgets.views.lattice import arithmetic, draw_lattice, page_of, score_digits
from decodekit_widgets.views.markup import percent, render
from decodekit_widgets.views.ribbon import prompt_tail
from decodekit_widgets.views.scene import Focus, Scene, key_of

_OUTCOMES = 16


def beams(scene: Scene, focus: Focus, whole: bool = False) -> Markup:
    trace, ranked, places = scene.trace, _ranked(scene.trace), score_digits(scene.trace)
    listed = ranked if whole else ranked[:_OUTCOMES]
    return render(
        "outcomes",
        prompt=prompt_tail(trace),
        outcomes=[(s, _chips(trace, s, True), arithmetic(trace, s, places)) for s in listed],
        unlisted=len(ranked) - len(listed),
        greedy=scene.greedy and _greedy(ranked, scene.greedy),
        followed=scene.followed,
        unfollowed=scene.unfollowed,
        drawn=trace.settings.stochastic_beams,
        editable=scene.editable,
        has_sliders=scene.has_sliders,
    ) + draw_lattice(scene, range(len(trace.steps)) if whole else page_of(trace, focus))


def _ranked(trace: Trace) -> list[Sequence]:
    """The whole pool, however few were asked for. Until the end, the live beams lead."""
    last = trace.steps[-1]
    if any(s.is_finished for s in trace.sequences) and last.pool:
        return list(last.pool)
    live = [Sequence(c.prefix, "", c.sum, None) for c in last.beams if c.fate == "kept"]
    return [*live, *last.pool]


def _chips(trace: Trace, sequence: Sequence, selectable: bool) -> list[Chip]:
    chips, spelled = [], spell(trace.vocabulary, sequence.token_ids)
    for node, (text, part) in zip(sequence.prefix.path(), spelled, strict=True):
        prob, key = math.exp(node.raw_logprob), key_of(trace, node) if selectable else ""
        title = f"step {node.position - 1}: {percent(prob)}"
        chips.append(Chip(text, key, surprise(prob), title, part=part))
    return chips


def _greedy(ranked: list[Sequence], greedy: Trace) -> tuple[Sequence, list[Chip], int | None]:
    sequence = greedy.sequences[0]
    ranks = (i for i, s in enumerate(ranked, 1) if s.prefix == sequence.prefix)
    return sequence, _chips(greedy, sequence, False), next(ranks, None)
