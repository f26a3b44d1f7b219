"""Everything that the controls ask for, as one frozen value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from decodekit.config.plan import inherit
from decodekit.config.presets import PRESETS
from decodekit.config.settings import Settings
from decodekit.draw.noise import new_seed
from decodekit.loop import Run
from decodekit.models.base import Model
from decodekit.models.prompts import normalise_prompt
from decodekit.stages import STAGES
from decodekit.tokens.prefix import Prompt
from decodekit_widgets.session.models import ModelSource
from decodekit_widgets.session.prompt import PromptForm

SAMPLING, BEAMS, FUTURES, COMPARE = "Sampling", "Beams", "Futures", "Compare"
TABS = {
    SAMPLING: "Why this token?",
    BEAMS: "Why this beam?",
    FUTURES: "What else could it have said?",
    COMPARE: "What would another setting do?",
}
SAME, LOW_PRECISION = "same as A", "A in bfloat16"
NEW_TOKENS = 32

# Sampling and beam search each keep their own values of these. The tabs share the rest.
_PER_SEARCH = frozenset(
    {"num_beams", "num_return_sequences", "do_sample", "stochastic_beams", "length_penalty"}
    | {"early_stopping", "forced_token_ids"}
    | {name for name, stage in STAGES.items() if stage.sampling_only}
)
_ACROSS_PRESETS = ("eos_token_id", "stop_strings", "max_input_length", "max_trace_bytes")
_ENCODING = ("max_input_length", "chat_template_kwargs")  # these decide the prompt's tokens
_LEFT_PROMPTS = 16


@dataclass(frozen=True)
class SideB:
    """Side B of the Compare tab, as changes to side A."""

    model: str = SAME
    preset: str | None = SAME
    changes: str = ""
    pinned: Settings | None = None  # stands in for A's settings


class LeftPrompt(NamedTuple):
    """What an edit of the prompt took away, and undoing it gives back."""

    form: PromptForm
    prompt: Any  # ids need not survive a trip through their text
    forced: tuple[int, ...]
    parked_forced: tuple[int, ...]


@dataclass(frozen=True)
class Request:
    source: ModelSource
    prompt: Any
    settings: Settings
    parked: Mapping[str, Any] | None = None  # the other kind of search's settings
    lens: str | None = None  # a tab that has no search of its own, and uses Sampling's settings
    budget: int = 200  # the prefixes that the Futures tab explores
    follow: str = ""
    follow_ends: bool = False
    side_b: SideB = field(default_factory=SideB)
    form: PromptForm | None = None  # the prompt as it was typed, if it was
    left: tuple[LeftPrompt, ...] = ()
    before_try: Request | None = None  # its prompt is the one that a suggestion replaced

    def same_start(self, other: Request) -> bool:
        """Whether both runs put the same tokens to the same model."""
        alike = (getattr(self.settings, n) == getattr(other.settings, n) for n in _ENCODING)
        return (self.source.name, self.prompt) == (other.source.name, other.prompt) and all(alike)

    def same_run(self, other: Request) -> bool:
        mine, theirs = (
            (r.source, r.prompt, r.settings, r.lens == FUTURES and r.budget) for r in (self, other)
        )
        return mine == theirs

    def with_settings(self, changes: Mapping[str, Any], unset: Iterable[str] = ()) -> Request:
        old, gone = self.settings, set(unset)
        given = {name: value for name, value in old.given.items() if name not in gone}
        settings = Settings(old.preset, **given).inherit(old.inherited).replace(**changes)
        if settings.seed is None:  # it is picked here, so that the next change keeps the noise
            settings = settings.replace(seed=new_seed())
        prompt = self.prompt
        if isinstance(prompt, Prompt) and any(
            getattr(settings, n) != getattr(old, n) for n in _ENCODING
        ):
            prompt = prompt.given
        return replace(self, prompt=prompt, settings=settings)

    def with_changes(self, changes: Mapping[str, Any]) -> Request:
        """As for `trace.rerun`: settings, and perhaps a prompt."""
        settings = dict(changes)
        prompt = settings.pop("prompt", None)
        if prompt is None:
            return self.with_settings(settings)
        mended = replace(self.with_prompt(prompt), before_try=self.before_try or self)
        return mended.with_settings(settings)

    def restored(self) -> Request:
        old = self.before_try or self
        request = self._forked(old.settings.forced_token_ids)
        return replace(request, prompt=old.prompt, form=old.form, before_try=None)

    def with_imported(self, settings: Settings) -> Request:
        """The seed and the length stay unless it sets them: many engines have no limit."""
        old = self.settings
        if settings.max_new_tokens is None and settings.max_length is None:
            steps = max(old.max_new_tokens or NEW_TOKENS, settings.min_new_tokens)
            settings = settings.replace(max_new_tokens=steps)
        if settings.seed is None:
            settings = settings.replace(seed=old.seed)
        lens = None if settings.has_beams else self.lens
        return replace(self, settings=settings, parked=None, lens=lens)

    def with_prompt(self, prompt: Any) -> Request:
        return replace(self._forked(), prompt=normalise_prompt(prompt), form=None)

    def with_form(self, old: PromptForm, new: PromptForm) -> Request:
        """An edit in the prompt's boxes. Going back to an earlier text brings its fork back."""
        parked = (self.parked or {}).get("forced_token_ids", ())
        here = LeftPrompt(old, self.prompt, self.settings.forced_token_ids, parked)
        plain = LeftPrompt(old, old.prompt, (), ())
        left = self.left if here == plain else (*self.left, here)
        there = next((p for p in left if p.form == new), LeftPrompt(new, new.prompt, (), ()))
        return replace(
            self._forked(there.forced, there.parked_forced),
            prompt=there.prompt,
            form=new,
            left=tuple(p for p in left if p.form != new)[-_LEFT_PROMPTS:],
        )

    def with_model(self, source: ModelSource) -> Request:
        if source.name == self.source.name:
            return replace(self, source=source)
        # Ids mean something else to another model, so a recorded prompt goes back to its text.
        prompt = self.prompt.given if isinstance(self.prompt, Prompt) else self.prompt
        request = self._forked().with_settings({}, unset=["eos_token_id"])
        return replace(request, source=source, prompt=prompt, form=None, left=(), before_try=None)

    def with_preset(self, preset: str | None) -> Request:
        """The engine's own defaults, with the seed, length and beam width kept."""
        old = self.settings
        if old.has_beams:
            _require_beams(preset)
        values = {name: getattr(old, name) for name in _ACROSS_PRESETS if name in old.given}
        values |= {"seed": old.seed, "max_new_tokens": old.max_new_tokens or NEW_TOKENS}
        settings = Settings(preset, num_beams=old.num_beams, **values)
        return replace(self, settings=settings, parked=None)

    def with_tab(self, tab: str, in_beams: bool) -> Request:
        request = replace(self, lens=None if tab in (SAMPLING, BEAMS) else tab)
        if in_beams == (tab == BEAMS):
            return request
        if tab == BEAMS:
            _require_beams(self.settings.preset)
        fresh = {"num_beams": 1, "do_sample": True} if in_beams else {"num_beams": 4}
        # A typed width can change the search without the tab, and leave this kind's own parked.
        if self.parked and (self.parked["num_beams"] > 1) != in_beams:
            fresh |= self.parked
        parked = {name: v for name, v in self.settings.given.items() if name in _PER_SEARCH}
        request = request.with_settings(fresh, unset=_PER_SEARCH)
        return replace(request, parked={"num_beams": self.settings.num_beams} | parked)

    def with_side_b(self, **changes: Any) -> Request:
        return replace(self, side_b=replace(self.side_b, **changes))

    def with_pin(self, pinned: bool) -> Request:
        side_b = SideB(self.side_b.model, pinned=self.settings if pinned else None)
        return replace(self, side_b=side_b)

    def start(self, model: Model) -> Run:
        # A slider should not run into an error that another slider has to clear.
        settings = inherit(self.settings, model.generation_config)
        if settings.has_beams or not settings.sampling:
            most = min(settings.num_return_sequences, settings.num_beams)
            if most < settings.num_return_sequences:
                settings = settings.replace(num_return_sequences=most)
        return Run.start(model, self.prompt, settings)

    def _forked(self, forced: tuple[int, ...] = (), parked: tuple[int, ...] = ()) -> Request:
        request = replace(self, parked=self.parked and {**self.parked, "forced_token_ids": parked})
        changes = {"forced_token_ids": forced} if forced else {}
        return request.with_settings(changes, unset=["forced_token_ids"])


def _require_beams(preset: str | None) -> None:
    if not PRESETS[preset].has("num_beams"):
        able = ", ".join(name or "none" for name, p in PRESETS.items() if p.has("num_beams"))
        raise ValueError(f"The {preset} preset has no beam search. These presets do: {able}.")
