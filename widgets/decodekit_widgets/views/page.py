"""The views put together: the live panels, and the snapshot that a saved notebook keeps."""

import re
from dataclasses import replace
from importlib.resources import files

from markupsafe import Markup

from decodekit.trace import Trace
from decodekit_widgets.views.beams import beams
from decodekit_widgets.views.chips import spell
from decodekit_widgets.views.cuts import cuts
from decodekit_widgets.views.drafts import drafts
from decodekit_widgets.views.effects import prompt_effects
from decodekit_widgets.views.futures import futures
from decodekit_widgets.views.markup import render
from decodekit_widgets.views.prompt import prompt_tokens
from decodekit_widgets.views.ribbon import openness, prompt_text, ribbon
from decodekit_widgets.views.scene import Focus, Scene, Selection, Status, key_of, memo_of
from decodekit_widgets.views.table import table
from decodekit_widgets.views.versus import versus, versus_step

_CONTEXT = 8  # tokens shown before the selected step


def asset(name: str) -> Markup:
    return Markup((files("decodekit_widgets") / "static" / name).read_text("utf-8"))


def script(*modules: str) -> Markup:
    """A page or a widget takes one module, so ours are joined, without their imports."""
    return Markup(re.sub(r"(?m)^import [^;]*;", "", "\n".join(map(asset, modules))))


def status_line(scene: Scene | None, focus: Focus, status: Status) -> Markup:
    ending = None  # one sequence may end long before the run does
    if scene and scene.ended:
        own = scene.trace.sequences[scene.sample(focus)].finish_reason
        ending = "cancelled" if status.stopped else own
    return render(
        "status",
        trace=scene and scene.trace,
        tree=scene and scene.tree,
        ending=ending,
        editable=not scene or scene.editable,
        status=status,
    )


def overview(scene: Scene, focus: Focus, whole: bool = False) -> Markup:
    """The run at a glance. `whole` leaves out nothing, for a page with no kernel to ask."""
    if scene.tree:
        return futures(scene, focus)
    if scene.comparison:
        return versus(scene.comparison, scene.editable)
    if not scene.trace.steps:
        return _findings(scene, focus)
    if scene.beams:
        return beams(scene, focus, whole) + _findings(scene, focus)
    shown = scene.sample(focus)
    samples = {
        i: _findings(scene, replace(focus, sample=i)) + openness(scene, i)
        for i in (range(len(scene.trace.sequences)) if whole else [shown])
    }
    text = ribbon(scene, focus, whole) + drafts(scene.trace)
    return text + render("samples", samples=samples, shown=shown)


def detail(scene: Scene, focus: Focus, selection: Selection | None) -> Markup:
    """One step, token by token."""
    if selection is None:
        return Markup()
    if scene.comparison and scene.comparison.steps:
        return versus_step(scene.comparison, focus)
    if not scene.editable or selection.plan or scene.followed or scene.tree:
        return _step_detail(scene, focus, selection)
    memo = memo_of(scene.trace)  # looking ahead has often drawn it already
    if not (known := memo.detail) or known[0] != focus:
        known = memo.detail = focus, _step_detail(scene, focus, selection)
    return known[1]


def _step_detail(scene: Scene, focus: Focus, selection: Selection) -> Markup:
    d = selection.step.distribution(selection.row, selection.plan)
    ids = selection.step.prefixes[selection.row].ids()
    spelled = spell(scene.trace.vocabulary, ids[-_CONTEXT:])
    return render(
        "detail",
        selection=selection,
        several=len(scene.trace.sequences) > 1,
        context=("…" if len(ids) > _CONTEXT else "") + "".join(text for text, _ in spelled),
        table=table(scene, selection, d, focus),
        cuts=cuts(d),
    )


def origins(trace: Trace) -> Markup:
    """Each effective setting, and where it came from."""
    settings = trace.settings
    values = settings.effective() | ({"preset": settings.preset} if settings.preset else {})
    if settings.stages:
        values["stages"] = [stage.name for stage in settings.stages]
        values |= settings.own_numbers
    rows = [
        (name, value, "argument" if name == "preset" else settings.origin(name))
        for name, value in values.items()
    ]
    stages = [stage.name for stage in trace.stages]
    return render("origins", rows=rows, stages=stages, is_complete=trace.has_settings)


def whole_prompt(trace: Trace, unfolded: bool = False) -> Markup:
    """For pages with no prompt box, since the views show only the prompt's end."""
    return render("prompt", text=prompt_text(trace), unfolded=unfolded)


def snapshot(scene: Scene | None, focus: Focus, tag: str, status: Status, call: str = "") -> Markup:
    """What a saved notebook keeps of a viewer. `call` is code that opens it again."""
    parts = [Markup("<p>{}</p>").format(status.error or "There was no result yet.")]
    if scene:
        scene = replace(scene, editable=False)
        parts = [
            prompt_tokens(scene, focus),
            status_line(scene, focus, Status(error=status.error, stale=status.stale)),
            overview(scene, focus),
            prompt_effects(scene, focus) if scene.effects(focus) else Markup(),
            detail(scene, focus, scene.locate(focus)),
            whole_prompt(scene.trace),
            origins(scene.trace),
        ]
    return static_copy(parts, tag, call)


def static_copy(parts: list[Markup], tag: str, call: str = "") -> Markup:
    """It hides itself while the widget with the same tag is alive on the page."""
    return render("snapshot", tag=tag, css=asset("views.css"), parts=parts, call=call)


def _findings(scene: Scene, focus: Focus) -> Markup:
    trace, sample, findings = scene.trace, scene.sample(focus), scene.findings(focus)
    path = trace.sequences[sample].prefix.path()
    return render(
        "findings",
        findings=[
            (finding, [(t, key_of(trace, path[t])) for t in finding.steps[:4] if t < len(path)])
            for finding in findings or ()
        ],
        ready=findings is not None,
        cures=scene.cures(focus) or {},
        sample=sample if trace.sequences[1:] and not scene.beams else None,
        notes=(*trace.notes, *scene.notices),
        is_secondhand=trace.is_secondhand,
        vocabulary=trace.vocabulary,
        editable=scene.editable,
    )
