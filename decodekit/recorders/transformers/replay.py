"""One prompt's run, which takes transformers' picks and checks our stages against its scores."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodekit.checks.wording import shortened
from decodekit.config.plan import Plan
from decodekit.loop import Run
from decodekit.recorders.transformers.arguments import BatchSlot
from decodekit.recorders.transformers.beams import RecordedBeams
from decodekit.results.distributions import check_scores
from decodekit.results.drafts import DraftRound
from decodekit.results.row import whole_rows
from decodekit.results.step import Sequence
from decodekit.search.base import Pick
from decodekit.stages.base import REMOVED
from decodekit.stages.own.custom import Custom
from decodekit.tokens.prefix import Prefix
from decodekit.trace import Trace

_NOISE = 1e-4  # of probability mass: float32 sums can put a filter's cut one tail token away


@dataclass(frozen=True)
class Observed:
    """One step of the whole batch. Token lists leave out the prompt."""

    rows: list[list[int]]
    logits: Tensor  # [rows, vocabulary]
    scores: list[Tensor]  # the same shape: before any processor, and then after each
    extended: list[list[int]]  # each row with its new token or, in beam search, every candidate
    stops: list[bool]  # one for each of `extended`


class Replay(Run):
    def __init__(
        self, slot: BatchSlot, plan: Plan, outputs: dict[int, int], notes: list[str]
    ) -> None:
        super().__init__(plan, slot.prompt, RecordedBeams if plan.settings.has_beams else None)
        self.slot, self.outputs, self.notes = slot, outputs, notes
        self.identity = slot.model.cache.identity
        self.alarms = list(slot.alarms)  # the notes that also draw a warning
        self._final: tuple[Sequence, ...] | None = None
        self.failure: str | None = None
        self.rounds: list[DraftRound] = []
        self._differing: set[int] = set()

    def follow(self, observed: Observed, next_rows: list[list[int]] | None) -> None:
        """Take the step that was observed. `next_rows` holds the next step's rows, if known."""
        if self.plan.settings.has_beams:
            rows, picks = self._beam_picks(observed, next_rows)
        else:
            rows = [self.slot.span.start + sample for sample in self.search.samples]
            picks = [
                Pick(i, observed.extended[r][-1], observed.stops[r]) for i, r in enumerate(rows)
            ]
        whole = rows == list(range(len(observed.rows)))
        at = torch.tensor(rows, device=observed.logits.device)
        # Copies, so that one prompt's trace does not keep the whole batch alive.
        logits, *scores = (
            tensor if whole else tensor.index_select(0, at)
            for tensor in (observed.logits, *observed.scores)
        )
        differing, outputs = self._stage_outputs(logits, scores)
        effects = {place: whole_rows(theirs) for place, theirs in differing.items()}
        step = self.advance(whole_rows(logits), picks, effects, outputs)
        if any(math.isnan(c.prefix.raw_logprob) for c in step.candidates):
            self.alarms.append(
                "The model's logits contain NaN or +inf, so its choices mean nothing."
            )
        for candidate in step.candidates:
            if candidate.fate == "finished":
                self._note_stops_from_the_prompt(candidate.prefix)

    def confirm(self, returned: Tensor) -> None:
        """Compare with what `generate` returned: [prompts × sequences, width + tokens]."""
        count, start = self.plan.settings.num_return_sequences, self.slot.width
        rows = returned[self.slot.index * count :][:count, start:].tolist()
        ours: list[Any] = list(self.trace().cancelled().sequences)
        if isinstance(self.search, RecordedBeams):
            # Tied hypotheses can come in either order.
            found = [
                next((s for s in self.search.ended if _matches_row(s, row)), None) for row in rows
            ]
            same = None not in found
            ours = list(dict.fromkeys(filter(None, found))) or ours
            same = same and len(ours) == len(rows)
            cause = "Beam search ran out of allowed sequences, and returned filler."
        else:
            same = all(map(_matches_row, ours, rows))
            cause = "With no EOS id, a row that has stopped is still extended."
            if self.rounds:
                cause = "A stop string lay among accepted drafts, where transformers does not look."
        if not same:
            self.alarms.append(
                f"generate returned tokens that this trace lacks. A likely cause: {cause}"
            )
        self._final = tuple(ours)

    def close(self) -> None:
        """End a run whose result cannot be compared, because the model's `generate` reworks it."""
        self._final = self.trace().cancelled().sequences

    def interrupt(self, error: BaseException, logits: Tensor | None, scores: list[Tensor]) -> None:
        """`logits` and `scores` are the whole batch's, if the call raised while picking a token."""
        self.notes.append(
            f"The call ended with {error_summary(error, f' after {len(self.steps)} steps')}"
        )
        if logits is not None and self.prefixes:
            own = self.slot.span
            seen = {place: at for place, at in self.outputs.items() if at < len(scores)}
            stages = [self.plan.stages[place] for place in seen]
            try:
                rows = [logits[own], *(scores[at][own] for at in seen.values())]
                check_scores(stages, rows, len(self.steps))
            except ValueError as reason:
                self.failure = str(reason)
                self.notes.append(self.failure)
        self.close()

    def trace(self) -> Trace:
        trace = Trace.of(self, self.slot.model)
        return replace(
            trace,
            sequences=self._final or trace.sequences,
            engine="transformers",
            notes=tuple(dict.fromkeys(self.alarms + self.notes)),
            unrepeatable=self.slot.unrepeatable,
            failure=self.failure,
            draft_rounds=tuple(self.rounds),
            model=None if self.slot.unrepeatable else trace.model,
        )

    def _beam_picks(
        self, observed: Observed, next_rows: list[list[int]] | None
    ) -> tuple[list[int], list[Pick]]:
        """transformers fills spare places with copies and impossible beams. They are left out."""
        index, span = self.slot.index, self.slot.span
        live = [list(prefix.output()) for prefix in self.prefixes]
        rows = [observed.rows.index(tokens, span.start, span.stop) for tokens in live]
        count = len(observed.extended) // self.slot.batch
        own = slice(index * count, (index + 1) * count)
        offered = [
            Pick(live.index(tokens[:-1]), tokens[-1], stop)
            for tokens, stop in zip(observed.extended[own], observed.stops[own], strict=True)
            if tokens[:-1] in live
        ]
        final = observed.scores[-1][[rows[p.row] for p in offered], [p.token_id for p in offered]]
        possible = (p for p, score in zip(offered, final.tolist(), strict=True) if score != REMOVED)
        kept = next_rows and next_rows[span]
        return rows, [
            p._replace(dropped=bool(kept and [*live[p.row], p.token_id] not in kept))
            for p in dict.fromkeys(possible)
        ]

    def _stage_outputs(self, logits: Tensor, scores: list[Tensor]) -> tuple[dict[int, Tensor], ...]:
        """By stage: transformers' outputs where ours differ, and every stage's output."""
        history = self.plan.history(self.prefixes, logits, self.search.samples)
        effects: dict[int, Tensor] = {}
        outputs: dict[int, Tensor] = {}
        for place, stage in enumerate(self.plan.stages):
            before = outputs.get(place - 1, logits)
            if place not in self.outputs:
                outputs[place] = stage(before, history)
                continue
            theirs = outputs[place] = scores[self.outputs[place]]
            if not isinstance(stage, Custom) and not _same(ours := stage(before, history), theirs):
                effects[place] = theirs
                self._note_difference(place, ours, theirs)
        return effects, outputs

    def _note_difference(self, place: int, ours: Tensor, theirs: Tensor) -> None:
        if place in self._differing:
            return
        moved = (ours.softmax(-1) - theirs.softmax(-1)).abs().sum(-1) / 2  # [rows]
        slight = moved <= _NOISE
        if slight.all():
            return
        stage = self.plan.stages[place]
        if all(map(_swaps_ties, ours[~slight], theirs[~slight])):
            note = f"Tokens tied at {stage.name}'s cut. Running this again may keep others of them."
            self.notes.append(note)
            return
        self._differing.add(place)
        padded = self.slot.padding and not stage.sampling_only
        self.alarms.append(
            f"transformers' {stage.name} differs from its replay, first at step {len(self.steps)}"
            f"{', probably because it sees the padding' if padded else ''}. The trace shows "
            "transformers' scores; running it again uses decodekit's."
        )

    def _note_stops_from_the_prompt(self, ended: Prefix) -> None:
        """transformers matches a stop string across the prompt's end, and decodekit does not."""
        spell = self.plan.vocabulary.spell
        for stop in self.plan.settings.stop_strings:
            data = stop.encode()
            before = spell(self.prompt.ids[-len(data) :])
            after = spell(ended.output()[: len(data)])
            halves = ((data[:cut], data[cut:]) for cut in range(1, len(data)))
            if any(before.endswith(head) and after.startswith(tail) for head, tail in halves):
                note = f"The stop string {stop!r} began in the prompt, where a rerun does not look."
                self.notes.append(note)


def error_summary(error: BaseException, when: str = "") -> str:
    reason = shortened(str(error).strip().partition("\n")[0], 200)
    return f"{type(error).__name__}{when}" + (f": {reason}" if reason else ".")


def _same(a: Tensor, b: Tensor) -> bool:
    # NumPy's comparison is vectorised, unlike torch's on a CPU.
    equal = np.array_equal(a.numpy(), b.numpy()) if a.is_cpu else torch.equal(a, b)
    return equal or torch.allclose(a, b, rtol=1e-6, atol=1e-6, equal_nan=True)


def _swaps_ties(a: Tensor, b: Tensor) -> bool:
    """Whether two rows keep the same scores, at other ids. transformers' sort is not stable."""
    differ = a != b
    return torch.equal(a[differ].sort().values, b[differ].sort().values)


def _matches_row(sequence: Sequence, row: list[int]) -> bool:
    """Whether the row is the sequence, followed by nothing but one padding token."""
    ids = sequence.token_ids
    return row[: len(ids)] == ids and len(set(row[len(ids) :])) <= 1
