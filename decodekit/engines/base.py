"""How an engine is described: one table of keys, which both writes a call and reads one."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from decodekit.checks import limits
from decodekit.checks.values import one_of
from decodekit.config.options import OPTIONS
from decodekit.config.settings import Settings
from decodekit.engines.call import CodeCall
from decodekit.stages import STAGES
from decodekit.stages.base import Stage

# Parts of the reasons why a key is left out.
NEEDS_IDS = "Only the model's tokenizer knows the ids. Pass them in"
IN_THE_PROMPT = "it changes the text, but as a part of the prompt"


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
    read: Callable[[Any], Any] = as_is  # the key's value -> the setting's; None leaves it unset
    write: Callable[[Any, Any], Any] | None = as_is  # the reverse; None if it is only read


@dataclass
class SettingsDraft:
    """The values read from a file or a request so far, before they become `Settings`."""

    data: Mapping[str, Any]
    values: dict[str, Any] = field(default_factory=dict)  # what the source states
    implied: dict[str, Any] = field(default_factory=dict)  # defaults for what it does not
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
    unmodelled: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()  # keys that decide no token; "x*" is any that starts with x
    borrowed: tuple[str, ...] = ()  # keys that it accepts, but that suggest another source
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where the preset's are not its own
    flatten: Callable[[Mapping[str, Any]], Mapping[str, Any]] = as_is  # lifts out nested keys
    nest: Callable[[dict[str, Any]], dict[str, Any]] = as_is  # the reverse: a request's body
    finish: Callable[[SettingsDraft], None] = lambda draft: None  # rules that span several keys

    # For "Copy as code" and `write_settings`
    write: Callable[[CodeCall, dict[str, Any]], str] | None = None  # is given the arguments
    adapt: Callable[[CodeCall], None] = lambda call: None  # rewrites values into ones that it has
    greedy: Mapping[str, Any] | None = None  # the values for greedy search, if not do_sample
    always_written: tuple[str, ...] = ()  # settings whose defaults there cannot be known
    no_limit: Mapping[str, Any] = field(default_factory=dict)  # the keys for no length limit
    max_entries: Mapping[str, int] = field(default_factory=dict)  # by setting
    runs_encoders: bool = False

    def knows(self, key: str) -> bool:
        return key in self.keys or key in self.unmodelled or self.ignores(key)

    def ignores(self, key: str) -> bool:
        families = tuple(name[:-1] for name in self.ignored if name.endswith("*"))
        return key in self.ignored or key.startswith(families)

    @cached_property
    def spellings(self) -> dict[str, str]:
        """Setting -> the key that it is written as."""
        return {key.setting: name for name, key in self.keys.items() if key.write}

    def values_in_effect(
        self, settings: Settings, stages: Iterable[Stage], wanted: Iterable[str]
    ) -> dict[str, Any]:
        """The `wanted` settings' values. One whose stage does not run has its neutral value."""
        running, values = {stage.name for stage in stages}, {}
        for name in wanted:
            ranks_beams = name == "length_penalty" and settings.has_beams
            if name not in STAGES or name in running or ranks_beams:
                values[name] = getattr(settings, name)
            # transformers warns of a filter's key, even a neutral one, in a greedy call.
            elif settings.sampling or self.greedy or not STAGES[name].sampling_only:
                values[name] = OPTIONS[name].default
        return values

    def arguments(self, values: Mapping[str, Any], call: CodeCall | None) -> dict[str, Any]:
        """The values under the engine's keys. `call` is None for a file, which has no prompt."""
        return {
            name: key.write(values[key.setting], call)
            for name, key in self.keys.items()
            if key.write and key.setting in values
        }

    def over_limits(self, values: Mapping[str, Any]) -> Iterator[str]:
        for name, most in self.max_entries.items():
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
    """Keys with the same name and meaning as decodekit's settings."""
    return {name: EngineKey(name) for name in names(text)}


def alias(setting: str, read: Callable[[Any], Any] = as_is) -> EngineKey:
    return EngineKey(setting, read, write=None)


def off_when_empty(text: str) -> dict[str, tuple[Any, ...]]:
    """For `unmodelled`. Null, false and anything empty always count as off."""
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
