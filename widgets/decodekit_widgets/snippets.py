"""The call that repeats a trace in an engine, and what that engine cannot carry over."""

from collections.abc import Mapping
from typing import Any

from decodekit.checks.values import unknown
from decodekit.config.options import OPTIONS
from decodekit.config.plan import inherit, make_plan, switched_on
from decodekit.config.settings import ARGUMENT, DEFAULT, MODEL_CONFIG, Settings
from decodekit.stages import STAGES
from decodekit.trace import Trace
from decodekit_widgets.dialects import DIALECTS, Dialect, EngineCall, decodekit_call
from decodekit_widgets.keywords import as_written

ENGINES = ("decodekit", *DIALECTS)
CAVEAT = "# Note: "
_NOT_PASSED = ("max_trace_bytes", "max_input_length", "max_length", "order", "seed", "stages")


def snippet(trace: Trace, engine: str = "decodekit") -> str:
    if engine not in ENGINES:
        raise unknown("engine", engine, ENGINES)
    own = [stage.name for stage in trace.stages if "function" in stage.parameters]
    caveats = [f"your own stage {name!r} is left out." for name in own]
    if engine == "decodekit":
        code = decodekit_call(trace, _decodekit_values(trace.settings))
    else:
        dialect = DIALECTS[engine]
        values, lost = _carry(trace, engine, dialect)
        caveats += lost + _differences(trace, engine, dialect, values)
        code = dialect.write(EngineCall(trace, dialect.rename(trace, values)))
    if trace.settings.sampling and (engine != "decodekit" or trace.engine != "decodekit"):
        caveats.append("the random numbers differ: expect the same distribution, not this text.")
    return "".join(f"{CAVEAT}{caveat}\n" for caveat in caveats) + code


def _decodekit_values(settings: Settings) -> dict[str, Any]:
    base = Settings(settings.preset)
    values = {"preset": settings.preset} if settings.preset else {}
    for name, value in settings.effective().items():
        chosen = settings.origin(name) == ARGUMENT and value != getattr(base, name)
        # The config may have been changed in memory, so a fresh load cannot be left to supply it.
        unused = name == "max_length" and settings.max_new_tokens
        chosen |= settings.origin(name) == MODEL_CONFIG and name != "eos_token_id" and not unused
        # A neutral argument may be there to override the model's config.
        overrides = name in settings.given and (
            name in settings.inherited or name == "eos_token_id"
        )
        if (chosen or overrides or name == "seed") and name != "stages":
            values[name] = as_written(name, value)
    return values


def _carry(trace: Trace, engine: str, dialect: Dialect) -> tuple[dict[str, Any], list[str]]:
    """The values that differ from the engine's defaults, and a caveat for each that it lacks."""
    settings, config = trace.settings, trace.model.generation_config if trace.model else {}
    usual = inherit(Settings(engine), config)
    running = {stage.name for stage in trace.stages}
    values, lost = {}, []
    for name in OPTIONS:
        value = getattr(settings, name)
        if name in STAGES and name not in running and name != "length_penalty":
            if STAGES[name].sampling_only and not settings.sampling and dialect.greedy is None:
                continue
            value = OPTIONS[name].default
        if name in _NOT_PASSED or name in ("do_sample", "max_new_tokens"):
            continue
        if name == "eos_token_id" and settings.origin(name) in (MODEL_CONFIG, DEFAULT):
            continue
        implied = value == getattr(usual, name) == getattr(Settings(engine), name)
        if implied or (value is None and name == "penalize_prompt"):
            continue
        try:
            Settings(engine, **{name: value})
        except ValueError:
            lost.append(f"{engine} cannot take {name}={as_written(name, value)!r:.60}.")
            continue
        if name in dialect.names:
            values[name] = value
        elif switched_on(settings, name):
            lost.append(f"{engine} cannot take {name}={as_written(name, value)!r:.60}.")
    values["max_new_tokens"] = trace.plan.max_steps
    if dialect.greedy is None:
        return {"do_sample": settings.sampling} | values, lost
    return values | ({} if settings.sampling else dict(dialect.greedy)), lost


def _differences(
    trace: Trace, engine: str, dialect: Dialect, values: Mapping[str, Any]
) -> list[str]:
    """Where the same values would still act differently, found by planning them in the preset."""
    eos: dict[str, Any] = {"eos_token_id": trace.settings.eos_token_id}
    try:
        settings = Settings(engine, **eos | dict(values))
        stages = make_plan(settings, trace.vocabulary, len(trace.prompt.ids)).stages
    except ValueError as error:
        return [f"{engine} may refuse this call: {str(error)!r}"]
    mine = {stage.name: stage for stage in trace.stages}
    theirs = {stage.name: stage for stage in stages}
    notes = [f"{engine} adds the stage {name}." for name in theirs if name not in {*mine, "greedy"}]
    shared = [name for name in theirs if name in mine]
    if shared != [name for name in mine if name in theirs] and not dialect.reorders:
        notes.append(f"{engine} runs the stages in another order: {', '.join(shared)}.")
    for name in shared:
        a, b = (stages[name].parameters.get("penalize_prompt") for stages in (mine, theirs))
        if a != b:
            notes.append(f"in {engine}, {name} {'also sees' if b else 'does not see'} the prompt.")
    return notes
