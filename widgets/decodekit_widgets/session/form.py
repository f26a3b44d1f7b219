"""What the controls draw: the state as it reads on its model, and how the page is arranged.

Nothing that decides a result is stored here.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from decodekit.config.options import OPTIONS, Slider
from decodekit.config.plan import Plan, inherit
from decodekit.config.settings import Settings
from decodekit.engines.reading import ImportedSettings
from decodekit.models.base import Model, ModelUnavailable
from decodekit_widgets.session import knobs as k
from decodekit_widgets.state.keywords import write_keywords
from decodekit_widgets.state.own_stages import own_sliders
from decodekit_widgets.state.source import ModelSource
from decodekit_widgets.state.state import BEAMS, SAMPLING, State


class Draft(NamedTuple):
    """Text that was refused."""

    text: str
    problem: str


@dataclass(frozen=True, eq=False)
class Form:
    state: State
    settings: Settings  # with what the model's config supplies
    plan: Plan | None = None  # None until the model is there, or while the settings clash
    drafts: Mapping[str, Draft] = field(default_factory=dict)  # by the name of their box
    unfolded: bool = False  # whether "More settings" is open
    marked: tuple[str, ...] = ()  # the controls that were just changed from elsewhere
    imported: ImportedSettings | str | None = None  # the last import, or why it failed
    moved: str = "temperature"  # the slider that was last moved, or else the likeliest to be
    look_ahead: bool | None = None  # None leaves it to the model
    models: Mapping[str, ModelSource] = field(default_factory=dict)  # that have worked, by name
    failed: ModelSource | None = None  # a model that was just asked for, and did not come

    @cached_property
    def knobs(self) -> dict[str, k.Knob]:
        return k.knobs_of(self.settings, self.plan)

    @cached_property
    def sliders(self) -> dict[str, Slider]:
        """The usual ones, and those of the user's own stages."""
        return k.SLIDERS | own_sliders(self.settings)

    @property
    def tab(self) -> str:
        return self.state.view or (BEAMS if self.settings.has_beams else SAMPLING)

    @property
    def looks_ahead(self) -> bool:
        """A server's time may be paid for, or shared with others."""
        if self.settings.stages:  # one may print or draw at random, so it is not run on a guess
            return False
        is_local = self.state.source.backend != "server"
        return is_local if self.look_ahead is None else self.look_ahead

    def source_named(self, name: str) -> ModelSource:
        return self.models.get(name) or ModelSource.named(name)

    def text(self, box: str) -> str:
        """What a number's box or "others" holds."""
        return self.drafts[box].text if box in self.drafts else self._in_force(box)

    def fitted(self, state: State, model: Model | None, is_encoded: bool = False) -> Form:
        """The form for another state. A draft stays until its setting changes in another way.

        A server encodes prompts itself, and may be slow or gone. So the plan for a new prompt
        waits until the worker has asked for its tokens, which `is_encoded` says.
        """
        settings, plan, models = state.settings, None, self.models
        if model:
            models = {**models, state.source.name: state.source}
            is_encoded = is_encoded or bool(self.plan and self.state.same_start(state))
            with suppress(ValueError, ModelUnavailable):  # the worker meets and reports these
                settings = inherit(settings, model.generation_config)
                if is_encoded or model.backend != "server":
                    plan = state.start(model).plan
        new = replace(self, state=state, settings=settings, plan=plan, models=models)
        drafts = {b: d for b, d in self.drafts.items() if new._in_force(b) == self._in_force(b)}
        moved = [name for name in k.SLIDERS if new.knobs[name].value != self.knobs[name].value]
        return replace(new, drafts=drafts, moved=moved[0] if len(moved) == 1 else self.moved)

    def with_draft(self, box: str, draft: Draft | None) -> Form:
        rest = {name: other for name, other in self.drafts.items() if name != box}
        return replace(self, drafts=rest | ({box: draft} if draft else {}))

    def marking_changes(self, old: Form) -> Form:
        """Mark the controls whose settings differ, and unfold those that are out of sight."""
        changed = (n for n in OPTIONS if getattr(self.settings, n) != getattr(old.settings, n))
        controls = dict.fromkeys(filter(None, map(k.control_of, changed)))
        in_sight_first = sorted(controls, key=lambda name: name in (*k.MORE, k.OTHERS))
        marked = tuple(in_sight_first) if self.tab == old.tab else ()
        # A preset's defaults change many settings that nobody is looking for.
        chosen = {k.control_of(name) for name in (*self.settings.given, *old.settings.given)}
        folded = any(name in chosen for name in marked if name in (*k.MORE, k.OTHERS))
        return replace(self, marked=marked, unfolded=self.unfolded or folded)

    def _in_force(self, box: str) -> str:
        if box == k.OTHERS:
            return write_keywords(k.others(self.settings))
        if box == k.SEED:
            return str(self.settings.seed)
        return k.write_number(self.sliders[box], self.knobs[box].value) if box in self.knobs else ""
