"""The views put together: the live panels, and the snapshot that a saved notebook keeps."""

from importlib.resources import files

from markupsafe import Markup

from decodekit.trace import Trace
from decodekit_widgets.views.beams import beams
from decodekit_widgets.views.cuts import cuts
from decodekit_widgets.views.markup import render
from decodekit_widgets.views.ribbon import ribbon
from decodekit_widgets.views.scene import Focus, Scene, Selection, key_of, locate
from decodekit_widgets.views.table import table
from decodekit_widgets.views.versus import versus, versus_step

_CONTEXT = 8  # tokens shown before the selected step


def asset(name: str) -> Markup:
    return Markup((files("decodekit_widgets") / "static" / name).read_text("utf-8"))


def overview(scene: Scene, focus: Focus, whole: bool = False) -> Markup:
    """The run at a glance. `whole` leaves out nothing, for a page with no kernel to ask."""
    if scene.comparison:
        return versus(scene.comparison, scene.editable)
    body = beams(scene, focus, whole) if scene.beams else ribbon(scene, focus, whole)
    return body + _findings(scene)


def detail(scene: Scene, focus: Focus, selection: Selection) -> Markup:
    """One step, token by token."""
    if scene.comparison and scene.comparison.steps:
        return versus_step(scene.comparison, focus)
    d, label = (
        selection.step.distribution(selection.row, selection.plan),
        scene.trace.vocabulary.label,
    )
    ids = selection.step.prefixes[selection.row].ids()
    return render(
        "detail",
        selection=selection,
        context=("…" if len(ids) > _CONTEXT else "") + "".join(map(label, ids[-_CONTEXT:])),
        table=table(selection, d, focus, scene.editable),
        cuts=cuts(d),
    )


def summary(trace: Trace, timing: str = "") -> Markup:
    return render("summary", trace=trace, timing=timing)


def origins(trace: Trace) -> Markup:
    """Each effective setting, and where it came from."""
    settings = trace.settings
    values = settings.effective() | ({"preset": settings.preset} if settings.preset else {})
    if settings.stages:
        values["stages"] = [s.name for s in trace.stages if "function" in s.parameters]
    rows = [
        (name, value, "argument" if name == "preset" else settings.origin(name))
        for name, value in values.items()
    ]
    return render("origins", rows=rows, stages=[stage.name for stage in trace.stages])


def snapshot(scene: Scene, focus: Focus, tag: str) -> Markup:
    """Static HTML, which hides itself while the widget with the same tag is on the page."""
    return render(
        "snapshot",
        tag=tag,
        css=asset("views.css"),
        parts=[
            summary(scene.trace),
            overview(scene, focus),
            detail(scene, focus, locate(scene.trace, focus)),
            origins(scene.trace),
        ],
    )


def _findings(scene: Scene) -> Markup:
    trace, path = scene.trace, scene.trace.sequences[0].prefix.path()
    findings = [
        (finding, [(t, key_of(trace, path[t])) for t in finding.steps[:4] if t < len(path)])
        for finding in scene.findings or ()
    ]
    return render(
        "findings",
        findings=findings,
        ready=scene.findings is not None,
        notes=trace.notes,
        branches=scene.branches,
        forced=trace.settings.forced_token_ids,
        label=trace.vocabulary.label,
        editable=scene.editable,
    )
