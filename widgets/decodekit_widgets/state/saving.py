"""A state from a call, as plain data, and back. Data may come from anyone, and is checked."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from decodekit.analysis.futures.search import BUDGET
from decodekit.checks.values import expect, flag, text, token_ids, unknown
from decodekit.config.settings import Settings
from decodekit.models.prompts import normalise_prompt
from decodekit.tokens.prefix import Prompt
from decodekit_widgets.state.conversation import Conversation, ExactTokens
from decodekit_widgets.state.rules import RULES, RuleText
from decodekit_widgets.state.source import ModelSource
from decodekit_widgets.state.state import COMPARE, FUTURES, NEW_TOKENS, SAME, Branches, SideB, State

Data = dict[str, Any]
_LONGEST_NAME = 400  # of a model, so that a button can show all of what it would load


def opening_state(
    base: State,
    prompt: Any,
    settings: Settings | None,
    values: Mapping[str, Any],
    has_length: bool = False,
) -> State:
    """The state that the arguments of `explore` stand for."""
    state = base if prompt is None else base.with_prompt(prompt)
    merged = Settings.merge(state.settings if settings is None else settings, values)
    if merged.max_new_tokens is None and "max_length" not in merged.given and not has_length:
        merged = merged.replace(max_new_tokens=max(NEW_TOKENS, len(merged.forced_token_ids)))
    return state.with_all_settings(merged)


def as_data(state: State) -> Data:
    """A user's own stages are code, so only their numbers are kept."""
    conversation, side_b, prompt = state.conversation, state.side_b, state.prompt
    ids = prompt.input_ids if isinstance(prompt, Prompt) else prompt
    return {
        "model": state.source.name,
        "backend": state.source.backend,
        "turns": [dict(turn) for turn in conversation.turns],
        "chat": conversation.chat,
        "template": conversation.template,
        "ids": list(ids) if ids and isinstance(ids[0], int) else None,
        "from_ids": conversation.given != conversation.written,  # the text only spells them
        "settings": _settings_data(state.choices),
        "rule": state.rule,
        "rules": {name: [held.text, held.value] for name, held in state.rules.items()},
        "branches": {place: vars(held) for place, held in state.branches.items()},
        "aside": {key: _values_data(held) for key, held in state.aside.items()},
        "view": state.view,
        "budget": state.budget,
        "follow": state.follow,
        "follow_ends": state.follow_ends,
        "pasted": state.pasted,
        "shows_pasted": state.shows_pasted,
        "side_b": vars(side_b) | {"pinned": side_b.pinned and _settings_data(side_b.pinned)},
    }


def from_data(data: Any, base: State) -> State:
    """What the data does not say is as in `base`, and so are the user's own stages."""
    known = as_data(base)
    expect(data, Mapping, "a dict as the explorer's state")
    if stray := [key for key in data if key not in known]:
        raise unknown("part of the explorer's state", stray[0], known)
    try:
        return _read(known | dict(data), base)
    except (TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(f"The explorer's state is damaged ({error}).") from None


def _read(data: Data, base: State) -> State:
    if data["view"] not in (None, FUTURES, COMPARE):
        raise unknown("view", data["view"], (FUTURES, COMPARE))
    if stray := [name for name in (*data["rules"], data["rule"]) if name and name not in RULES]:
        raise unknown("rule", stray[0], RULES)
    source, side_b = _source(data["model"]), data["side_b"]
    if source.backend != "server":
        source = replace(source, backend=text("backend", data["backend"]))
    state = State(
        source,
        choices=_settings(data["settings"], base),
        rule=data["rule"] or "",
        rules={name: _rule_text(name, *held) for name, held in data["rules"].items()},
        branches={place: _branches(**held) for place, held in data["branches"].items()},
        aside={key: dict(Settings(**held).given) for key, held in data["aside"].items()},
        view=data["view"],
        budget=BUDGET("budget", data["budget"]),
        follow=text("follow", data["follow"]),
        follow_ends=flag("follow_ends", data["follow_ends"]),
        pasted=text("the pasted output", data["pasted"]),
        shows_pasted=flag("shows_pasted", data["shows_pasted"]),
        side_b=SideB(
            _source(side_b["model"]).name,
            SAME if side_b["preset"] == SAME else Settings(side_b["preset"]).preset,
            text("B's changes", side_b["changes"]),
            side_b["pinned"] and _settings(side_b["pinned"], base),
        ),
        dismissed=base.dismissed,
    )
    return replace(state, conversation=_conversation(data, state, base)).with_settings({})


def _conversation(data: Data, state: State, base: State) -> Conversation:
    turns = normalise_prompt(list(data["turns"]))
    if not (turns and all(isinstance(t, dict) and isinstance(t["role"], str) for t in turns)):
        raise ValueError("The turns must be one or more chat messages.")
    chat, template = flag("chat", data["chat"]), text("the template", data["template"])
    conversation = Conversation(tuple(turns), chat, template)
    if data["ids"] is None:
        return conversation
    if all(data[key] == known for key, known in as_data(base).items() if key in ("ids", "turns")):
        return replace(conversation, tokens=base.conversation.tokens)  # with what was recorded
    ids, written = token_ids("the prompt", data["ids"]), conversation.written
    if not flag("from_ids", data["from_ids"]):
        tokens = ExactTokens(Prompt(ids, given=written), written, state.encoder)
    else:
        tokens = ExactTokens(list(ids), None if turns[-1].get("content") is None else written)
    return replace(conversation, tokens=tokens)


def _source(name: Any) -> ModelSource:
    if not (0 < len(text("the model's name", name)) <= _LONGEST_NAME and name.isprintable()):
        raise ValueError(f"{name[:60]!r} is not a model's name.")
    return ModelSource.named(name)


def _rule_text(name: str, typed: Any, value: Any) -> RuleText:
    read = RuleText.typed(name, text("a rule", typed))
    return read if value is None else RuleText(typed, getattr(Settings(**{name: value}), name))


def _branches(forks: Any, chosen: Any, boxes: Any) -> Branches:
    forks, boxes = (tuple(token_ids("a fork", ids) for ids in each) for each in (forks, boxes))
    return Branches(tuple(filter(None, forks)), token_ids("a fork", chosen), boxes)


def _values_data(values: Mapping[str, Any]) -> Data:
    return {name: value for name, value in values.items() if name != "stages"}


def _settings_data(settings: Settings) -> Data:
    given = _values_data(settings.given) | settings.own_numbers
    inherited = _values_data(settings.inherited)
    return {"preset": settings.preset, "given": given, "inherited": inherited}


def _settings(data: Data, base: State) -> Settings:
    own = base.choices
    preset = own.preset if data["preset"] == own.preset else data["preset"]  # a saved trace's own
    given: Data = _values_data(data["given"]) | ({"stages": own.stages} if own.stages else {})
    given = {n: v for n, v in given.items() if "." not in n or n in own.own_numbers}
    inherited = {n: (v, text("an origin", origin)) for n, (v, origin) in data["inherited"].items()}
    return Settings(preset, **given).inherit(inherited)
