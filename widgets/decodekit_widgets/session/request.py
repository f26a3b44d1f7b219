"""Everything that the controls ask for, as one frozen value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from decodekit.config.plan import inherit
from decodekit.config.settings import Settings
from decodekit.loop import Run
from decodekit.models.base import Model
from decodekit.models.prompts import normalise_prompt
from decodekit.stages import STAGES
from decodekit.tokens.prefix import Prompt
from decodekit_widgets.session.models import ModelSource

SAMPLING, BEAMS, COMPARE = "Sampling", "Beams", "Compare"
SAME, LOW_PRECISION = "same as A", "A in bfloat16"
NEW_TOKENS = 32

# Sampling and beam search each keep their own values of these. The tabs share the rest.
_PER_SEARCH = frozenset(
    {"num_beams", "num_return_sequences", "do_sample", "stochastic_beams", "length_penalty"}
    | {"early_stopping", "forced_token_ids"}
    | {name for name, stage in STAGES.items() if stage.sampling_only}
)
_ACROSS_PRESETS = ("eos_token_id", "stop_strings", "max_input_length", "max_trace_bytes")


@dataclass(frozen=True)
class SideB:
    """Side B of the Compare tab, as changes to side A."""

    model: str = SAME
    preset: str | None = SAME
    changes: str = "temperature=1.2"
    pinned: Settings | None = None  # stands in for A's settings


@dataclass(frozen=True)
class Request:
    source: ModelSource
    prompt: Any
    settings: Settings
    parked: Mapping[str, Any] | None = None  # the other kind of search's settings
    comparing: bool = False
    follow: str = ""
    side_b: SideB = field(default_factory=SideB)

    def same_run(self, other: Request) -> bool:
        mine = (self.source, self.prompt, self.settings)
        return mine == (other.source, other.prompt, other.settings)

    def with_settings(self, changes: Mapping[str, Any], unset: Iterable[str] = ()) -> Request:
        old, gone = self.settings, set(unset)
        given = {name: value for name, value in old.given.items() if name not in gone}
        kept = Settings(old.preset, **given).inherit(old.inherited)
        return replace(self, settings=kept.replace(**changes))

    def with_prompt(self, prompt: Any) -> Request:
        return replace(self._unforked(), prompt=normalise_prompt(prompt))

    def with_model(self, source: ModelSource) -> Request:
        if source.name == self.source.name:
            return replace(self, source=source)
        # Ids mean something else to another model, so a recorded prompt goes back to its text.
        prompt = self.prompt.given if isinstance(self.prompt, Prompt) else self.prompt
        request = self._unforked().with_settings({}, unset=["eos_token_id"])
        return replace(request, source=source, prompt=prompt)

    def with_preset(self, preset: str | None) -> Request:
        """The engine's own defaults, with the seed, length and beam width kept."""
        old = self.settings
        values = {name: getattr(old, name) for name in _ACROSS_PRESETS if name in old.given}
        values |= {"seed": old.seed, "max_new_tokens": old.max_new_tokens or NEW_TOKENS}
        settings = Settings(preset, num_beams=old.num_beams, **values)
        return replace(self, settings=settings, parked=None)

    def with_tab(self, tab: str, in_beams: bool) -> Request:
        request = replace(self, comparing=tab == COMPARE)
        if in_beams == (tab == BEAMS):
            return request
        fresh = {"num_beams": 1, "do_sample": True} if in_beams else {"num_beams": 4}
        parked = {name: v for name, v in self.settings.given.items() if name in _PER_SEARCH}
        request = request.with_settings(fresh | dict(self.parked or {}), unset=_PER_SEARCH)
        return replace(request, parked={"num_beams": self.settings.num_beams} | parked)

    def with_pin(self, pinned: bool) -> Request:
        side_b = SideB(self.side_b.model, changes="", pinned=self.settings if pinned else None)
        return replace(self, side_b=side_b)

    def start(self, model: Model) -> Run:
        # A slider should not run into an error that another slider has to clear.
        settings = inherit(self.settings, model.generation_config)
        if settings.has_beams or not settings.sampling:
            most = min(settings.num_return_sequences, settings.num_beams)
            if most < settings.num_return_sequences:
                settings = settings.replace(num_return_sequences=most)
        return Run.start(model, self.prompt, settings)

    def _unforked(self) -> Request:
        parked = self.parked and {**self.parked, "forced_token_ids": None}
        return replace(self, parked=parked).with_settings({}, unset=["forced_token_ids"])
