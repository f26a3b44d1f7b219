"""A page goes to other people, so it does not say where its author keeps or serves a model."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from decodekit.trace import Trace
from decodekit_widgets.views.scene import Scene

# A note can quote an exception, and that can name any file or address.
_ADDRESS = re.compile(r"\b\w+://[^\s'\"”]*[^\s'\"”.,:;)]")
_FOLDERS = re.compile(r"(?<![\w/\\])(?:~|\.\.?|[A-Za-z]:)?[/\\]+(?:[^\s/\\'\"”]+[/\\]+)+")


def public(scene: Scene) -> Scene:
    """The same scene, with each model under the last part of its name."""
    trace, comparison = scene.trace, scene.comparison
    models = [trace.model_name, trace.model and trace.model.name, comparison and comparison.name_b]
    names = {name: _short_name(name) for name in models if name}
    scene = replace(
        scene, trace=_public_trace(trace, names), notices=_cleaned(scene.notices, names)
    )
    if not comparison:
        return scene
    name_b = names[comparison.name_b]
    if name_b == scene.trace.model_name and comparison.name_b != trace.model_name:
        name_b = f"another {name_b}"
    notes, evidence = _cleaned(comparison.notes, names), _cleaned(comparison.evidence, names)
    shown = replace(comparison, a=scene.trace, name_b=name_b, notes=notes, evidence=evidence)
    return replace(scene, comparison=shown)


def _short_name(name: str) -> str:
    if _ADDRESS.match(name):
        return "a served model"
    # A remark such as " (bfloat16)" may follow the path.
    return re.split(r"[/\\]", re.sub(r"[/\\]+( \([\w ]+\))?$", r"\1", name))[-1]


def _public_trace(trace: Trace, names: Mapping[str, str]) -> Trace:
    failure = trace.failure and _cleaned([trace.failure], names)[0]
    name, notes = _short_name(trace.model_name), _cleaned(trace.notes, names)
    return replace(trace, model_name=name, notes=notes, failure=failure)


def _cleaned(notes: Iterable[str], names: Mapping[str, str]) -> tuple[str, ...]:
    cleaned = []
    for note in notes:
        for name in sorted(names, key=len, reverse=True):
            note = note.replace(name, names[name])
        cleaned.append(_FOLDERS.sub("…/", _ADDRESS.sub("an address", note)))
    return tuple(cleaned)
