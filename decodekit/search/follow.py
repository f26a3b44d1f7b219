"""Follow a wanted continuation through a beam search, and say what became of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from decodekit.checks.wording import shortened
from decodekit.models.prompts import encode_continuation
from decodekit.results.distributions import UNKNOWN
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
    winner: str | None = None  # its text

    @property
    def search_error(self) -> bool:
        return self.verdict == "search error"

    def __str__(self) -> str:
        return self.message


Complete = Callable[[list[int]], TraceData]  # searches again, from given tokens


def follow(trace: TraceData, wanted: Any, ends: bool, complete: Complete) -> Followed:
    if not trace.settings.ranks_beams:
        raise ValueError("follow needs a beam search ranked by score. For others, use dk.score.")
    ids, eos = (
        encode_continuation(trace.vocabulary, trace.prompt, wanted),
        trace.settings.eos_token_id,
    )
    endings: list[list[int]] = [[]]
    if ends and ids[-1] not in eos and len(ids) < trace.plan.max_steps:
        if not eos:
            raise ValueError("This run has no eos_token_id, so a text cannot end before the limit.")
        endings = [[token_id] for token_id in eos]
    found = max(
        (_follow(trace, ids + ending, complete) for ending in endings),
        key=lambda f: (f.verdict == "won", f.verdict != "removed", f.score or 0.0),
    )
    sentences, winner = [found.message], trace.text
    if found.verdict != "won":
        sentences.append(f"The winner is “{shortened(winner)}”.")
    if found.verdict != "won" and isinstance(wanted, str):
        tokens = shortened("|".join(map(trace.vocabulary.label, found.token_ids)))
        sentences.append(f"The text was read as {tokens}; other tokens can spell it too.")
        if winner[:1] == " " and wanted[0].isalnum() and not trace.prompt.source:
            sentences.append("It lacks the leading space that the winner has.")
    if trace.vocabulary.unknown_id in set(ids) - set(eos):
        sentences.append("It holds the unknown token, which stands for any text that has none.")
    return replace(found, message=" ".join(sentences), winner=winner)


def _follow(trace: TraceData, ids: list[int], complete: Complete) -> Followed:
    """Finished texts are compared, so the wanted one is completed by a search of its own."""
    if len(ids) > trace.plan.max_steps:
        raise ValueError(f"The text has {len(ids)} tokens; the run allowed {trace.plan.max_steps}.")
    forced = list(trace.settings.forced_token_ids)
    if ids[: len(forced)] != forced[: len(ids)]:
        message = "It cannot occur: this run was forced to start with other tokens."
        return Followed(ids, "removed", message, removed_by="forced_token_ids")
    winner = trace.sequences[0]
    if winner.token_ids[: len(ids)] == ids:
        message = "The winning beam starts with this text."
        won = Followed(ids, "won", message, completion=winner.text, score=winner.score)
        return replace(won, winner_score=winner.score)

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
        if (stage := d.removed_by(token_id)) and stage != UNKNOWN:
            message = f"It cannot occur: {_removal(stage, step.index)}"
            return Followed(ids, "removed", message, step.index, removed_by=stage)
        total = step.prefixes[row].total + float(d.final.scores[token_id])
        ends = token_id in trace.settings.eos_token_id  # an ending has a line of its own
        line = step.candidates[: trace.settings.num_beams][-1].sum if ends else step.line
        margin = (candidate.margin or 0.0) if candidate else total - (line or 0.0)
        how = f"{-margin:.3f} below the survival line" if margin <= 0 else "by not being drawn"
        if math.isnan(margin):
            how = "by a margin that its top logits do not show"
        message = f"Pruned at step {step.index} on “{trace.vocabulary.label(token_id)}”, {how}."
        return Followed(ids, "unknown", message, step.index, None if math.isnan(margin) else margin)
    if len(ids) > len(trace.steps):
        return Followed(ids, "unknown", "It was still alive when the search stopped early.")
    return Followed(ids, "unknown", "It survived as far as it goes, but another beam won.")


def _removal(stage: str, step: int) -> str:
    return f"{stage} removes its token at step {step}."
