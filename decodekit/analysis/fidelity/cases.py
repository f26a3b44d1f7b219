"""What two models are compared on: prompts that the reference answers, or replies in a log."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from decodekit.analysis.replay import plan_for
from decodekit.analysis.sweep.grid import blaming
from decodekit.checks.values import plain
from decodekit.config.plan import Plan
from decodekit.config.settings import Settings
from decodekit.generation import start
from decodekit.loop import prepare
from decodekit.models.base import Model
from decodekit.models.prompts import encode_prompt
from decodekit.recorders.logs.log import Log
from decodekit.tokens.prefix import Prompt
from decodekit.trace import Trace


class LeftOut(NamedTuple):
    place: int
    reason: str


@dataclass(frozen=True)
class Case:
    place: int
    label: Any  # in the user's own index
    prompt: Prompt  # which both sides read
    settings: Settings
    replies: tuple[Trace | None, Trace | None] = (None, None)  # for each side that is logged
    # If a model would encode the prompt differently: its length here and there (0 if it cannot).
    prompt_counts: tuple[int, int] | None = None

    @property
    def reply(self) -> Trace | None:
        """The one whose tokens are followed."""
        return self.replies[0] or self.replies[1]

    @property
    def logged_plan(self) -> Plan:
        assert self.reply
        return plan_for(replace(self.reply, model=None), self.settings)


class LoggedSide:
    """Replies, which are opened one at a time."""

    def __init__(self, source: Log | list[Trace], other: Any) -> None:
        """If the `other` side is a model, it gives ids to the tokens of a log that has none."""
        self.source, self._other_model = source, other if isinstance(other, Model) else None

    def __len__(self) -> int:
        return len(self.source)

    def open(self, place: int) -> Trace:
        if isinstance(self.source, list):
            return self.source[place]
        bare = self.source.open(place, None)
        if not _has_entries(bare):  # with a model, its text would be scored for nothing
            return bare
        return self.source.open(place, self.source.model or self._other_model)

    @cached_property
    def places(self) -> dict[int, list[int]]:
        """The replies to each prompt, by its hash."""
        places: dict[int, list[int]] = {}
        for place in range(len(self)):
            places.setdefault(hash(self.open(place).prompt), []).append(place)
        return places


class Sides:
    """The reference and the candidate, each a model or logged replies."""

    def __init__(self, reference: Any, candidate: Any, settings: Settings) -> None:
        self.reference = _side("reference", reference, candidate)
        self.candidate = _side("candidate", candidate, reference)
        self.settings, both = settings, (self.reference, self.candidate)
        self.models = [side for side in both if isinstance(side, Model)]
        self.logged = next((side for side in both if isinstance(side, LoggedSide)), None)

    def prompts(self, prompts: Any) -> tuple[Iterable[tuple[Any, Any]], int | None]:
        """Each with its label, and how many there are. An iterator is not read ahead."""
        if prompts is None:
            if self.logged is None:
                raise ValueError("Two models need prompts: pass a list of texts or chats.")
            return ((place, None) for place in range(len(self.logged))), len(self.logged)
        prompts = [prompts] if isinstance(prompts, str) else prompts
        if isinstance(prompts, bytes | Mapping | pd.DataFrame) or not isinstance(prompts, Iterable):
            raise ValueError(f"prompts must be a list, not {type(prompts).__name__}.")
        count = len(prompts) if isinstance(prompts, Sized) else None
        if self.logged is not None and count != len(self.logged):
            raise ValueError(
                f"Give a list with a prompt for each of the {len(self.logged):,} replies, or none."
            )
        return prompts.items() if isinstance(prompts, pd.Series) else enumerate(prompts), count

    def cases(self, prompts: Iterable[tuple[Any, Any]]) -> Iterator[Case | LeftOut]:
        for place, (label, given) in enumerate(prompts):
            case = self.case(place, plain(label), given)
            if place == 0 and self.logged is None:
                start(self.models[0], given, self.settings)  # warns of settings with no effect
            yield case

    def examples(self, place: int) -> list[Model | Trace]:
        """Each side's model, or one of its replies."""
        return [
            side if isinstance(side, Model) else side.open(place if side is self.logged else 0)
            for side in (self.reference, self.candidate)
        ]

    def case(self, place: int, label: Any, given: Any) -> Case | LeftOut:
        with blaming(f"Prompt {label!r}"):
            if self.logged is None:
                return self._generated(place, label, given)
            try:
                return self._from_replies(place, label, given)
            except _Unusable as error:
                return LeftOut(place, str(error))

    def _generated(self, place: int, label: Any, given: Any) -> Case:
        reference, candidate = self.models
        # Shared noise would favour the same tokens after every prompt, and falsify the intervals.
        settings = self.settings.replace(seed=((self.settings.seed or 0) + place) % 2**64)
        plan, prompt = prepare(reference, given, settings)
        if plan.settings.max_rows > 1:
            raise ValueError(
                "Models are compared along one text for each prompt. Set num_beams=1 and "
                "num_return_sequences=1, and repeat a prompt for more of its texts."
            )
        counts = _prompt_counts(prompt, candidate, given, settings)
        return Case(place, label, prompt, plan.settings, prompt_counts=counts)

    def _from_replies(self, place: int, label: Any, given: Any) -> Case:
        assert self.logged
        reply = _usable(self.logged.open(place), given, self.models)
        replies: tuple[Trace | None, Trace | None]
        replies = (reply, None) if self.logged is self.reference else (None, reply)
        if not self.models:
            assert isinstance(self.candidate, LoggedSide)
            if not (others := self.candidate.places.get(hash(reply.prompt))):
                raise _Unusable("the other side has no reply to the same prompt tokens")
            other = self.candidate.open(place if place in others else others[0])
            replies = reply, _usable(other, None, [])
        settings, prompt = reply.settings, reply.prompt
        if self.settings.given or self.settings.preset:
            settings = Settings.merge(settings, self.settings.given)
            settings = settings.replace(preset=self.settings.preset or settings.preset)
        counts = None
        if self.models and (given := prompt.given if given is None else given):
            counts = _prompt_counts(prompt, self.models[0], given, reply.settings)
        return Case(place, label, prompt, settings, replies, counts)


class _Unusable(Exception):
    """Why a reply cannot be compared."""


def _side(name: str, side: Any, other: Any) -> Model | LoggedSide:
    if isinstance(side, Model):
        return side
    side = [side] if isinstance(side, Trace) else side
    if isinstance(side, Log):
        return LoggedSide(side, other.model if isinstance(other, Log) else other)
    if isinstance(side, list | tuple) and all(isinstance(item, Trace) for item in side):
        return LoggedSide(list(side), other)
    raise ValueError(
        f"The {name} must come from dk.load, dk.connect or dk.read_log, or be a list of traces. "
        f"It is a {type(side).__name__}."
    )


def _encoded(model: Model, given: Any, settings: Settings) -> Prompt:
    return encode_prompt(model, given, settings.max_input_length, settings.chat_template_kwargs)


def _prompt_counts(
    prompt: Prompt, model: Model, given: Any, settings: Settings
) -> tuple[int, int] | None:
    """The lengths of `prompt` and of the model's own encoding of `given`, if the two differ."""
    count = len(prompt.input_ids)
    try:
        own = _encoded(model, given, settings)
    except ValueError:  # as with no chat template
        return count, 0
    return None if own == prompt else (count, len(own.input_ids))


def _has_entries(reply: Trace) -> bool:
    is_own = reply.tokens_from == "engine"  # a text's logits are those of whoever opened it
    return is_own and any(step.stored[0].entries for step in reply.steps)


def _usable(reply: Trace, given: Any, models: list[Model]) -> Trace:
    """The reply, with a prompt whose tokens are those that its server read."""
    if not _has_entries(reply):
        raise _Unusable("the reply has no raw log-probabilities")
    if not reply.has_vocabulary:
        raise _Unusable(
            "the reply's tokens have no ids: it was read without model=, or is of another tokenizer"
        )
    if not reply.prompt.ids and given is not None and models:
        reply = replace(reply, prompt=_encoded(models[0], given, reply.settings))
    if not reply.prompt.ids:
        raise _Unusable("the prompt is unknown. Log the requests too, or pass prompts")
    if reply.prompt_count not in (None, len(reply.prompt.ids)):
        raise _Unusable(
            "the server read another prompt, by its count of tokens, as with another chat "
            "template, system prompt or BOS"
        )
    return reply
