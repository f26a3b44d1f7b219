"""Watch one `generate` call. Nothing that goes wrong here reaches the caller."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from decodekit.config.settings import Settings
from decodekit.models.base import Model
from decodekit.recorders.transformers.arguments import (
    NO_CONTINUOUS_BATCHING,
    CallArguments,
    in_continuous_batching,
)
from decodekit.recorders.transformers.drafting import OpenRound
from decodekit.recorders.transformers.processors import MODELLED, setting_of, snapshot
from decodekit.recorders.transformers.replay import Observed, Replay, error_summary
from decodekit.recorders.transformers.settings import plan_for
from decodekit.trace import Trace


class RunningCall:
    """Its methods are events: the processors and criteria, each step, and then the end.

    Each event may return the reason why the call cannot be recorded.
    """

    call: CallArguments

    def __init__(
        self, hf_model: Any, arguments: dict[str, Any], model: Callable[[], Model], base: Settings
    ) -> None:
        self.hf_model, self.arguments, self.get_model, self.base = hf_model, arguments, model, base
        self.hooks = ExitStack()
        self.replays: list[Replay] = []
        self.traces: list[Trace] = []
        self.earlier: list[Trace] = []  # of this call's finished rounds of decoding
        self.notes: list[str] = []  # why it has no trace, where the caller has seen the error
        self.logits: Tensor | None = None  # of the step that is open
        self.scores: list[Tensor] = []  # before any processor, and then after each
        self.pending: Observed | None = None
        self.output: Any = None
        self.round: OpenRound | None = None  # in speculative decoding
        self.verified: list[Observed] = []  # its steps, until it is known whether the last stops

    def begin(self, processors: list[Any], built_from: dict[str, Any]) -> str | None:
        if in_continuous_batching():
            return NO_CONTINUOUS_BATCHING
        if self.replays and self.call.reads_text:
            return "it decodes more than once"
        if self.replays:  # speech is decoded once for each segment, and again for each fallback
            self.finish(None, None)
            self.earlier, self.replays = self.traces, []
        self.call = CallArguments(self.hf_model, self.arguments, processors, built_from)
        if reason := self.call.unsupported:
            return reason
        # Those that transformers builds for a setting of ours have no state that a step changes.
        self.call.snapshots = {
            place: snapshot(processor)
            for place, processor in enumerate(processors)
            if self.call.is_own(processor) or setting_of(processor) not in MODELLED
        }
        self.model = self.get_model()  # before the first pass, which must see edited weights
        if self.call.beams:
            # Beam search shows its processors log-probabilities, and not the logits.
            thread = get_ident()

            def keep(module: Any, inputs: Any, output: Any) -> None:
                if get_ident() == thread:
                    self.output = output

            self.hooks.enter_context(self.hf_model.register_forward_hook(keep))
        return None

    def watch(self, criteria: Any) -> None:
        self.criteria = criteria

    def open_round(self, before: Tensor, candidates: Tensor, draft_scores: Tensor | None) -> None:
        self._start(before)
        self.round = OpenRound(before, candidates, draft_scores)

    def close_round(self, after: Tensor, final: Tensor) -> None:
        assert self.round
        replay = self.replays[0]  # transformers drafts for only one prompt
        settled, self.verified = self.round.settle(after, final, replay.slot.width)
        replay.rounds += [settled] * bool(replay.prefixes)

    def open_step(self, input_ids: Tensor, scores: Tensor) -> None:
        if scores.shape[-1] != self.model.vocab_size:
            raise ValueError(f"{scores.shape[-1]} scores for {self.model.vocab_size} tokens")
        if self.round:
            self.scores = [_copy(scores)]
            self.round.scores.append(self.scores)
            return
        self._start(input_ids)
        self.rows = input_ids[:, self.replays[0].slot.width :].tolist()
        self._advance(self.rows)
        self.scores = [_copy(scores)]
        beams = self.call.beams
        self.logits = (
            _copy(self.output.logits[:, -1]).to(scores.device) if beams else self.scores[0]
        )
        self.output = None

    def processed(self, scores: Tensor, overwritten: bool) -> None:
        """`overwritten` says whether what comes next may write to the scores."""
        self.scores.append(_copy(scores) if overwritten else scores.detach().float())

    def close_step(self, input_ids: Tensor, stops: Tensor) -> None:
        if self.round:
            # Some versions of transformers also ask about a draft, before any step is verified.
            verified, self.verified = self.verified, []
            for observed in verified:
                is_last = observed is verified[-1]
                self.pending = replace(observed, stops=stops.tolist()) if is_last else observed
                self._advance(None)
            return
        assert self.logits is not None
        extended = input_ids[:, self.replays[0].slot.width :].tolist()
        self.pending = Observed(self.rows, self.logits, self.scores, extended, stops.tolist())
        self.logits = None
        # Which of several tied beams go on shows only in the next step's rows.
        if not self.call.beams:
            self._advance(None)

    def finish(self, result: Any, failure: BaseException | None) -> str | None:
        if not self.replays and not failure:
            return "it ran a decoding loop of its own"
        self.hooks.close()
        self._advance(None)
        for replay in self.replays:
            replay.notes += self._stateful_processor_notes() if self.round else []
            if failure:
                replay.interrupt(failure, self.logits, self.scores)
            elif not self.call.reads_text:
                replay.close()
            else:
                replay.confirm(getattr(result, "sequences", result))
        self._advance(None)  # nothing is pending, but the traces have changed
        if failure and not self.traces:
            self.notes.append(f"A call has no trace, because it raised {error_summary(failure)}")
            self.notes += self._out_of_range_notes()
        return None

    def _stateful_processor_notes(self) -> list[str]:
        pairs = ((self.call.processors[at], before) for at, before in self.call.snapshots.items())
        return [
            f"{before.name} keeps state, and transformers calls it on the drafts too. A call "
            "without drafts, or a rerun, may give another text."
            for processor, before in pairs
            if self.call.is_own(processor) and snapshot(processor) != before
        ]

    def _start(self, input_ids: Tensor) -> None:
        self.replays = self.replays or [
            Replay(slot, *plan_for(self.call, self.criteria, slot, self.model, self.base))
            for slot in self.call.slots(input_ids, self.model)
        ]

    def _out_of_range_notes(self) -> list[str]:
        ids: Any = self.arguments.get("input_ids", self.arguments.get("inputs"))
        size = self.get_model().vocab_size
        readable = isinstance(ids, Tensor) and ids.is_cpu and not ids.is_floating_point()
        if not (readable and (ids >= size).any()):
            return []
        return [
            f"The prompt holds id {int(ids.max())}, but the model has {size:,} tokens. The "
            "tokenizer is another model's, or has added tokens that need resize_token_embeddings."
        ]

    def _advance(self, next_rows: list[list[int]] | None) -> None:
        observed, self.pending = self.pending, None
        for replay in self.replays:
            if observed and replay.prefixes:
                replay.follow(observed, next_rows)
        shown = (replay for replay in self.replays if replay.steps or replay.failure)
        self.traces = [*self.earlier, *(replay.trace() for replay in shown)]


class CallRecorder:
    """Passes events to a `RunningCall` until one of them fails, and holds its traces."""

    def __init__(self, running: RunningCall, warn: Callable[[str], None]) -> None:
        self.is_drafting = False  # what is scored or generated meanwhile is not the target's
        self._warn = warn
        self.traces: list[Trace] = []  # replaced whole, so that any thread may read it
        self.notes = running.notes
        self._failures: list[str] = []
        self._running: RunningCall | None = running

    def dispatch(self, event: Callable[..., str | None], *arguments: Any) -> bool:
        """`event` is a method of `RunningCall`. False once the call cannot be recorded."""
        if running := self._running:
            try:
                reason = event(running, *arguments)
                note = reason and f"A call was not recorded: {reason}."
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                note = f"Recording stopped early, and the call went on without it: {cause}"
            self.traces = running.traces
            if note:
                running.hooks.close()
                self._running, self._failures = None, [note]
                self.traces = [replace(t.cancelled(), notes=(*t.notes, note)) for t in self.traces]
        return self._running is not None

    def begin(self, processors: list[Any], built_from: dict[str, Any]) -> bool:
        """A call that cannot be recorded is named now, and not once it has run."""
        is_recorded = self.dispatch(RunningCall.begin, processors, built_from)
        while self._failures:
            self._warn(self._failures.pop())
        return is_recorded

    def end(self, result: Any, failure: BaseException | None) -> list[str]:
        """Finish the traces, let go of the call's tensors, and return what deserves a warning."""
        self.dispatch(RunningCall.finish, result, failure)
        replays, self._running = self._running.replays if self._running else [], None
        return list(dict.fromkeys([*self._failures, *(a for r in replays for a in r.alarms)]))


def _copy(scores: Tensor) -> Tensor:
    """The next processor may work in place."""
    return scores.detach().to(torch.float32, copy=True)
