"""All that a person has chosen in an explorer, as one immutable value."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from decodekit.config.options import OPTIONS
from decodekit.config.plan import Plan, inherit
from decodekit.config.presets import PRESETS
from decodekit.config.settings import Settings
from decodekit.draw.noise import new_seed
from decodekit.loop import Run
from decodekit.models.base import Model
from decodekit.stages import STAGES
from decodekit_widgets.state.conversation import Conversation
from decodekit_widgets.state.rules import RULES, RuleText
from decodekit_widgets.state.source import ModelSource

SAMPLING, BEAMS, FUTURES, COMPARE = "Sampling", "Beams", "Futures", "Compare"
TABS = {
    SAMPLING: "Why this token?",
    BEAMS: "Why this beam?",
    FUTURES: "What else could it have said?",
    COMPARE: "What would another setting do?",
}
SAME, LOW_PRECISION = "same as A", "A in bfloat16"
NEW_TOKENS = 32
FORK = "forced_token_ids"
LACKING = "lacking"  # in `aside`, the settings that the preset does not have

# Sampling and beam search each keep their own values of these. The tabs share the rest.
_PER_SEARCH = frozenset(
    {"num_beams", "num_return_sequences", "do_sample", "stochastic_beams", "length_penalty"}
    | {"early_stopping"}
    | {name for name, stage in STAGES.items() if stage.sampling_only}
)
_ENCODING = ("max_input_length", "chat_template_kwargs")
# A settings file says nothing against these, and no engine has a default for the longer list.
_ACROSS_IMPORTS = (*_ENCODING, "stages", "max_trace_bytes")
_ACROSS_PRESETS = (
    *(*_ACROSS_IMPORTS, "num_return_sequences", "eos_token_id", "stop_strings", "logit_bias"),
    *("suppress_tokens", "begin_suppress_tokens", "allowed_token_ids", "bad_words_ids"),
)

Ids = tuple[int, ...]


@dataclass(frozen=True)
class SideB:
    """Side B of the Compare tab, as changes to side A."""

    model: str = SAME
    preset: str | None = SAME
    changes: str = ""
    pinned: Settings | None = None  # stands in for A's settings


@dataclass(frozen=True)
class Branches:
    """Where a person has gone from one prompt, on one model and in one kind of search."""

    forks: tuple[Ids, ...] = ()  # the tokens that each one forces
    chosen: Ids = ()  # one of them; none is the original
    boxes: tuple[Ids, ...] = ()  # in Futures, those that were explored further


@dataclass(frozen=True)
class State:
    """A change sets aside what no longer applies, so that going back brings it back."""

    source: ModelSource
    conversation: Conversation = field(default_factory=Conversation)
    choices: Settings = field(default_factory=Settings)  # all but the fork and the rule
    rule: str = ""  # which of `rules` the output must follow
    rules: Mapping[str, RuleText] = field(default_factory=dict)
    branches: Mapping[str, Branches] = field(default_factory=dict)  # by `place`
    # Settings that belong to the other kind of search, to another model or to another preset.
    aside: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    view: str | None = None  # Futures or Compare, the tabs that look at Sampling's settings
    budget: int = 200  # the prefixes that the Futures tab explores
    follow: str = ""
    follow_ends: bool = False
    pasted: str = ""  # an output from elsewhere
    shows_pasted: bool = False  # until a setting changes, or a fork is chosen
    side_b: SideB = field(default_factory=SideB)
    dismissed: frozenset[str] = frozenset()  # saved work that was restored or discarded

    @classmethod
    def of(cls, source: ModelSource, prompt: Any, settings: Settings) -> State:
        return cls(source, choices=settings).with_prompt(prompt).with_all_settings(settings)

    @cached_property
    def settings(self) -> Settings:
        more: dict[str, Any] = {FORK: self.here.chosen, self.rule: self.rule_text.value}
        return self.choices.replace(**{name: value for name, value in more.items() if value})

    @property
    def rule_text(self) -> RuleText:
        return self.rules.get(self.rule, RuleText())

    @property
    def pasted_on_show(self) -> str:
        return self.pasted if self.shows_pasted and self.view != FUTURES else ""

    @property
    def place(self) -> str:
        search = BEAMS if self.choices.has_beams else SAMPLING
        return f"{self.source.name} {search} {self.conversation.digest}"

    @property
    def here(self) -> Branches:
        return self.branches.get(self.place, Branches())

    @property
    def prompt(self) -> Any:
        """What the model is given, unless the conversation has a template of its own."""
        if not (exact := self.conversation.exact):
            return self.conversation.written
        # Ids mean something else to another model, so a recorded prompt goes back to its text.
        return exact.prompt if exact.encoder == self.encoder else self.conversation.given

    @property
    def encoder(self) -> tuple[Any, ...]:
        """What decides the prompt's tokens."""
        return self.source.name, *(getattr(self.choices, name) for name in _ENCODING)

    def same_start(self, other: State) -> bool:
        """Whether both runs put the same tokens to the same model."""
        mine, theirs = ((s.encoder, s.prompt, s.conversation.own_template) for s in (self, other))
        return mine == theirs

    def same_run(self, other: State) -> bool:
        mine, theirs = (
            (
                s.source,
                s.settings,
                s.rule_text.problem,
                s.view == FUTURES and (s.budget, s.here.boxes),
                s.pasted_on_show,
            )
            for s in (self, other)
        )
        return mine == theirs and self.same_start(other)

    def start(self, model: Model) -> Run:
        if self.rule_text.problem:
            raise ValueError(self.rule_text.problem)
        # A slider should not run into an error that another slider has to clear.
        settings = inherit(self.settings, model.generation_config)
        if settings.has_beams or not settings.sampling:
            most = min(settings.num_return_sequences, settings.num_beams)
            if most < settings.num_return_sequences:
                settings = settings.replace(num_return_sequences=most)
        has_template = self.conversation.own_template
        can_chat = model.vocabulary.has_chat_template or settings.chat_template_kwargs
        if self.conversation.chat and not (has_template or can_chat):
            raise ValueError("This model has no chat template. Untick “chat” to send plain text.")
        prompt = self.conversation.through_template() if has_template else self.prompt
        return Run.start(model, prompt, settings)

    def with_settings(self, changes: Mapping[str, Any], unset: Collection[str] = ()) -> State:
        merged = _without(self.choices, unset).replace(**changes)
        return self._with_all(merged, named=changes)

    def with_all_settings(self, settings: Settings) -> State:
        return self._with_all(settings, named=(FORK, *RULES))

    def with_changes(self, changes: Mapping[str, Any]) -> State:
        """As for `trace.rerun`: settings, and perhaps a prompt."""
        settings = dict(changes)
        prompt = settings.pop("prompt", None)
        return (self if prompt is None else self.with_prompt(prompt)).with_settings(settings)

    def with_click(self, changes: Mapping[str, Any], shown: Plan | None) -> State:
        """A fork or a cure. The length grows to that of a pasted text, and to hold a fork."""
        limit = self.choices.max_new_tokens or (shown.max_steps if shown else 0)
        needed = shown.max_steps if shown and self.pasted_on_show else 0
        if len(changes.get(FORK, ())) > limit:
            needed = max(needed, len(changes[FORK]) + NEW_TOKENS)
        longer = {"max_new_tokens": needed} if needed > limit else {}
        # A fork is one text, which the Sampling tab shows.
        view = None if self.view == FUTURES else self.view
        return replace(self, view=view, shows_pasted=False)._with_suggestion({**longer, **changes})

    def _with_suggestion(self, changes: Mapping[str, Any]) -> State:
        """A finding knows only what was sent. The turns that were waiting stay in front of it."""
        state, old = self.with_changes(changes), self.conversation
        if old.chat or not state.conversation.chat:
            return state
        turns = (*old.turns[:-1], *state.conversation.turns)
        return replace(state, conversation=replace(state.conversation, turns=turns))

    def with_prompt(self, prompt: Any) -> State:
        conversation = self.conversation.with_prompt(prompt, self.encoder)
        return replace(self, conversation=conversation).with_fork(())

    def with_fork(self, forced: Ids) -> State:
        forks = dict.fromkeys([*self.here.forks, forced] if forced else self.here.forks)
        here = replace(self.here, forks=tuple(forks), chosen=forced)
        return replace(self._with_here(here), shows_pasted=False)

    def with_pasted(self, text: str, in_beams: bool) -> State:
        """It is one text, which the Sampling tab shows."""
        state = self.with_tab(SAMPLING, in_beams) if in_beams or self.view == FUTURES else self
        return replace(state.with_fork(()), pasted=text, shows_pasted=bool(text))

    def with_box_explored(self, start: Ids) -> State:
        return self._with_here(replace(self.here, boxes=(*self.here.boxes, start)))

    def with_rule_text(self, text: str) -> State:
        if not self.rule:
            raise ValueError("Choose JSON schema or regex under “output” first.")
        rules = {**self.rules, self.rule: RuleText.typed(self.rule, text)}
        return replace(self, rules=rules, shows_pasted=False)

    def with_model(self, source: ModelSource) -> State:
        if source.name == self.source.name:
            return replace(self, source=source)
        leaving, entering = (f"model {s.name}" for s in (self.source, source))
        state = self._swapped(["eos_token_id"], leaving, entering, {})
        aside = {key: held for key, held in state.aside.items() if held or key != leaving}
        return replace(state, source=source, aside=aside)

    def with_preset(self, preset: str | None) -> State:
        """The engine's own defaults. The seed, the length, the width and the task stay."""
        old = self.choices
        if old.has_beams:
            _require_beams(preset)
        task = {**self.aside.get(LACKING, {}), **_given(old, _ACROSS_PRESETS)}
        lacking = {name: task.pop(name) for name in list(task) if not PRESETS[preset].has(name)}
        task |= {"seed": old.seed, "max_new_tokens": old.max_new_tokens or NEW_TOKENS}
        choices = Settings(preset, num_beams=old.num_beams, **task)
        aside = self._aside_for_new_engine(lacking)
        return replace(self, choices=choices, aside=aside, shows_pasted=False)

    def with_imported(self, settings: Settings) -> State:
        """The seed and the length stay unless it sets them: many engines have no limit."""
        old = self.choices
        kept: dict[str, Any] = _given(old, _ACROSS_IMPORTS) | {"seed": old.seed}
        if settings.max_length is None:
            kept["max_new_tokens"] = max(old.max_new_tokens or NEW_TOKENS, settings.min_new_tokens)
        unsaid = {
            name: v for name, v in kept.items() if getattr(settings, name) == OPTIONS[name].default
        }
        view = None if settings.has_beams else self.view
        state = replace(self, view=view, aside=self._aside_for_new_engine({}))
        return state._with_all(settings.replace(**unsaid))

    def with_tab(self, tab: str, in_beams: bool) -> State:
        """`in_beams` is the search on show, which the model's config can decide."""
        state = replace(self, view=None if tab in (SAMPLING, BEAMS) else tab)
        if in_beams == (tab == BEAMS):
            return state
        if in_beams:
            return state._swapped(_PER_SEARCH, BEAMS, SAMPLING, {"num_beams": 1, "do_sample": True})
        _require_beams(self.choices.preset)
        return state._swapped(_PER_SEARCH, SAMPLING, BEAMS, {"num_beams": 4})

    def with_side_b(self, **changes: Any) -> State:
        return replace(self, side_b=replace(self.side_b, **changes))

    def with_pin(self, pinned: bool) -> State:
        return self.with_side_b(pinned=self.settings if pinned else None)

    def _with_all(self, settings: Settings, named: Collection[str] = ()) -> State:
        """File the fork and the rule in their own places. Only a name switches either off."""
        if settings.json_schema and settings.regex:
            raise ValueError("json_schema and regex each describe the whole text. Give only one.")
        choices = _without(settings, (FORK, *RULES), inherited=True)
        if choices.seed is None:  # it is picked here, so that the next change keeps the noise
            choices = choices.replace(seed=new_seed())
        state = replace(self, choices=choices, rule="" if self.rule in named else self.rule)
        state = replace(state, shows_pasted=self.shows_pasted and choices == self.choices)
        for name in RULES:
            if value := getattr(settings, name):
                is_held = name in self.rules and self.rules[name].value == value
                rules = self.rules if is_held else {**self.rules, name: RuleText.of(name, value)}
                state = replace(state, rule=name, rules=rules)
        forced = settings.forced_token_ids
        return state.with_fork(forced) if forced or FORK in named else state

    def _with_here(self, here: Branches) -> State:
        others = {place: held for place, held in self.branches.items() if place != self.place}
        return replace(self, branches=others | ({} if here == Branches() else {self.place: here}))

    def _swapped(
        self, names: Collection[str], leaving: str, entering: str, fresh: Mapping[str, Any]
    ) -> State:
        aside = {**self.aside, leaving: _given(self.choices, names)}
        return replace(self.with_settings(aside.pop(entering, fresh), unset=names), aside=aside)

    def _aside_for_new_engine(self, lacking: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
        """The other search starts from the new defaults too, but keeps its width."""
        aside = {k: held for k, held in self.aside.items() if k not in (SAMPLING, BEAMS, LACKING)}
        if width := self.aside.get(BEAMS, {}).get("num_beams"):
            aside[BEAMS] = {"num_beams": width}
        return aside | ({LACKING: lacking} if lacking else {})


def _given(settings: Settings, names: Iterable[str]) -> dict[str, Any]:
    return {name: settings.given[name] for name in names if name in settings.given}


def _without(settings: Settings, names: Collection[str], inherited: bool = False) -> Settings:
    given = {name: value for name, value in settings.given.items() if name not in names}
    kept = {n: pair for n, pair in settings.inherited.items() if not (inherited and n in names)}
    return Settings(settings.preset, **given).inherit(kept)


def _require_beams(preset: str | None) -> None:
    if not PRESETS[preset].has("num_beams"):
        able = ", ".join(name or "none" for name, p in PRESETS.items() if p.has("num_beams"))
        raise ValueError(f"The {preset} preset has no beam search. These presets do: {able}.")
