"""A recorded run, and the ways to carry on from it."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, Unpack

from decodekit.checks.values import Number, expect, flag
from decodekit.checks.wording import warn
from decodekit.config.no_effect import warn_inert
from decodekit.config.options import Keywords
from decodekit.config.settings import Settings
from decodekit.loop import Run, drive
from decodekit.models.base import Model
from decodekit.results.budget import compacted
from decodekit.results.mismatch import mismatch
from decodekit.results.trace_data import TraceData
from decodekit.search.follow import Followed, follow
from decodekit.tokens.prefix import Prefix


@dataclass(frozen=True, eq=False, repr=False)
class Trace(TraceData):
    """Every step of one prompt's run: raw logits, picks and outcomes."""

    @classmethod
    def of(cls, run: Run, model: Model) -> Trace:
        """A snapshot of a run."""
        return cls(
            *(run.plan, run.prompt, tuple(run.steps), tuple(run.search.sequences()), model.name),
            identity=run.identity or model.cache.identity,
            conventions=model.vocabulary.conventions(model.generation_config),
            logits_from="model" if model.served_name is None else "server",
            served_name=model.served_name,
            model=model,
        )

    @classmethod
    def complete(cls, run: Run, model: Model) -> Trace:
        deque(drive(model, [run]), maxlen=0)
        return cls.of(run, model)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Trace:
        """Open a saved trace. It needs no model, except to fork or rerun: see `with_model`."""
        from decodekit import storage

        return cls(**vars(storage.load(path)))

    def save(self, path: str | PathLike[str], *, compact: bool = False) -> None:
        """Write one safetensors file. An existing one is replaced only by a complete new one.

        `compact` keeps only partial rows, as past `max_trace_bytes`, which is far smaller.
        """
        from decodekit import storage

        steps = tuple(map(compacted, self.steps)) if flag("compact", compact) else self.steps
        storage.save(replace(self, steps=steps), path)

    def model_mismatch(self) -> str | None:
        """A note if the attached model does not give the first recorded step again."""
        model = self.require_model("Checking the weights")
        return mismatch(self, model, model.cache.refresh())

    def start(self, *, prompt: Any = None, **changes: Unpack[Keywords]) -> Run:
        """The run that `rerun` completes."""
        model = self.require_model("Generating again")
        if prompt is None:
            encoded_anew = "max_input_length" in changes or "chat_template_kwargs" in changes
            prompt = self.prompt.given if encoded_anew else self.prompt
        return Run.start(model, prompt, Settings.merge(self.settings, changes))

    def rerun(self, *, prompt: Any = None, **changes: Unpack[Keywords]) -> Trace:
        """Generate again with the same seed, and another prompt or some settings changed."""
        run, model = self.start(prompt=prompt, **changes), self.require_model("Generating again")
        warn_inert(run.plan, among=changes)
        again = Trace.complete(run, model)
        if note := mismatch(self, model, again.identity):
            warn(note)
        return replace(again, notes=(note,) if note else ())

    def fork(self, step: int, token_id: int | str, sequence: int = 0) -> Trace:
        """Keep a sequence up to `step`, put a token or some text there, and let the run go on."""
        forced = self.fork_tokens(step, token_id, sequence)
        if len(forced) > self.plan.max_steps:  # the limit does not cut the words short
            return self.rerun(forced_token_ids=forced, max_new_tokens=len(forced))
        return self.rerun(forced_token_ids=forced)

    def fork_tokens(self, step: int, token_id: int | str, sequence: int = 0) -> list[int]:
        which = Number(0, len(self.sequences) - 1, whole=True)("sequence", sequence)
        ids = self.sequences[which].token_ids
        kept = ids[: Number(0, len(ids) - 1, whole=True)("step", step)]
        if not isinstance(token_id, str):
            return [*kept, token_id]
        from decodekit.recorders.text.tokens import find_tokens

        model, before = self.require_model("A fork"), Prefix.root(self.prompt).extend_by(kept)
        return [*kept, *find_tokens(model, before, token_id)]

    def follow(self, text: Any, *, ends: bool = False) -> Followed:
        """Say where beam search lost this continuation, and whether losing it was an error.

        With `ends`, it is the whole text, and not just its start.
        """
        return follow(self, text, flag("ends", ends), lambda ids: self.rerun(forced_token_ids=ids))

    def with_model(self, model: Model) -> Trace:
        """The same record, able to fork and rerun on this model."""
        expect(model, Model, "a model from dk.load")
        if model.vocab_size != self.vocabulary.size:
            raise ValueError(
                f"The trace has {self.vocabulary.size:,} tokens in its vocabulary, but "
                f"{model.name} has {model.vocab_size:,}."
            )
        plan = replace(self.plan, vocabulary=model.vocabulary)
        steps = tuple(replace(step, plan=plan) for step in self.steps)
        # Two models that cannot name their weights have equal identities, so it has to be checked.
        identity = replace(self.identity, setup=None)
        return replace(self, model=model, plan=plan, steps=steps, identity=identity)

    def cancelled(self) -> Trace:
        ended = (replace(s, finish_reason=s.finish_reason or "cancelled") for s in self.sequences)
        return replace(self, sequences=tuple(ended))

    def __copy__(self, memo: Any = None) -> Trace:
        return replace(self)  # a record never changes, so a copy can share it, and the model

    __deepcopy__ = __copy__

    def __reduce__(self) -> tuple[Any, ...]:
        from decodekit import storage

        return _restore, storage.flatten(self)


def _restore(*flat: Any) -> Trace:
    """Pickles name this function, so it must stay here."""
    from decodekit import storage

    return Trace(**vars(storage.restore(*flat)))
