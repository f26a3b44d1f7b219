"""Rebuild a stored run's prompt and plan."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from itertools import pairwise
from typing import Any

from torch import Tensor

from decodekit.checks import limits
from decodekit.checks.values import COUNT, Number, check_ids, flag, one_of, token_ids
from decodekit.config.options import OPTIONS, check_setting_ids
from decodekit.config.plan import Plan
from decodekit.config.presets import PRESETS, BeamRules, Preset, SavedPreset
from decodekit.config.settings import ARGUMENT, DEFAULT, PRESET, Settings
from decodekit.stages import STAGES
from decodekit.stages.base import Stage
from decodekit.stages.constraints import Constraint
from decodekit.stages.own.custom import Custom
from decodekit.storage.schema import CHAT_FORMAT, SETTING, STAGE, TWINS, check_shape, require
from decodekit.tokens.conventions import ChatFormat, Conventions, Twins
from decodekit.tokens.prefix import Prompt
from decodekit.tokens.vocabulary import ListedVocabulary, Vocabulary

# A stage's parameter is checked like the setting of its name, unless it is here.
_PARAMETERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("from_step", "last_step", "skip"), COUNT),
    **dict.fromkeys(("keep_ties", "clamp", "one_past", "exceed"), flag),
    **dict.fromkeys(("top_k", "no_repeat_ngram_size"), Number(1, whole=True)),
    "floor": Number(0, above=True),
    "ties": one_of("all", "low", "high"),
    "breaker_ids": lambda name, value: frozenset(token_ids(name, value)),
}
# The parameters that a preset can set on its stages.
_PRESET_PARAMETERS = {*_PARAMETERS, "min_keep"} - {
    "last_step",
    "top_k",
    "no_repeat_ngram_size",
    "breaker_ids",
}


def read_plan(document: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[Plan, list[str]]:
    """The plan, and notes on what this process lacks of it."""
    vocabulary, name, notes = _vocabulary(document, tensors), document["preset"], []
    require(document["max_steps"], "max_steps is 0")
    limits.check("max_steps", document["max_steps"], limits.STEPS)
    stages = tuple(_stage(stored, vocabulary) for stored in document["stages"])
    values = {}
    for setting, entry in document["settings"].items():
        check_shape(entry, SETTING, f"the setting {setting}")
        if setting in OPTIONS:
            values[setting] = entry["value"], entry["origin"]
        elif entry["origin"] != DEFAULT:
            notes.append(f"This release has no setting {setting!r:.40}, so a rerun goes without.")
    if name not in PRESETS:
        name = SavedPreset(name, _saved_preset(document, values, stages))
        notes.append(f"The preset {name!r:.40} is not registered. It has only this run's stages.")
    # A setting that is newer than the file gets its neutral value.
    settings = _settings(name, {n: (o.default, DEFAULT) for n, o in OPTIONS.items()} | values)
    check_setting_ids(settings.effective(), vocabulary.size)
    plan = Plan(settings, vocabulary, stages, document["max_steps"], document["limit_reason"])
    return plan, notes


def _vocabulary(document: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Vocabulary:
    size, ids = document["vocabulary_size"], tensors["piece_ids"].tolist()
    limits.check("The vocabulary size", size, limits.SAVED_VOCABULARY)
    data, bounds = tensors["piece_bytes"].numpy().tobytes(), [0, *tensors["piece_ends"].tolist()]
    in_order = size and bounds == sorted(bounds) and bounds[-1] == len(data)
    require(
        in_order and len(ids) == len(bounds) - 1, "the vocabulary's pieces do not fit their bytes"
    )
    check_ids("the vocabulary's pieces", ids, size)
    pieces = {i: data[start:end] for i, (start, end) in zip(ids, pairwise(bounds), strict=True)}
    return ListedVocabulary(size, pieces, document["special_ids"])


def _saved_preset(
    document: Mapping[str, Any], values: Mapping[str, tuple[Any, str]], stages: tuple[Stage, ...]
) -> Preset:
    """Rebuild a preset that is not registered, as far as its run shows it."""
    built_in = [s for s in stages if not isinstance(s, Custom) and s.name != "greedy"]
    names = ("stages" if isinstance(s, Custom) else s.name for s in stages if s.name != "greedy")
    order = tuple(dict.fromkeys([*names, "stages"]))
    chosen = {name: value for name, (value, origin) in values.items() if origin != DEFAULT}
    negative = [name for name, value in chosen.items() if type(value) in (int, float) and value < 0]
    rules = {f.name: bool(document["beam_rules"].get(f.name)) for f in fields(BeamRules)}
    has_greedy = any(s.name == "greedy" for s in stages)
    return Preset(
        order,
        frozenset(chosen),
        order,
        checks={
            name: Number(whole=type(chosen[name]) is int)
            for name in negative
            if OPTIONS[name].off_at_zero
        },
        options={
            s.name: {k: v for k, v in vars(s).items() if k in _PRESET_PARAMETERS} for s in built_in
        },
        new_tokens=document["max_steps"],
        filters_when_greedy=has_greedy,
        zero_temperature_is_greedy=has_greedy,
        beam_rules=BeamRules(**rules),
    )


def read_prompt(stored: Mapping[str, Any], vocab_size: int) -> Prompt:
    ids, source, given = tuple(stored["ids"]), tuple(stored["source"]), stored["given"]
    limits.check("The number of prompt tokens", max(len(ids), len(source)), limits.PROMPT_TOKENS)
    check_ids("the prompt", ids + source, vocab_size)
    if given and isinstance(given, list):
        item = {"role": object} if isinstance(given[0], dict) else int
        check_shape(given, [item], "the prompt as given")
    require(all(len(pair) == 2 for pair in stored["masked"]), "the padding is not in pairs")
    masked = tuple((position, token_id) for position, token_id in stored["masked"])
    check_ids("the padding", dict(masked).values(), vocab_size)
    places = [*dict(masked), *stored["unmasked"]]
    inside = max(places, default=-1) < len(source or ids) + len(masked)
    require(inside and len(dict(masked)) == len(masked), "the padding lies outside the prompt")
    unmasked, zero_types = tuple(stored["unmasked"]), stored["zero_token_types"]
    return Prompt(ids, source, given, stored["dropped"], masked, unmasked, zero_types)


def read_conventions(stored: Mapping[str, Any]) -> Conventions:
    values = {f.name: stored[f.name] for f in fields(Conventions)}
    values["model_eos_ids"] = tuple(values["model_eos_ids"])
    for name, kind, shape in (("chat", ChatFormat, CHAT_FORMAT), ("twins", Twins, TWINS)):
        if values[name] is not None:
            check_shape(values[name], shape, f"trace.conventions.{name}")
            values[name] = kind(**{key: values[name][key] for key in shape})
    return Conventions(**values)


def _settings(preset: str | None, values: dict[str, tuple[Any, str]]) -> Settings:
    require(values["seed"][0] is not None, "the seed is missing")
    stages, origin = values["stages"]
    check_shape(stages or [], [STAGE], "the setting stages")
    values["stages"] = [_custom(stage) for stage in stages or []], origin
    given = {name: value for name, (value, origin) in values.items() if origin == ARGUMENT}
    bare = Settings(preset, **given)
    as_saved = bare.inherit({name: pair for name, pair in values.items() if name not in given})
    # A default is pinned only where this release has another, so that it still yields to a preset.
    return bare.inherit(
        {
            name: (value, origin)
            for name, (value, origin) in as_saved.inherited.items()
            if origin not in (PRESET, DEFAULT)
            or (value, origin) != (getattr(bare, name), bare.origin(name))
        }
    )


def _custom(stored: Mapping[str, Any]) -> Custom:
    parameters = stored["parameters"]
    from_step = COUNT("from_step", parameters.get("from_step"))
    class_name, pairs = parameters.get("class_name", ""), parameters.get("numbers", [])
    check_shape(class_name, str, "a stage's class")
    check_shape(pairs, [list], "a stage's numbers")
    is_sound = all(len(p) == 2 and type(p[0]) is str and type(p[1]) in (int, float) for p in pairs)
    require(is_sound, "a stage's numbers are unsound")
    return Custom(stored["name"], None, class_name, tuple(map(tuple, pairs)), from_step=from_step)


def _stage(stored: Mapping[str, Any], vocabulary: Vocabulary) -> Stage:
    name = stored["name"]
    if stored["custom"]:
        return _custom(stored)
    require(name in STAGES, f"there is no stage called {name!r:.40}")
    parameters = {}
    for key, value in stored["parameters"].items():
        require(key in _PARAMETERS or key in OPTIONS, f"{name} has no parameter {key!r:.40}")
        parameters[key] = (_PARAMETERS.get(key) or OPTIONS[key].check)(key, value)
    check_setting_ids(parameters, vocabulary.size)
    if issubclass(STAGES[name], Constraint):
        parameters["vocabulary"] = vocabulary
    try:
        return STAGES[name](**parameters)
    except TypeError as error:
        raise ValueError(f"the stage {name} has the wrong parameters ({error}).") from error
