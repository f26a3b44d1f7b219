"""The call that repeats a trace in an engine, and what that engine cannot carry over."""

from collections.abc import Iterator
from typing import Any

from decodekit.checks.values import token_ids, unknown
from decodekit.config.options import OPTIONS
from decodekit.config.plan import make_plan, switched_on, waits
from decodekit.config.presets import PRESETS
from decodekit.config.settings import ARGUMENT, IMPORTED, Settings
from decodekit.engines import own
from decodekit.engines.base import Engine
from decodekit.engines.call import CodeCall, as_written, literal, stage_code
from decodekit.engines.ctranslate2 import CTRANSLATE2
from decodekit.engines.differences import order_differences, prompt_differences, stop_differences
from decodekit.engines.internlm import INTERNLM
from decodekit.engines.llama_cpp import LLAMA_CPP
from decodekit.engines.ollama import OLLAMA
from decodekit.engines.transformers import TRANSFORMERS
from decodekit.engines.vllm import VLLM
from decodekit.engines.weights import locate
from decodekit.stages import STAGES
from decodekit.stages.bans import BadWords
from decodekit.stages.own.custom import Custom
from decodekit.trace import Trace

_TARGETS = {
    engine.name: engine for engine in (TRANSFORMERS, VLLM, LLAMA_CPP, OLLAMA, CTRANSLATE2, INTERNLM)
}
ENGINES = ("decodekit", *_TARGETS)
CAVEAT = "# Note: "
# These reach the code through the prompt or the stages, or do not belong in it.
_NOT_PASSED = (
    *("max_trace_bytes", "max_input_length", "max_length", "order", "seed", "stages"),
    *("forced_token_ids", "chat_template_kwargs", "penalize_prompt", "do_sample"),
)


def snippet(trace: Trace, engine: str = "decodekit", *, ending: str | None = None) -> str:
    """Python code, after a line that starts with `CAVEAT` for each way in which it differs.

    In decodekit's own code, `ending` takes the place of the call to `generate`.
    """
    if engine not in ENGINES:
        raise unknown("engine", engine, ENGINES)
    files = locate(trace)
    caveats = [*_own_stages(trace, engine), *files.notes]
    if engine == "decodekit":
        code = own.write(trace, files, ending)
    else:
        target = _TARGETS[engine]
        if trace.prompt.source and not target.runs_encoders:
            able = " or ".join(name for name, other in _TARGETS.items() if other.runs_encoders)
            return f"{CAVEAT}{engine} cannot run this encoder-decoder model. Use {able}.\n"
        call = CodeCall(trace, files, _call_values(trace, target))
        code = _engine_code(call, target)
        caveats += call.notes
    connected = engine == "decodekit" and trace.model and trace.model.backend == "server"
    if trace.logits_from != "model" and not connected and literal(files.base.name) in code:
        caveats.append(f"{files.base.name!r} is the server's name. Put in the checkpoint's.")
    if trace.prompt.zero_token_types:
        caveats.append("the recorded call also passed token_type_ids, all 0, which are left out.")
    if not (trace.prompt_ids or (trace.prompt.given and engine != "internlm")):
        caveats.append("the prompt's tokens are unknown. Put them in.")
    if trace.settings.sampling and (engine != "decodekit" or trace.engine != "decodekit"):
        caveats.append("the random numbers differ: expect the same distribution, not this text.")
    return "".join(f"{CAVEAT}{caveat}\n" for caveat in caveats) + code


def _own_stages(trace: Trace, engine: str) -> Iterator[str]:
    for stage in (stage for stage in trace.stages if isinstance(stage, Custom)):
        code = stage_code(stage)
        if code and (engine == "decodekit" or (engine == "transformers" and stage.takes_ids_first)):
            yield f"define your own {code.partition('(')[0]} first."
        else:
            yield f"your own stage {stage.name!r} is left out."


def _engine_code(call: CodeCall, engine: Engine) -> str:
    assert engine.write
    _start_after_fork(call)
    engine.adapt(call)
    call.notes += engine.over_limits(call.values)
    call.values = {
        name: value
        for name, value in call.values.items()
        if _is_needed(call, engine, name) and _is_taken(call, engine, name)
    }
    sampling = call.trace.settings.sampling
    if engine.greedy is None:
        call.values["do_sample"] = sampling
    elif not sampling:
        call.values |= engine.greedy
    call.notes += _plan_differences(call, engine)
    return engine.write(call, engine.arguments(call.values, call))


def _call_values(trace: Trace, engine: Engine) -> dict[str, Any]:
    """The run's settings, as the call's arguments start out."""
    settings, running = trace.settings, {stage.name: stage for stage in trace.stages}
    names = (name for name in OPTIONS if name not in _NOT_PASSED)
    values = engine.values_in_effect(settings, trace.stages, names)
    if isinstance(stage := running.get("bad_words_ids"), BadWords):
        # Engines differ on whether EOS can be a bad word, but all can suppress it.
        ends = {(i,) for i in settings.eos_token_id} & set(stage.bad_words_ids)
        values["bad_words_ids"] = tuple(w for w in stage.bad_words_ids if w not in ends)
        values["suppress_tokens"] += tuple(i for (i,) in ends if i not in stage.eos_token_id)
    return values | {"max_new_tokens": trace.plan.max_steps}


def _start_after_fork(call: CodeCall) -> None:
    """The engine gets the fork's tokens as input, so its lengths count from after them."""
    values, count = call.values, len(call.fork)
    if not count:
        return
    values["max_new_tokens"] = max(values["max_new_tokens"] - count, 1)
    values["min_new_tokens"] = max(values["min_new_tokens"] - count, 0)
    if count > 1 or not values["forced_bos_token_id"]:
        values["begin_suppress_tokens"] = ()
    values["forced_bos_token_id"] = ()
    if len(call.trace.token_ids) <= count and call.trace.sequences[0].is_finished:
        call.notes.append("the fork is the whole text. Whatever the engine adds is beyond it.")
    elif call.trace.settings.ranks_beams and values["length_penalty"]:
        call.notes.append("the length penalty there may not count the fork's tokens.")


def _is_needed(call: CodeCall, engine: Engine, name: str) -> bool:
    """Whether the engine might use another value if it were given none."""
    settings, model, value = call.trace.settings, call.trace.model, call.values[name]
    config = model.generation_config if model else {}
    if name in engine.always_written or name in ("max_new_tokens", "max_length"):
        return True
    if name == "eos_token_id":
        usual = None if config.get(name) is None else token_ids(name, config[name])
        return settings.origin(name) in (ARGUMENT, IMPORTED) and value != usual
    if waits(settings, name):
        return False
    configured = config.get(name) not in (None, value) if model else name in settings.given
    overrides = configured and name in PRESETS[engine.preset].from_config()
    return overrides or value != getattr(Settings(engine.preset), name)


def _is_taken(call: CodeCall, engine: Engine, name: str) -> bool:
    """Whether the engine accepts this value. If not, the call gets a note."""
    value, taken = call.values[name], name in engine.spellings
    try:
        if taken and PRESETS[engine.preset].has(name):
            Settings(engine.preset, **{name: value})
    except ValueError:
        taken = False
    if not taken:
        shown = f"{name}={as_written(name, value)!r:.60}"
        call.notes.append(f"{shown} is left out: this call to {engine.name} cannot take it.")
    return taken


def _plan_differences(call: CodeCall, engine: Engine) -> Iterator[str]:
    """Where the same values would still act differently, found by planning them in the preset."""
    trace, rules, name = call.trace, PRESETS[engine.preset], engine.name
    values: dict[str, Any] = {"eos_token_id": trace.settings.eos_token_id} | call.values
    values = {k: value for k, value in values.items() if rules.allows(k, value)}
    if "num_beams" not in values:
        values.pop("num_return_sequences", None)
    try:
        settings = Settings(engine.preset, **values)
        stages = make_plan(settings, trace.vocabulary, call.input_length).stages
    except ValueError as error:
        yield f"{name} may refuse this call: {str(error)!r}"
        return
    mine, theirs = ({stage.name: stage for stage in each} for each in (trace.stages, stages))
    yield from (
        f"{name} adds the stage {s}." for s in theirs if s not in {*mine, *OPTIONS, "greedy"}
    )
    for stage in (s for s in mine if s not in theirs and s in call.values):
        if switched_on(settings, stage) and (settings.sampling or not STAGES[stage].keeps_cuts):
            yield f"{name} skips {stage} in such a call."
    yield from order_differences(trace.stages, stages, name)
    for stage in (s for s in theirs if s in mine and "penalize_prompt" in theirs[s].parameters):
        if stage == "bad_words_ids" and not any(word[1:] for word in settings.bad_words_ids):
            continue
        yield from prompt_differences(mine[stage], theirs[stage], name)
        if call.fork and not (theirs[stage].parameters["penalize_prompt"] or call.fork_is_output):
            yield f"in {name}, {stage} does not see the fork, which is part of the prompt there."
    if settings.json_schema or settings.regex:
        yield f"{name} has its own rules for a constraint's whitespace and tokens."
        if call.fork:
            yield f"{name} starts the constraint anew after the fork."
    yield from stop_differences(settings, trace.settings.engine, rules, name)
