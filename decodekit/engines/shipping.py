"""The keys and values that make an engine decode as some settings do, or why none can.

The result is read back, and its stages are compared with those of the settings.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from decodekit.checks import limits
from decodekit.checks.wording import listing, warn
from decodekit.config.options import OPTIONS, setting_ids
from decodekit.config.plan import make_plan, switched_on, waits
from decodekit.config.presets import PRESETS
from decodekit.config.settings import ARGUMENT, IMPORTED, UNKNOWN, Settings
from decodekit.engines.base import Engine
from decodekit.engines.differences import order_differences, prompt_differences, stop_differences
from decodekit.engines.llama_cpp import all_samplers
from decodekit.engines.reading import import_settings
from decodekit.stages.bans import LogitBias, SuppressTokens
from decodekit.stages.base import Stage
from decodekit.tokens.vocabulary import Vocabulary

# The output's length, format and end. A file keeps its values unless the settings state them.
_TASK_SETTINGS = (
    *("max_new_tokens", "max_length", "stop_strings", "eos_token_id", "json_schema", "regex"),
    *("num_return_sequences", "max_input_length", "chat_template_kwargs", "seed"),
)
# Some models work only with these, so a file keeps its values in the same way.
_MODEL_SETTINGS = ("forced_bos_token_id", "forced_eos_token_id", "begin_suppress_tokens")
# A model's files often set these, so even their neutral values are written.
_ALWAYS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)
# An engine needs no key for these, if its stages come out the same.
_SHOWN_BY_STAGES = ("do_sample", "order", "penalize_prompt", "repeat_last_n", "min_keep")
# Parameters of a stage that decide only exact ties, or that are compared apart.
_NOT_COMPARED = ("keep_ties", "ties", "exceed", "clamp", "penalize_prompt", "skip", "last_step")
_BANNING_BIAS = -100  # the lowest that an OpenAI-style request takes


class FileChanges(NamedTuple):
    fields: dict[str, Any]  # the engine's keys, with their values
    replaced: set[str]  # the settings whose old keys are removed
    no_limit: Mapping[str, Any]  # for a file that is left with no length of its own


def file_changes(settings: Settings, engine: Engine, present: Mapping[str, Any]) -> FileChanges:
    """`present` has the settings that the file states. Task settings that match are kept."""
    if any(settings.origin(name) == UNKNOWN for name in OPTIONS):
        raise ValueError(
            "These settings came with a text or a reply, and some of them are unknown. State the "
            "ones that you want, with dk.Settings(...)."
        )
    same = {name for name, value in present.items() if value == getattr(settings, name)}
    stages, stated = _stages(settings), _task_values(settings, engine, same)
    values = _decoding_values(settings, stages, engine) | stated
    keys = engine.spellings
    is_on = {name for name, value in values.items() if value != OPTIONS[name].default}
    if lacking := [n for n in values if n in is_on and n not in (*keys, *_SHOWN_BY_STAGES)]:
        raise _refusal(settings, engine, [f"there is no key for {listing(lacking)}."])
    wanted = {*is_on, *stated, *_ALWAYS, *engine.always_written}
    fields = engine.arguments({n: v for n, v in values.items() if n in wanted}, None)
    fields = {key: value for key, value in fields.items() if value is not None}
    if "stop_token_ids" in fields:  # they add to the model's own, unless that is ignored
        fields["ignore_eos"] = settings.origin("eos_token_id") != IMPORTED
    if values.get("max_new_tokens") == limits.OPEN_ENDED_STEPS:
        del fields[keys["max_new_tokens"]]
        fields |= engine.no_limit
    fields = json.loads(json.dumps(fields, default=dict))
    if problems := [
        *engine.over_limits(values),
        *_read_back_differences(settings, stages, fields, engine),
    ]:
        raise _refusal(settings, engine, problems)
    replaced = ({*OPTIONS} - {*_TASK_SETTINGS, *_MODEL_SETTINGS}) | {*stated} | is_on
    replaced |= settings.given.keys() & {*_MODEL_SETTINGS}
    replaced |= {"max_new_tokens"} if "max_length" in stated else set()
    if not settings.sampling and "num_return_sequences" not in same:  # greedy may refuse it
        replaced.add("num_return_sequences")
    # The short default lengths of decodekit, transformers and vLLM are not written as a limit.
    lengths = (
        settings.max_new_tokens or settings.engine.new_tokens,
        PRESETS[engine.preset].new_tokens,
    )
    return FileChanges(
        fields, replaced, engine.no_limit if limits.OPEN_ENDED_STEPS in lengths else {}
    )


def _refusal(settings: Settings, engine: Engine, problems: list[str]) -> ValueError:
    advice = f" Choose settings under preset={engine.preset!r}, which follows its rules."
    return ValueError(
        f"These settings cannot be written for {engine.name}: {' Also, '.join(problems)}"
        + advice * (settings.preset != engine.preset)
    )


def _stages(settings: Settings) -> list[Stage]:
    """The stages that affect which token is chosen."""
    ids = (i for _, some in setting_ids(settings.effective()) for i in some)
    size = max(max(ids, default=0) + 1, settings.num_beams)
    # Every engine applies a constraint first, and compiling one would need the tokenizer.
    bare = settings.replace(json_schema=None, regex=None, eos_token_id=0)
    bare = bare.replace(max_new_tokens=settings.max_new_tokens or settings.min_new_tokens + 1)
    stages = list(make_plan(bare, Vocabulary(size), 1).stages)
    if stages and stages[-1].name == "greedy":  # a cut just before it leaves the best token
        while stages[1:] and stages[-2].sampling_only and stages[-2].value_acts_as == "cut":
            del stages[-2]
    return stages


def _task_values(settings: Settings, engine: Engine, same: set[str]) -> dict[str, Any]:
    """The task settings that the user chose. A seed means nothing to another engine."""
    chosen = (
        n for n in _TASK_SETTINGS if n != "seed" and settings.origin(n) in (ARGUMENT, IMPORTED)
    )
    stated = {name: getattr(settings, name) for name in chosen if name not in same}
    if settings.origin("max_new_tokens") == IMPORTED:  # it is only its source's default
        stated.pop("max_new_tokens", None)
    if settings.max_new_tokens and "max_new_tokens" in settings.given:
        stated.pop("max_length", None)
    stated = {name: value for name, value in stated.items() if value is not None}
    eos, key = stated.get("eos_token_id"), engine.spellings.get("eos_token_id")
    if eos == () and key != "stop_token_ids":
        raise _refusal(settings, engine, ["eos_token_id cannot be switched off there."])
    if eos and settings.origin("eos_token_id") == IMPORTED and key == "eos_token_id":
        raise _refusal(settings, engine, ["eos_token_id must list the model's own ids too."])
    if not key and eos and eos == settings.inherited.get("eos_token_id", (None,))[0]:
        del stated["eos_token_id"]
    if settings.preset == "transformers":  # as read from a model's own generation_config.json
        for name in ("eos_token_id", "max_length"):
            if name not in engine.spellings and stated.pop(name, None):
                warn(f"{name} is left out: {engine.name} takes it from the model's file.")
    return stated


def _decoding_values(settings: Settings, stages: Sequence[Stage], engine: Engine) -> dict[str, Any]:
    """The settings that choose each token, in the form that this engine takes them."""
    names = (name for name in OPTIONS if name not in (*_TASK_SETTINGS, "max_trace_bytes"))
    values, usual = engine.values_in_effect(settings, stages, names), Settings(engine.preset)
    for name in values:
        if waits(settings, name):
            is_own = name in settings.given and name in engine.always_written
            values[name] = getattr(settings if is_own else usual, name)
        elif not switched_on(settings, name):
            values[name] = None
    values = {name: OPTIONS[name].default if v is None else v for name, v in values.items()}
    running = [stage.name for stage in stages]
    values |= {"do_sample": settings.sampling, "order": all_samplers(running)}
    if engine.greedy and not (settings.sampling or settings.has_beams):
        values |= engine.greedy
    if "logit_bias" in engine.spellings and (banned := _split_bans(stages)[1]):
        biases = dict(values["logit_bias"]) | dict.fromkeys(values["suppress_tokens"], -math.inf)
        values["suppress_tokens"] = ()
        if "suppress_tokens" in engine.spellings:  # JSON has no infinity
            values["suppress_tokens"] = tuple(sorted(i for i in banned if biases[i] == -math.inf))
            biases = {i: bias for i, bias in biases.items() if bias > -math.inf}
        values["logit_bias"] = tuple(sorted(biases.items()))
    if values["bad_words_ids"] and "bad_words" in engine.keys:
        raise _refusal(settings, engine, ["it takes bad_words_ids only as text."])
    return values


def _split_bans(stages: Sequence[Stage]) -> tuple[list[Stage], set[int]]:
    """The stages without their bans of single tokens before any filter, and those tokens.

    Some engines ban a token by its bias, and others by a list.
    """
    early = list(takewhile(lambda s: s.name == "temperature" or not s.sampling_only, stages))
    biases = [pair for s in early if isinstance(s, LogitBias) for pair in s.logit_bias]
    banned = {i for s in early if isinstance(s, SuppressTokens) for i in s.suppress_tokens}
    banned |= {i for i, bias in biases if bias <= _BANNING_BIAS}
    left = LogitBias(tuple(pair for pair in biases if pair[0] not in banned))
    rest = (left if isinstance(s, LogitBias) else s for s in early)
    kept = [s for s in rest if not isinstance(s, SuppressTokens) and s != LogitBias(())]
    return [*kept, *stages[len(early) :]], banned


def _read_back_differences(
    settings: Settings, stages: Sequence[Stage], fields: dict[str, Any], engine: Engine
) -> Iterator[str]:
    """How the engine, given these fields, would decode differently from the settings."""
    try:
        theirs = import_settings(engine.nest(dict(fields)), engine.name).settings
        their_stages, their_bans = _split_bans(_stages(theirs))
    except ValueError as error:
        yield f"it would refuse them. {error}"
        return
    own_stages, own_bans = _split_bans(stages)
    own, other = ({stage.name: stage for stage in each} for each in (own_stages, their_stages))
    if own_bans != their_bans:
        yield "it would ban other tokens by suppress_tokens or logit_bias."
    yield from (f"it would skip {name}." for name in own if name not in other)
    yield from (f"it would add {name}." for name in other if name not in own)
    yield from order_differences(own_stages, their_stages, "it")
    for name in (name for name in own if name in other):
        yield from prompt_differences(own[name], other[name], engine.name)
        here, there = _effect(own[name]), _effect(other[name])
        for key in (key for key in here if here[key] != there[key]):
            yield f"{name} would run with {key}={there[key]!r:.60}, not {here[key]!r:.60}."
    yield from stop_differences(settings, settings.engine, theirs.engine, engine.name)


def _effect(stage: Stage) -> dict[str, Any]:
    """A stage's parameters, in a form that is equal wherever their effect is."""
    values = {key: value for key, value in stage.parameters.items() if key not in _NOT_COMPARED}
    values.pop("eos_token_id", None)
    if "floor" in values:
        values["temperature"] = max(values["temperature"], values.pop("floor"))
    if "top_k" in values:
        values["top_k"] = max(values["top_k"], values.pop("min_keep"))
    for window in values.keys() & {"repeat_last_n", "dry_penalty_last_n"}:
        values[window] = -1 if values[window] >= limits.PROMPT_TOKENS else values[window]
    return values
