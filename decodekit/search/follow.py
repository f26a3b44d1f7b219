"""Follow a wanted continuation through a beam search, and say what became of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from decodekit.models.prompts import encode_continuation
from decodekit.results.trace_data import TraceData
from decodekit.tokens.prefix import Prefix


@dataclass(frozen=True)
class Followed:
    token_ids: list[int]
    verdict: str  # "won", "search error", "model prefers winner", "removed" or "unknown"
    message: str
    pruned_at: int | None = None
    margin: float | None = None  # its sum minus the survival line at that step
    removed_by: str | None = None
    completion: str | None = None  # the best text found that starts with the wanted one
    score: float | None = None  # the completion's, comparable with `winner_score`
    winner_score: float | None = None

    @property
    def search_error(self) -> bool:
        return self.verdict == "search error"

    def __str__(self) -> str:
        return self.message


def follow(trace: TraceData, wanted: Any, complete: Callable[[list[int]], TraceData]) -> Followed:
    """`complete` searches again from given tokens, so that finished texts are compared."""
    if not trace.settings.ranks_beams:
        raise ValueError("follow needs a beam search ranked by score. For others, use dk.score.")
    ids = encode_continuation(trace.vocabulary, trace.prompt, wanted)
    if len(ids) > trace.plan.max_steps:
        raise ValueError(f"The text has {len(ids)} tokens; the run allowed {trace.plan.max_steps}.")
    forced = list(trace.settings.forced_token_ids)
    if ids[: len(forced)] != forced[: len(ids)]:
        message = "It cannot occur: this run was forced to start with other tokens."
        return Followed(ids, "removed", message, removed_by="forced_token_ids")
    winner = trace.sequences[0]
    if winner.token_ids[: len(ids)] == ids:
        message = "The winning beam starts with this text."
        return Followed(ids, "won", message, None, None, None, winner.text, *[winner.score] * 2)

    found = replace(_trail(trace, ids), winner_score=winner.score)
    if found.removed_by:
        return found
    if trace.model is None:
        return replace(found, message=f"{found.message} Scoring the rest needs the model.")
    other = complete(ids)
    best = other.sequences[0]
    for step, summary in enumerate(other.summaries()[: len(ids)]):
        if summary.removed_by:
            message = f"{found.message} No width would help: {_removal(summary.removed_by, step)}"
            return replace(found, verdict="removed", message=message, removed_by=summary.removed_by)
    better = best.score > winner.score
    message = (
        f"{found.message} Completed, it scores {best.score:.3f} against the winner's "
        f"{winner.score:.3f}: {'a search error' if better else 'the model prefers the winner'}."
    )
    verdict = "search error" if better else "model prefers winner"
    return replace(found, verdict=verdict, message=message, completion=best.text, score=best.score)


def _trail(trace: TraceData, ids: list[int]) -> Followed:
    """Where the recorded search let go of the text."""
    prefix = Prefix.root(trace.prompt)
    for step, token_id in zip(trace.steps, ids, strict=False):
        row, prefix = step.prefixes.index(prefix), prefix.extend(token_id)
        candidate = next((c for c in step.candidates if c.prefix == prefix), None)
        if candidate and candidate.fate == "kept":
            continue
        if candidate and candidate.fate == "finished":
            return Followed(ids, "unknown", f"It finished at step {step.index}.")
        d = step.distribution(row)
        if stage := d.removed_by(token_id):
            message = f"It cannot occur: {_removal(stage, step.index)}"
            return Followed(ids, "removed", message, step.index, removed_by=stage)
        total = step.prefixes[row].total + float(d.final.scores[token_id])
        ends = token_id in trace.settings.eos_token_id  # an ending has a line of its own
        line = step.candidates[: trace.settings.num_beams][-1].sum if ends else step.line
        margin = (candidate.margin or 0.0) if candidate else total - (line or 0.0)
        how = f"{-margin:.3f} below the survival line" if margin <= 0 else "by not being drawn"
        message = f"Pruned at step {step.index} on “{trace.vocabulary.label(token_id)}”, {how}."
        return Followed(ids, "unknown", message, step.index, margin)
    if len(ids) > len(trace.steps):
        return Followed(ids, "unknown", "It was still alive when the search stopped early.")
    return Followed(ids, "unknown", "It survived as far as it goes, but another beam won.")


def _removal(stage: str, step: int) -> str:
    return f"{stage} removes its token at step {step}."
