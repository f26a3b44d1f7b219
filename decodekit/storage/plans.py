"""Rebuild a stored run's prompt and plan."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

from torch import Tensor

from decodekit.checks import limits
from decodekit.checks.values import COUNT, Number, check_ids, flag, one_of, token_ids
from decodekit.config.options import OPTIONS, check_setting_ids
from decodekit.config.plan import Plan
from decodekit.config.settings import ARGUMENT, DEFAULT, PRESET, Settings
from decodekit.stages import STAGES
from decodekit.stages.base import Custom, Stage
from decodekit.storage.schema import SETTING, STAGE, check_shape, require
from decodekit.tokens.prefix import Prompt
from decodekit.tokens.vocabulary import Vocabulary

# A stage's parameter is checked like the setting of its name, unless it is here.
_PARAMETERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("from_step", "last_step", "skip"), COUNT),
    **dict.fromkeys(("keep_ties", "clamp", "one_past", "exceed"), flag),
    **dict.fromkeys(("top_k", "no_repeat_ngram_size"), Number(1, whole=True)),
    "floor": Number(0, above=True),
    "ties": one_of("all", "low", "high"),
    "breaker_ids": lambda name, value: frozenset(token_ids(name, value)),
}


def read_plan(document: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Plan:
    data, ends = tensors["piece_bytes"].numpy().tobytes(), tensors["piece_ends"]
    limits.check("The vocabulary size", len(ends), limits.STEP_LOGITS)
    bounds = [0, *ends.tolist()]
    in_order = len(ends) and bounds == sorted(bounds) and bounds[-1] == len(data)
    require(in_order, "the vocabulary's pieces do not fit their bytes")
    pieces = [data[start:end] for start, end in pairwise(bounds)]
    vocabulary = Vocabulary(len(pieces), pieces, document["special_ids"])
    require(document["max_steps"], "max_steps is 0")
    limits.check("max_steps", document["max_steps"], limits.STEPS)
    settings = _settings(document["preset"], document["settings"])
    check_setting_ids(settings.effective(), vocabulary.size)
    stages = tuple(_stage(stored, vocabulary.size) for stored in document["stages"])
    return Plan(settings, vocabulary, stages, document["max_steps"], document["limit_reason"])


def read_prompt(stored: Mapping[str, Any], vocab_size: int) -> Prompt:
    ids, source, given = tuple(stored["ids"]), tuple(stored["source"]), stored["given"]
    limits.check("The number of prompt tokens", max(len(ids), len(source)), limits.PROMPT_TOKENS)
    check_ids("the prompt", ids + source, vocab_size)
    if given and isinstance(given, list):
        item = {"role": object, "content": object} if isinstance(given[0], dict) else int
        check_shape(given, [item], "the prompt as given")
    return Prompt(ids, source, given, stored["dropped"])


def _settings(preset: str | None, stored: Mapping[str, Any]) -> Settings:
    for name, entry in stored.items():
        check_shape(entry, SETTING, f"the setting {name}")
    values = {name: (entry["value"], entry["origin"]) for name, entry in stored.items()}
    require(values.get("seed", [None])[0] is not None, "the seed is missing")
    stages, origin = values.get("stages", ([], DEFAULT))
    check_shape(stages, [STAGE], "the setting stages")
    values["stages"] = [_custom(stage) for stage in stages], origin
    given = {name: value for name, (value, origin) in values.items() if origin == ARGUMENT}
    require("preset" not in given and "self" not in given, "a setting has a reserved name")
    bare = Settings(preset, **given)
    then = bare.inherit({name: pair for name, pair in values.items() if name not in given})
    # A default is pinned only where this release has another, so that it still yields to a preset.
    return bare.inherit(
        {
            name: (value, origin)
            for name, (value, origin) in then.inherited.items()
            if origin not in (PRESET, DEFAULT)
            or (value, origin) != (getattr(bare, name), bare.origin(name))
        }
    )


def _custom(stored: Mapping[str, Any]) -> Custom:
    from_step = COUNT("from_step", stored["parameters"].get("from_step"))
    return Custom(stored["name"], from_step=from_step)


def _stage(stored: Mapping[str, Any], vocab_size: int) -> Stage:
    name = stored["name"]
    if stored["custom"]:
        return _custom(stored)
    require(name in STAGES, f"there is no stage called {name!r:.40}")
    parameters = {}
    for key, value in stored["parameters"].items():
        require(key in _PARAMETERS or key in OPTIONS, f"{name} has no parameter {key!r:.40}")
        parameters[key] = (_PARAMETERS.get(key) or OPTIONS[key].check)(key, value)
    check_setting_ids(parameters, vocab_size)
    try:
        return STAGES[name](**parameters)
    except TypeError as error:
        raise ValueError(f"the stage {name} has the wrong parameters ({error}).") from error
