"""The plan that a `generate` call followed: its settings, their origins and its stages."""

from typing import Any

from transformers import EosTokenCriteria, MaxLengthCriteria, StopStringCriteria

from decodekit.checks import limits
from decodekit.checks.values import plain
from decodekit.config.options import OPTIONS
from decodekit.config.plan import Plan, inherit, make_plan
from decodekit.config.settings import ARGUMENT, MODEL_CONFIG, PRESET, Settings
from decodekit.models.base import Model
from decodekit.recorders.transformers.arguments import BatchSlot, CallArguments
from decodekit.recorders.transformers.processors import MODELLED, as_stage, setting_of, snapshot
from decodekit.stages.own.custom import Custom, name_of

_SEARCH = (
    *("do_sample", "num_beams", "num_return_sequences", "length_penalty", "early_stopping"),
    *("eos_token_id", "stop_strings"),
)
_ID_LISTS = ("eos_token_id", "suppress_tokens", "begin_suppress_tokens")
_MODELLED_CRITERIA = (EosTokenCriteria, MaxLengthCriteria, StopStringCriteria)


def plan_for(
    call: CallArguments, criteria: Any, slot: BatchSlot, model: Model, base: Settings
) -> tuple[Plan, dict[int, int], list[str]]:
    """The plan; for each stage's place, which of the observed scores is its output; and notes."""
    values, notes = _values(call, criteria, slot, base)
    settings = _with_origins(call, values, model, base)

    def plan() -> Plan:
        return make_plan(settings, model.vocabulary, len(slot.prompt.ids))

    planned = [stage.name for stage in plan().stages]
    outputs: dict[str, int] = {}
    custom: list[Custom] = []
    for after, processor in enumerate(call.processors, start=1):
        name = None if call.is_own(processor) else setting_of(processor)
        if name == "min_length" and settings.min_new_tokens:
            name = "min_new_tokens"  # transformers enforces it twice over
        if name in MODELLED:
            if name in planned:
                outputs[name] = after
            if name in planned or name in values:  # the latter: it has a value that does nothing
                continue
            name = None
        stage = call.snapshots.get(after - 1) or snapshot(processor)
        custom.append(as_stage(stage, name, slot, outputs))
        outputs[custom[-1].name] = after
        if name and name not in call.explicit:
            notes.append(f"The stage {name} comes from the model's config.")
        if custom[-1].function is None:
            notes.append(f"The stage {custom[-1].name} keeps state, so it cannot run again.")

    # A processor of the user's replaces the one of the same class that a setting would build.
    replaced = {setting_of(mine) for mine in call.own}
    off: dict[str, Any] = {
        name: None for name in planned if name in replaced and name not in outputs
    }
    settings = Settings.merge(settings, off | ({"stages": custom} if custom else {}))
    order = sorted(outputs, key=outputs.__getitem__)
    if order != [stage.name for stage in plan().stages if stage.name in outputs]:
        settings = settings.replace(order=order)
    final = plan()
    outputs["log_softmax"] = 0
    places = {i: outputs[s.name] for i, s in enumerate(final.stages) if s.name in outputs}
    return final, places, notes


def _values(
    call: CallArguments, criteria: Any, slot: BatchSlot, base: Settings
) -> tuple[dict[str, Any], list[str]]:
    """The values in force, adjusted to what `Settings` allows in ways that change no score."""
    config, notes = call.config, []
    values = {name: plain(getattr(config, name, None)) for name in (*_SEARCH, *MODELLED)}
    values["do_sample"] = bool(config.do_sample)
    for name in _ID_LISTS:
        ids = [values[name]] if isinstance(values[name], int) else values[name] or []
        if len(inside := [i for i in ids if 0 <= i < slot.model.vocab_size]) < len(ids):
            values[name] = inside
    for criterion in criteria:
        if type(criterion) is StopStringCriteria and not values["stop_strings"]:
            values["stop_strings"] = criterion.stop_strings
        elif type(criterion) not in _MODELLED_CRITERIA:
            name = name_of(criterion)
            notes.append(f"The stopping criterion {name} does not apply if this is run again.")

    wanted = (criteria.max_length or config.max_length) - slot.width
    steps = min(wanted, limits.STEPS, limits.RUN_TOKENS // slot.rows)
    total_is_set = "max_length" in call.explicit or "max_length" in slot.model.generation_config
    if config.max_new_tokens is None and total_is_set and steps == wanted:
        values |= {"max_length": len(slot.prompt.ids) + steps, "max_new_tokens": None}
        if slot.padding:
            notes.append(f"max_length also counted {len(slot.padding)} tokens of padding.")
    else:
        values["max_new_tokens"] = steps
        if config.max_new_tokens is not None and "max_length" in call.explicit:
            notes.append("max_length had no effect, because max_new_tokens takes precedence.")
    if config.min_new_tokens is not None:
        values |= {"min_new_tokens": min(config.min_new_tokens, steps), "min_length": None}
    elif slot.padding and config.min_length:
        values["min_length"] = max(config.min_length - len(slot.padding), 0)
        notes.append(f"min_length also counted {len(slot.padding)} tokens of padding.")

    for name in list(values):
        try:
            base.replace(**{name: values[name]})
        except ValueError as error:
            del values[name]
            notes.append(f"Left out of the settings: {error}")
    return values, notes


def _with_origins(
    call: CallArguments, values: dict[str, Any], model: Model, base: Settings
) -> Settings:
    given: dict[str, Any] = {}
    inherited: dict[str, tuple[Any, str]] = {}
    for name in (*_SEARCH, *MODELLED, "max_new_tokens", "max_length"):
        value, origin = values.get(name), _origin(call, name, values, model, base)
        if origin == ARGUMENT:
            given[name] = value
        elif origin:
            inherited[name] = value, origin
    if given.get("max_new_tokens", 0) is None and "max_new_tokens" not in model.generation_config:
        del given["max_new_tokens"]
    from_model = {name: value for name, (value, by) in inherited.items() if by == MODEL_CONFIG}
    return inherit(base.replace(**given).inherit(inherited), from_model)


def _origin(
    call: CallArguments, name: str, values: dict[str, Any], model: Model, base: Settings
) -> str | None:
    """None where the preset already gives this value."""
    value, configured = values.get(name), model.generation_config.get(name)
    if name == "max_length" and name not in values:
        return None
    if name in call.explicit:
        return ARGUMENT
    if configured is not None:
        # Only an argument can keep the model's value from returning in a rerun.
        return MODEL_CONFIG if value == configured else ARGUMENT
    if (OPTIONS[name].default if value is None else value) == getattr(base, name):
        return None
    default_length = name == "max_new_tokens" and call.config.max_new_tokens is None
    if default_length or value == getattr(call.pipeline_defaults, name, None):
        return PRESET
    return ARGUMENT
