"""How an engine is described: one table of keys, which both writes a call and reads one."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from decodekit.checks import limits
from decodekit.checks.values import one_of
from decodekit.config.settings import Settings
from decodekit.engines.call import CodeCall


class Unmodelled(Exception):
    """A key's value has no setting here. `kept` is the part of it that has."""

    def __init__(self, reason: str, kept: Any = None) -> None:
        super().__init__(reason)
        self.kept = kept


def as_is(value: Any, call: CodeCall | None = None) -> Any:
    return value


@dataclass(frozen=True)
class EngineKey:
    setting: str
    read: Callable[[Any], Any] = as_is  # its value as the setting's; None leaves that unset
    write: Callable[[Any, Any], Any] | None = as_is  # the reverse; None for a mere alias


@dataclass
class SettingsDraft:
    """A source, part of the way to `Settings`."""

    data: Mapping[str, Any]
    values: dict[str, Any] = field(default_factory=dict)  # what it says
    implied: dict[str, Any] = field(default_factory=dict)  # what holds where it says nothing
    taken: dict[str, str] = field(default_factory=dict)  # key -> setting
    left_out: dict[str, str] = field(default_factory=dict)  # key -> why

    def get(self, setting: str) -> Any:
        return self.values.get(setting, self.implied.get(setting))


@dataclass(frozen=True)
class Engine:
    name: str
    preset: str | None
    keys: Mapping[str, EngineKey]  # of several for one setting, the first that is given wins
    # Keys that change the text and have no setting, with the values at which they do nothing.
    lacks: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    quiet: tuple[str, ...] = ()  # keys that decide no token; "x*" is any that starts with x
    borrowed: tuple[str, ...] = ()  # keys that it accepts, but that suggest another source
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where the preset's are not its own
    flatten: Callable[[Mapping[str, Any]], Mapping[str, Any]] = as_is
    nest: Callable[[dict[str, Any]], dict[str, Any]] = as_is  # the reverse: a request's body
    finish: Callable[[SettingsDraft], None] = lambda draft: None  # rules that span several keys

    # For "Copy as code" and `write_settings`
    write: Callable[[CodeCall, dict[str, Any]], str] | None = None  # is given the arguments
    adapt: Callable[[CodeCall], None] = lambda call: None  # says the same with settings that it has
    greedy: Mapping[str, Any] | None = None  # how to ask for it, if not with do_sample
    spells_out: tuple[str, ...] = ()  # settings whose defaults cannot be known, so always written
    no_limit: Mapping[str, Any] = field(default_factory=dict)  # how to ask for any length
    most: Mapping[str, int] = field(default_factory=dict)  # entries that it takes in a setting
    runs_encoders: bool = False

    def knows(self, key: str) -> bool:
        return key in self.keys or key in self.lacks or self.is_quiet(key)

    def is_quiet(self, key: str) -> bool:
        families = tuple(name[:-1] for name in self.quiet if name.endswith("*"))
        return key in self.quiet or key.startswith(families)

    @cached_property
    def spellings(self) -> dict[str, str]:
        """Setting -> the key that it is written as."""
        return {key.setting: name for name, key in self.keys.items() if key.write}

    def arguments(self, values: Mapping[str, Any], call: CodeCall | None) -> dict[str, Any]:
        """There is no call for a file, which serves any prompt."""
        return {
            name: key.write(values[key.setting], call)
            for name, key in self.keys.items()
            if key.write and key.setting in values
        }

    def over_limits(self, values: Mapping[str, Any]) -> Iterator[str]:
        for name, most in self.most.items():
            if (count := len(values.get(name, ()))) > most:
                limit = f"{self.name} refuses more than {most:,} entries in {name}"
                yield f"{limit}; this has {count:,}."

    def request_fields(self, settings: Settings) -> dict[str, Any]:
        """The given settings, to add to a request. Those that it has no key for are left out."""
        named = {self.spellings[n]: v for n, v in settings.given.items() if n in self.spellings}
        # No setting that a finding suggests needs the call in order to be written.
        fields = {name: (self.keys[name].write or as_is)(v, None) for name, v in named.items()}
        return self.nest(json.loads(json.dumps(fields))) if fields else {}


def names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def same(text: str) -> dict[str, EngineKey]:
    """Keys that are spelt and meant as here."""
    return {name: EngineKey(name) for name in names(text)}


def alias(setting: str, read: Callable[[Any], Any] = as_is) -> EngineKey:
    return EngineKey(setting, read, write=None)


def off_when_empty(text: str) -> dict[str, tuple[Any, ...]]:
    """For `lacks`. Null, false and anything empty always count as off."""
    return dict.fromkeys(names(text), ())


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def read_length(value: Any) -> Any:
    """A negative length is no limit."""
    return limits.OPEN_ENDED_STEPS if is_number(value) and value < 0 else value


def read_switch(name: str, value: Any) -> bool:
    """The text "false" must not pass for on."""
    return bool(one_of(False, True)(name, value)) if value is not None else False


def read_seed(value: Any) -> Any:
    return None if is_number(value) and (value < 0 or value == 2**32 - 1) else value


def read_stops(value: Any) -> Any:
    return [stop for stop in value if stop != ""] if isinstance(value, list) else value or []


def read_mirostat(value: Any) -> Any:
    if value == 1:
        raise Unmodelled("only version 2 of Mirostat is modelled")
    return value


SCHEMA = EngineKey("json_schema", write=lambda schema, _: json.loads(schema))


def read_only_ids(entries: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Biases by token id. Those that name text instead are reported."""
    pairs = list(entries)
    by_id = {k: bias for k, bias in pairs if not isinstance(k, str) or k.isdecimal()}
    if any(key not in by_id for key, _ in pairs):
        raise Unmodelled(f"some entries are text. {NEEDS_IDS} logit_bias", by_id)
    return by_id


NEEDS_IDS = "Only the model's tokenizer knows the ids. Pass them in"
