"""Turn a state into results. Every function here yields often, so that it can be dropped."""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from time import perf_counter

from decodekit.analysis.stable import Span, searching
from decodekit.analysis.stage_check import check_stage
from decodekit.checks.wording import plural
from decodekit.config.plan import Plan
from decodekit.config.settings import Settings
from decodekit.loop import Run, drive
from decodekit.models.base import Model, ModelUnavailable
from decodekit.recorders.given import with_unknown
from decodekit.recorders.text.reading import from_text
from decodekit.stages.own.frozen import Frozen
from decodekit.trace import Trace
from decodekit_widgets.session.comparing import compared
from decodekit_widgets.session.cores import one_core
from decodekit_widgets.session.growing import grow
from decodekit_widgets.session.ready import Ready
from decodekit_widgets.session.results import Result, Results
from decodekit_widgets.session.supplier import Supplier
from decodekit_widgets.state.state import COMPARE, FUTURES, SAMPLING, State
from decodekit_widgets.views.scene import Focus, Scene

_INTERVAL = 0.15  # seconds between snapshots, at least: the browser may need the model's cores
_DRAWING_SHARE = 0.25  # of the time, at most, however large the views grow


def generate(
    state: State,
    model: Model,
    notes: tuple[str, ...],
    results: Results,
    shown: Scene | None,
    publish: Callable[[Result], None],
) -> Generator[None, None, Result]:
    if state.view == FUTURES:
        return (yield from grow(state, model, notes, shown.tree if shown else None, publish))

    if text := state.pasted_on_show:
        yield
        return Result(state, _pasted(state, model, text), "a pasted output")

    def scene(trace: Trace) -> Scene:
        return results.scene(state, trace if trace.notes == notes else replace(trace, notes=notes))

    started, calls = perf_counter(), model.forward_calls
    trace = yield from _stream(
        model,
        state.start(model),
        results.ready,
        lambda part: publish(Result(state, scene(part), whole=False)),
    )
    calls = model.forward_calls - calls
    timing = f"{perf_counter() - started:.2f} s, {plural(calls, 'model call')}"
    return Result(state, scene(trace), timing)


def _pasted(state: State, model: Model, text: str) -> Scene:
    """The sliders say nothing of how it was made. The preset decides which cures there are."""
    unknown = with_unknown(Settings(state.choices.preset, seed=state.choices.seed))
    return Scene(from_text(model, state.start(model).prompt, text, settings=unknown), editable=True)


def explain_run(result: Result, supplier: Supplier, ready: Ready) -> Generator[None, None, Scene]:
    """Add what needs the whole run: the comparison, or greedy's and the followed text."""
    scene, state = result.scene, result.state
    if state.view == COMPARE:
        return (yield from compared(result, supplier))
    trace = scene.trace
    # Only objects are checked, since their copies can be called without anybody noticing.
    for stage in (s for s in trace.settings.stages if isinstance(s.function, Frozen)):
        with suppress(Exception):  # it may count on tokens that the check does not have
            faults = check_stage(stage, trace)
            scene = replace(scene, notices=tuple(dict.fromkeys([*scene.notices, *faults])))
    if scene.beams and trace.model and not scene.greedy and not trace.model_mismatch():
        greedy = greedy_beside(state, trace.plan).start(trace.model)
        scene = replace(scene, greedy=(yield from _stream(trace.model, greedy, ready)))
    if scene.beams and state.follow:
        scene = yield from _followed(scene, state, supplier)
    return scene


def greedy_beside(state: State, beams: Plan) -> State:
    """The greedy search that the Beams tab sets against its result."""
    plain = replace(state, aside={}).with_tab(SAMPLING, in_beams=True)
    forced = beams.settings.forced_token_ids
    return plain.with_settings({"do_sample": False, "forced_token_ids": forced})


def _followed(scene: Scene, state: State, supplier: Supplier) -> Generator[None, None, Scene]:
    """Only the search's own model may complete the text. Without it, the record says less."""
    trace = scene.trace
    try:
        model = yield from supplier.side_a(state)
        doubts = [n for n in supplier.notes(state.source, model) if n not in trace.notes]
    except ValueError as error:
        doubts = [str(error)]
    if doubts:
        notices = tuple(dict.fromkeys([*scene.notices, *doubts]))
        trace, scene = replace(trace, model=None), replace(scene, notices=notices)
    elif not trace.model:
        trace = trace.with_model(model)
    # People type a word without the space that it starts with.
    lacks_space = trace.text[:1] == " " and state.follow[0].isalnum() and not trace.prompt.source
    wanted = " " * lacks_space + state.follow
    try:
        return replace(scene, followed=trace.follow(wanted, ends=state.follow_ends))
    except ValueError as error:  # the search itself is sound, so it stays on show
        return replace(scene, unfollowed=str(error))


def band(trace: Trace, name: str, values: list[float]) -> Generator[None, None, Span | None]:
    """None where the stable range cannot be known, as for another engine's samples."""
    span = None
    try:
        for span in searching(trace, name, values):  # noqa: B007
            yield
    except Exception:  # a user's stage may fail at values that nobody asked for
        return None
    return span


def warm(scene: Scene, focus: Focus) -> Iterator[None]:
    """Work out the ribbon's figures and the findings ahead, so that drawing holds up no slider."""
    if not (scene.beams or scene.tree):
        for step, row, token_id in scene.trace.route(scene.sample(focus)):
            with one_core():
                step.summary(row, token_id)
            yield
    with one_core():
        scene.findings(focus)


def _stream(
    model: Model, run: Run, ready: Ready, publish: Callable[[Trace], None] | None = None
) -> Generator[None, None, Trace]:
    if ready.expects(run.plan):
        with one_core():
            model.cache.refresh()
        if trace := ready.find(model, run):
            return trace
    calls, due = model.forward_calls, 0.0
    try:
        for _ in drive(model, [run]):
            # Cached steps fly by. Showing them would only make the text blink.
            if publish and run.prefixes and model.forward_calls > calls and perf_counter() >= due:
                started = perf_counter()
                publish(Trace.of(run, model))
                due = started + max(_INTERVAL, (perf_counter() - started) / _DRAWING_SHARE)
            yield
    except ModelUnavailable:
        if publish and due:  # with the steps since the last picture
            publish(Trace.of(run, model))
        raise
    ready.keep(trace := Trace.of(run, model))
    return trace
