"""Code for what is on show: the call that repeats the result, and the one that reopens the page."""

from typing import Any

from decodekit.checks.wording import plural
from decodekit.config.settings import Settings
from decodekit.engines import own
from decodekit.engines.call import as_written, lines, literal
from decodekit.engines.snippets import CAVEAT, snippet
from decodekit.engines.weights import locate
from decodekit.trace import Trace
from decodekit_widgets.session.shown import Shown
from decodekit_widgets.state.saving import as_data, opening_state
from decodekit_widgets.state.source import ModelSource
from decodekit_widgets.state.state import State

# A short text is quick to explore. Its length is no limit for a product.
_OF_THE_PAGE = ("forced_token_ids", "num_return_sequences", "max_new_tokens", "max_length")


def repeating_call(shown: Shown, engine: str) -> str:
    scene, state = shown.scene, shown.state
    if scene is None or state is None:
        raise ValueError("There is no result yet. Call explorer.wait() first.")
    trace, caveats, ending = scene.trace, [caveat(shown)], None
    if state.pasted_on_show and engine == "decodekit" and not scene.comparison:
        given = f"{literal(trace.prompt.given or trace.prompt_ids)}, {literal(state.pasted)}"
        ending = f"trace = dk.from_text(model, {given})\nprint(trace.text)\n"
    elif state.pasted_on_show:
        caveats.append("the pasted output's settings are unknown, so these are neutral ones.")
    elif engine != "decodekit" and (scene.tree or scene.comparison):
        caveats.append("this draws one of the outputs." if scene.tree else "this is side A.")
    elif scene.tree:
        call = own.call("futures", trace, top=state.budget, budget=state.budget)
        ending = f"tree = {call}\nprint(tree)\n"
        if state.here.boxes:
            caveats.append("single boxes were explored further. Raise the budget to reach them.")
    elif scene.comparison and scene.comparison.b:
        ending = _comparing(trace, scene.comparison.b)
    elif scene.comparison:
        caveats.append("this is side A.")
    notes = "".join(f"{CAVEAT}{text}\n" for text in caveats if text)
    return notes + snippet(trace, engine, ending=ending)


def settings_to_ship(shown: Shown) -> Settings:
    """Those of the text on show, without what belongs only to this look at it."""
    if shown.scene is None or shown.status.stale or shown.status.error:
        raise ValueError("These settings have no text yet. Wait for it, or mend the error.")
    settings = shown.scene.trace.settings
    given = {name: value for name, value in settings.given.items() if name not in _OF_THE_PAGE}
    inherited = {n: pair for n, pair in settings.inherited.items() if n not in _OF_THE_PAGE}
    return Settings(settings.preset, **given).inherit(inherited)


def caveat(shown: Shown) -> str:
    scene, status = shown.scene, shown.status
    if status.stale:
        return "this is for the text on show, which is from before the last change."
    if scene and status.stopped and scene.tree:
        return "the search was stopped. This call runs to the end."
    if scene and status.stopped and "cancelled" in (s.finish_reason for s in scene.trace.sequences):
        steps = plural(len(scene.trace.steps), "step")
        return f"the run was stopped after {steps}. This call runs to the end."
    return ""


def _comparing(a: Trace, b: Trace) -> str:
    name = "model" if b.model is a.model else "model_b"
    loading = "" if b.model is a.model else own.loading(b, locate(b), name)
    return (
        f"{loading}a = {own.call('generate', a)}\nb = {own.call('generate', b, name)}\n"
        "print(dk.compare(a, b))\n"
    )


def reopening_call(state: State, trace: Trace | None, is_own_model: bool) -> str:
    """`trace` is a result of the state's model. What no keyword can say goes into `state=`."""
    source, settings, prompt = state.source, state.settings, state.conversation.given
    start, model = "from decodekit_widgets import explore\n\n", literal(source.name)
    is_served = trace and trace.served_name is not None and trace.model_name == source.name
    if is_own_model or is_served or source != ModelSource.named(source.name):
        loading = own.loading(trace, locate(trace)) if trace and trace.model else ""
        comment = f"# Set `model` to your model, {source.name!r}, first.\n"
        start = f"import decodekit as dk\n{start}{loading}" if loading else start + comment
        model = "model"
    values: dict[str, Any] = {"preset": settings.preset} if settings.preset else {}
    values |= {n: as_written(n, v) for n, v in settings.given.items() if n != "stages"}
    values["seed"] = settings.seed
    own_stages: dict[str, Any] = {"stages": settings.stages} if settings.stages else {}
    plain = as_data(opening_state(State(source), prompt, None, values | own_stages))
    if rest := {key: value for key, value in as_data(state).items() if value != plain[key]}:
        values["state"] = rest
    stages = "# Add your own stages to this call.\n" * bool(settings.stages)
    if settings.stages and len(written := as_written("stages", settings.stages)) == len(
        settings.stages
    ):
        stages, values["stages"] = "# Define your own stages first.\n", written
    return f"{start}{stages}explore(\n    {model},\n    {literal(prompt)},\n{lines(values)})\n"
