"""What the controls show: a request, fitted to its model, and any text that was refused."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from decodekit.config.plan import Plan, inherit
from decodekit.config.settings import Settings
from decodekit.engines.reading import ImportedSettings
from decodekit.models.base import Model
from decodekit.tokens.vocabulary import Vocabulary
from decodekit_widgets.keywords import read_keywords, write_keywords
from decodekit_widgets.session import knobs as k
from decodekit_widgets.session.prompt import PromptForm
from decodekit_widgets.session.request import BEAMS, SAMPLING, Request


class Draft(NamedTuple):
    text: str
    problem: str


@dataclass(frozen=True, eq=False)
class Form:
    request: Request
    settings: Settings  # with what the model's config supplies
    plan: Plan | None = None  # None until the model is there, or while the settings clash
    prompt: PromptForm | None = None
    drafts: Mapping[str, Draft] = field(default_factory=dict)  # by the name of their box
    unfolded: bool = False  # whether "More settings" is open
    marked: tuple[str, ...] = ()  # the controls that were just changed from elsewhere
    imported: ImportedSettings | str | None = None  # the last import, or why it failed
    moved: str = "temperature"  # the slider that was last moved, or else the likeliest to be
    look_ahead: bool | None = None  # None leaves it to the model

    @cached_property
    def knobs(self) -> dict[str, k.Knob]:
        return k.knobs_of(self.settings, self.plan)

    @property
    def tab(self) -> str:
        return self.request.lens or (BEAMS if self.settings.has_beams else SAMPLING)

    @property
    def looks_ahead(self) -> bool:
        """A server's time may be paid for, or shared with others."""
        is_local = self.request.source.backend != "server"
        return is_local if self.look_ahead is None else self.look_ahead

    def text(self, box: str) -> str:
        """What a slider's box or "others" holds."""
        return self.drafts[box].text if box in self.drafts else self._in_force(box)

    def typed(self, box: str, text: str) -> Request:
        if box == k.OTHERS:
            return self.request.with_settings(read_keywords(text), unset=k.others(self.settings))
        return self.request.with_settings(k.slid(box, k.read_number(k.SLIDERS[box], text)))

    def fitted(self, request: Request, model: Model | None, known: Vocabulary | None) -> Form:
        """The form for another request. A draft stays until its setting changes in another way."""
        settings, plan = request.settings, None
        if model:
            with suppress(ValueError):  # the worker meets the same error, and reports it
                settings = inherit(settings, model.generation_config)
                plan = request.start(model).plan
        prompt = request.form or PromptForm.of(request.prompt, model.vocabulary if model else known)
        new = replace(self, request=request, settings=settings, plan=plan, prompt=prompt, marked=())
        drafts = {b: d for b, d in self.drafts.items() if new._in_force(b) == self._in_force(b)}
        moved = [name for name in k.SLIDERS if new.knobs[name].value != self.knobs[name].value]
        return replace(new, drafts=drafts, moved=moved[0] if len(moved) == 1 else self.moved)

    def with_draft(self, box: str, draft: Draft | None) -> Form:
        rest = {name: other for name, other in self.drafts.items() if name != box}
        return replace(self, drafts=rest | ({box: draft} if draft else {}))

    def pointing_at(self, settings: Iterable[str]) -> Form:
        """Mark the controls of these settings, and unfold those that are out of sight."""
        marked = tuple(dict.fromkeys(filter(None, map(k.control_of, settings))))
        folded = any(name in (*k.MORE, k.OTHERS) for name in marked)
        return replace(self, marked=marked, unfolded=self.unfolded or folded)

    def _in_force(self, box: str) -> str:
        if box == k.OTHERS:
            return write_keywords(k.others(self.settings))
        return k.write_number(k.SLIDERS[box], self.knobs[box].value)
