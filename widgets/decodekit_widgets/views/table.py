"""The token × stage table of one step."""

from collections import Counter
from dataclasses import dataclass

import torch
from markupsafe import Markup

from decodekit.draw.multinomial import multinomial
from decodekit.results.distributions import Distribution, StageResult
from decodekit.search.sampling import draw
from decodekit.stages import stage_label
from decodekit.stages.base import REMOVED
from decodekit.tokens.vocabulary import Vocabulary
from decodekit_widgets.views.markup import number, render
from decodekit_widgets.views.scene import Focus, Selection

ROWS = 10
DRAWS = 1_000
_FOUND = 8


@dataclass(frozen=True)
class Row:
    token_id: int | None  # None for all the other tokens together
    label: str
    rank: int | None
    probs: list[float]  # raw, then after each stage
    removed_at: int | None = None  # the column from which it is struck through
    note: str = ""
    marks: str = ""
    count: int = 0


def table(selection: Selection, d: Distribution, focus: Focus, editable: bool) -> Markup:
    results, notes = _columns(d), _notes(selection, d)
    found = find_tokens(d.vocabulary, focus.find)
    ids = _listed(d, [*notes, *found])
    probs = torch.stack([result.probs[ids] for result in results], 1)  # [tokens, columns]
    alive = torch.stack([result.keep[ids] for result in results], 1).tolist()
    counts = _counts(selection, d) if focus.draws else Counter()
    rows = []
    for token_id, row, keeps in zip(ids, probs.tolist(), alive, strict=True):
        at = None if keeps[-1] else keeps.index(False)
        cut = "" if at is None else f"cut by {stage_label(results[at].name) if at else 'the model'}"
        note = ", ".join(filter(None, [notes.get(token_id), cut]))
        taken = token_id in notes and not note.startswith("pruned")
        marks = "dk-chosen " * taken + "dk-found" * (token_id in found)
        label, rank = d.vocabulary.label(token_id), d.rank(token_id)
        rows.append(Row(token_id, label, rank, row, at, note, marks, counts.pop(token_id, 0)))
    others = _others(d, ids, [sum(column) for column in zip(*alive, strict=True)], counts.total())
    return render(
        "table",
        selection=selection,
        columns=[(r.name, r.value_text, r.survivors) for r in results],
        rows=rows,
        others=others,
        unlisted=d.vocabulary.size - len(ids),
        longest=max(max(row.probs[0], row.probs[-1]) for row in rows) or 1.0,
        draws=DRAWS if focus.draws else 0,
        missing=focus.find if focus.find and not found else "",
        editable=editable,
    )


def find_tokens(vocabulary: Vocabulary, query: str) -> list[int]:
    """For each comma-separated item, the tokens that spell it, or else its first token."""
    found = []
    for item in filter(None, (part.strip() for part in query.split(","))) if query != "," else ",":
        text = item.replace("\\n", "\n").replace("↵", "\n").replace("·", " ")
        if text.startswith("#") and text[1:].isdecimal() and len(text) < 12:
            found += [i for i in [int(text[1:])] if i < vocabulary.size]
            continue
        heads = (vocabulary.find(text[:end]) for end in range(min(len(text), 32), 0, -1))
        found += next(filter(None, heads), [])
    return found[:_FOUND]


def _columns(d: Distribution) -> list[StageResult]:
    # Taking logarithms changes no probability.
    return [result for result in (d.raw, *d.stages) if result.name != "log_softmax"]


def _notes(selection: Selection, d: Distribution) -> dict[int, str]:
    """What became of the tokens that the step picked from this row."""
    step, settings = selection.step, (selection.plan or selection.step.plan).settings
    if step.beams:
        return {
            c.token_id: c.fate + (f" {number(c.margin or 0.0)}" if c.fate == "pruned" else "")
            for c in step.beams
            if c.parent == selection.row
            and not selection.plan  # new settings may bring other fates
        }
    if step.index < len(settings.forced_token_ids):
        return {settings.forced_token_ids[step.index]: "forced"}
    if selection.plan is None:
        return {selection.token_id: "chosen"}
    if not d.final.survivors:
        return {}
    sample = (step.samples[selection.row],)
    return {draw(d.final.scores[None], selection.plan.seed, sample, step.index)[0]: "chosen"}


def _listed(d: Distribution, required: list[int]) -> list[int]:
    """The required tokens, the final favourites and the best that was cut; then the likeliest."""
    raw, count = d.raw.scores, min(ROWS, d.vocabulary.size)
    favourites = d.final.scores.topk(min(3, d.final.survivors)).indices.tolist()
    best_cut = torch.where(d.final.keep, REMOVED, raw).max(0)
    cut = [int(best_cut.indices)] if best_cut.values > REMOVED else []
    ids = list(dict.fromkeys([*required, *favourites, *cut, *raw.topk(count).indices.tolist()]))
    return sorted(ids[: max(count, len(set(required)))], key=lambda i: (-float(raw[i]), i))


def _others(d: Distribution, ids: list[int], listed_alive: list[int], count: int) -> Row:
    results, index = _columns(d), torch.tensor(ids, device=d.probs.device)
    left = [result.survivors - n for result, n in zip(results, listed_alive, strict=True)]
    mass = [float(result.probs.index_fill(0, index, 0.0).sum()) for result in results]
    at = None if left[-1] else left.index(0)
    return Row(None, "", None, mass, at, f"{left[-1]:,} left", "dk-others", count)


def _counts(selection: Selection, d: Distribution) -> Counter[int]:
    if not d.final.survivors:
        return Counter()
    seed = (selection.plan or selection.step.plan).seed
    return Counter(multinomial(d.probs, DRAWS, replacement=True, seed=seed).tolist())
