"""The token × stage table of one step."""

import math
from collections import Counter
from dataclasses import dataclass

import torch
from markupsafe import Markup

from decodekit.checks.wording import figure
from decodekit.draw.multinomial import multinomial
from decodekit.results.distributions import UNKNOWN, Distribution
from decodekit.results.stage_result import StageResult
from decodekit.search.sampling import draw
from decodekit.stages import stage_label
from decodekit.stages.base import REMOVED
from decodekit.stages.constraints import Constraint
from decodekit_widgets.views.find import matching_tokens
from decodekit_widgets.views.labels import in_words
from decodekit_widgets.views.markup import digits, largest, number, percent, render
from decodekit_widgets.views.scene import Focus, Scene, Selection

ROWS = 10
DRAWS = 1_000


@dataclass(frozen=True)
class TableRow:
    token_id: int | None  # None for all the other tokens together
    label: str
    rank: int | None
    probs: list[float]  # raw, then after each stage; NaN where unknown
    removed_at: int | None = None  # the column from which it is struck through
    note: str = ""
    marks: str = ""
    count: int = 0


def table(scene: Scene, selection: Selection, d: Distribution, focus: Focus) -> Markup:
    results, notes = _columns(d), _notes(selection, d)
    if scene.tree and not selection.plan:  # nothing is drawn in a tree
        notes = {selection.token_id: "this box" if focus.zoom else "likeliest"}
    found, remarks = matching_tokens(d.vocabulary, focus.find)
    ids = _listed(d, [*notes, *found])
    probs = torch.stack([result.probs[ids] for result in results], 1)  # [tokens, columns]
    gone = torch.stack([~(r.keep[ids] | r.unknown[ids]) for r in results], 1).tolist()
    for name in (result.name for result in results if isinstance(result.stage, Constraint)):
        removed_share = percent(d.removed_mass(name))
        remarks.append(in_words(f"Here, {name} removed {removed_share} of the probability."))
    drawable = not d.probs.isnan().any()
    if focus.draws and not drawable:
        remarks.append("Some final probabilities are unknown, so nothing can be drawn.")
    counts = _counts(selection, d) if focus.draws and drawable else Counter()
    rows = []
    for token_id, row, removed in zip(ids, probs.tolist(), gone, strict=True):
        at, cut = removed.index(True) if removed[-1] else None, cut_by(d, token_id)
        fate = "fate unknown" if d.final.unknown[token_id] else cut and f"cut by {cut}"
        note = ", ".join(filter(None, [notes.get(token_id), fate]))
        taken = token_id in notes and not note.startswith(("pruned", "followed"))
        marks = "dk-chosen " * taken + "dk-found" * (token_id in found)
        label, rank = d.vocabulary.label(token_id), d.rank(token_id)
        rows.append(TableRow(token_id, label, rank, row, at, note, marks, counts.pop(token_id, 0)))
    return render(
        "table",
        columns=[(r.name, r.value_text, r.survivors) for r in results],
        rows=rows,
        others=_others(d, ids, counts.total()),
        unlisted=d.vocabulary.size - len(ids),
        longest=largest(p for row in rows for p in (row.probs[0], row.probs[-1])) or 1.0,
        draws=DRAWS if focus.draws and drawable else 0,
        remarks=remarks,
        editable=scene.editable,
        knows_vocabulary=scene.trace.has_vocabulary,
    )


def cut_by(d: Distribution, token_id: int) -> str:
    """What removed a token, in words. Nothing if it is kept, or may be."""
    cause = d.removed_by(token_id)
    if cause is None or cause == UNKNOWN:
        return ""
    return "the model" if cause == "model" else " or ".join(map(stage_label, cause.split(" or ")))


def _columns(d: Distribution) -> list[StageResult]:
    # Taking logarithms changes no probability.
    return [result for result in (d.raw, *d.stages) if result.name != "log_softmax"]


def _notes(selection: Selection, d: Distribution) -> dict[int, str]:
    """What became of the tokens that the step picked from this row."""
    step, settings = selection.step, (selection.plan or selection.step.plan).settings
    if step.beams and selection.plan:
        return {}  # new settings may bring other fates
    if step.beams:
        notes = {selection.token_id: "followed"}
        for c in (c for c in step.beams if c.parent == selection.row):
            margin = c.margin or 0.0
            short = f" {number(margin, digits([margin, 0], 2))}" if c.fate == "pruned" else ""
            notes[c.token_id] = c.fate + short
        return notes
    if step.index < len(settings.forced_token_ids):
        return {settings.forced_token_ids[step.index]: "forced"}
    if selection.plan is None:
        return {selection.token_id: "chosen"}
    if not d.final.survivors or d.final.scores.isnan().any():
        return {}
    sample = (step.samples[selection.row],)
    return {draw(d.final.scores[None], selection.plan.seed, sample, step.index)[0]: "chosen"}


def _listed(d: Distribution, required: list[int]) -> list[int]:
    """The required tokens, the final favourites and the best that was cut; then the likeliest."""
    raw, count = d.raw.scores.nan_to_num(REMOVED, neginf=REMOVED), min(ROWS, d.vocabulary.size)
    favourites = [i for i in d.final.best(3) if d.final.keep[i]]
    best_cut = torch.where(d.final.keep | d.final.unknown, REMOVED, raw).max(0)
    cut = [int(best_cut.indices)] if best_cut.values > REMOVED else []
    ids = list(dict.fromkeys([*required, *favourites, *cut, *d.raw.best(count)]))
    return sorted(ids[: max(count, len(set(required)))], key=lambda i: (-float(raw[i]), i))


def _others(d: Distribution, ids: list[int], count: int) -> TableRow:
    index, mass = torch.tensor(ids, device=d.probs.device), []
    left: list[int | None] = []
    for result in _columns(d):
        if result.survivors is None or result.unknown[index].any():
            left.append(None)
        else:
            left.append(result.survivors - int(result.keep[index].sum()))
        rest = float(result.probs.index_fill(0, index, 0.0).sum())
        # Tokens that are unknown one by one may still have a known total.
        mass.append(
            1 - float(result.probs[index].cpu().double().sum()) if math.isnan(rest) else rest
        )
    at = left.index(0) if left[-1] == 0 else None
    return TableRow(None, "", None, mass, at, f"{figure(left[-1])} left", "dk-others", count)


def _counts(selection: Selection, d: Distribution) -> Counter[int]:
    if not d.final.survivors:
        return Counter()
    seed = (selection.plan or selection.step.plan).seed
    return Counter(multinomial(d.probs, DRAWS, replacement=True, seed=seed).tolist())
