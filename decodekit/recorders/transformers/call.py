"""Watch one `generate` call. Nothing that goes wrong here reaches the caller."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from decodekit.config.settings import Settings
from decodekit.models.base import Model
from decodekit.recorders.transformers.arguments import CallArguments
from decodekit.recorders.transformers.replay import Observed, Replay
from decodekit.recorders.transformers.settings import plan_for
from decodekit.trace import Trace


class CallRecorder:
    """It is told of the two lists, then of each step's scores and tokens, then of the end."""

    def __init__(
        self, hf_model: Any, arguments: dict[str, Any], model: Callable[[], Model], base: Settings
    ) -> None:
        self.traces: list[Trace] = []  # replaced whole, so that any thread may read it
        self._failures: list[str] = []
        self._live: _RunningCall | None = _RunningCall(hf_model, arguments, model, base)

    def begin(self, processors: list[Any], built_from: dict[str, Any]) -> bool:
        """Whether the call can be recorded."""
        with self._guard() as live:
            if live and (reason := live.begin(processors, built_from)):
                self._give_up(f"A call was not recorded: {reason}.")
        return self._live is not None

    def watch(self, criteria: Any) -> bool:
        with self._guard() as live:
            if live:
                live.criteria = criteria
        return self._live is not None

    def open_step(self, input_ids: Tensor, scores: Tensor) -> None:
        with self._guard() as live:
            if live:
                live.open_step(input_ids, scores)
                self.traces = live.traces()

    def processed(self, scores: Tensor, overwritten: bool) -> None:
        """`overwritten` says whether what comes next may write to the scores."""
        with self._guard() as live:
            if live:
                live.scores.append(_copy(scores) if overwritten else scores.detach().float())

    def close_step(self, input_ids: Tensor, stops: Tensor) -> None:
        with self._guard() as live:
            if live:
                live.close_step(input_ids, stops)
                self.traces = live.traces()

    def end(self, result: Any, failure: str | None) -> list[str]:
        """Finish the traces, let go of the call's tensors, and return what deserves a warning."""
        alarms: list[str] = []
        with self._guard() as live:
            if live and not live.replays and not failure:
                self._give_up("A call was not recorded: it ran a decoding loop of its own.")
            elif live:
                live.finish(result, failure)
                alarms = [alarm for replay in live.replays for alarm in replay.alarms]
                self.traces, self._live = live.traces(), None
        return list(dict.fromkeys([*self._failures, *alarms]))

    @contextmanager
    def _guard(self) -> Iterator[_RunningCall | None]:
        try:
            yield self._live
        except Exception as error:
            self._give_up(
                "Recording stopped early, and the call went on without it: "
                f"{type(error).__name__}: {error}"
            )

    def _give_up(self, note: str) -> None:
        if self._live:
            self._live.hooks.close()
        self._live = None
        self._failures.append(note)
        self.traces = [replace(t.cancelled(), notes=(*t.notes, note)) for t in self.traces]


class _RunningCall:
    """The state of a call that is under way."""

    call: CallArguments
    criteria: Any

    def __init__(
        self, hf_model: Any, arguments: dict[str, Any], model: Callable[[], Model], base: Settings
    ) -> None:
        self.hf_model, self.arguments, self.model, self.base = hf_model, arguments, model, base
        self.hooks = ExitStack()
        self.replays: list[Replay] = []
        self.scores: list[Tensor] = []  # before any processor, and then after each
        self.pending: Observed | None = None
        self.output: Any = None

    def begin(self, processors: list[Any], built_from: dict[str, Any]) -> str | None:
        """The reason why the call cannot be recorded, if there is one."""
        if self.replays:
            return "it decodes more than once"
        self.call = CallArguments.of(self.hf_model, self.arguments, processors, built_from)
        if self.call.beams:
            # Beam search shows its processors log-probabilities, and not the logits.
            thread = get_ident()

            def keep(module: Any, inputs: Any, output: Any) -> None:
                if get_ident() == thread:
                    self.output = output

            self.hooks.enter_context(self.hf_model.register_forward_hook(keep))
        return self.call.unsupported

    def open_step(self, input_ids: Tensor, scores: Tensor) -> None:
        if not self.replays:
            model = self.model()
            if scores.shape[-1] != model.vocab_size:
                raise ValueError(f"{scores.shape[-1]} scores for {model.vocab_size} tokens")
            slots = self.call.slots(input_ids, model)
            self.replays = [
                Replay(slot, *plan_for(self.call, self.criteria, slot, model, self.base))
                for slot in slots
            ]
        self.rows = input_ids[:, self.replays[0].slot.width :].tolist()
        self._advance(self.rows)
        self.scores = [_copy(scores)]
        beams = self.call.beams
        self.logits = (
            _copy(self.output.logits[:, -1]).to(scores.device) if beams else self.scores[0]
        )
        self.output = None

    def close_step(self, input_ids: Tensor, stops: Tensor) -> None:
        grown = input_ids[:, self.replays[0].slot.width :].tolist()
        self.pending = Observed(self.rows, self.logits, self.scores, grown, stops.tolist())
        # Which of several tied beams go on shows only in the next step's rows.
        if not self.call.beams:
            self._advance(None)

    def finish(self, result: Any, failure: str | None) -> None:
        self.hooks.close()
        self._advance(None)
        for replay in self.replays:
            if failure:
                replay.interrupt(failure)
            else:
                replay.confirm(getattr(result, "sequences", result))

    def traces(self) -> list[Trace]:
        return [replay.trace() for replay in self.replays if replay.steps]

    def _advance(self, following: list[list[int]] | None) -> None:
        observed, self.pending = self.pending, None
        for replay in self.replays:
            if observed and replay.prefixes:
                replay.follow(observed, following)


def _copy(scores: Tensor) -> Tensor:
    """The next processor may work in place."""
    return scores.detach().to(torch.float32, copy=True)
