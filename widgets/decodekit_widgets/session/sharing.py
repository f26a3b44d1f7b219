"""What an explorer hands to an exported page."""

from dataclasses import replace

from decodekit.analysis.replay import is_foreign_draw
from decodekit.config.options import OPTIONS
from decodekit.config.plan import switched_on
from decodekit.stages import STAGES
from decodekit_widgets.session import knobs
from decodekit_widgets.session.session import Session
from decodekit_widgets.views.scene import Scene

_SLIDERS = 3
_CLASSIC = ("temperature", "top_p", "top_k", "repetition_penalty", "no_repeat_ngram_size")


def scene_to_share(session: Session) -> Scene:
    """A recorded trace gets the model that the explorer has loaded for it, if there is one."""
    scene, status = session.shown.scene, session.shown.status
    if scene is None or status.busy or status.stale:
        raise ValueError(status.error or "There is no finished text yet. Wait for it.")
    model = session.supplier.models.ready(session.state.source)
    if scene.trace.model or not model or model.vocab_size != scene.trace.vocabulary.size:
        return scene
    return replace(scene, trace=scene.trace.with_model(model))


def typed_sliders(text: str) -> list[str]:
    """Settings by their names, or as their sliders are labelled."""
    if "=" in text or "[" in text:
        raise ValueError("Type names only. To choose the values, call export_html(explorer, ...).")
    by_label = {slider.label.lower(): name for name, slider in knobs.SLIDERS.items()}
    names = []
    for item in (" ".join(part.split()) for part in text.split(",")):
        if item.lower() != "none":
            names += by_label.get(item.lower(), item).split()
    return names


def usual_sliders(session: Session) -> list[str]:
    """The one that was moved last, then those that are on, and then the classic ones.

    There are none where a rerun would not give the text on show, or would cost a server's time.
    """
    scene, form = session.shown.scene, session.form
    if not scene or scene.tree or scene.comparison or session.shown.status.stopped:
        return []
    trace, settings = scene.trace, scene.trace.settings
    is_local = trace.model and trace.logits_from == "model"
    if not is_local or trace.is_secondhand or is_foreign_draw(trace):
        return []
    if settings.has_beams:
        return ["num_beams", "length_penalty" if settings.ranks_beams else "temperature"]
    movable = knobs.movable(form.knobs, unfolded=True)
    offered = [name for name in movable if name in STAGES or name not in OPTIONS]
    on = [name for name in offered if name not in OPTIONS or switched_on(settings, name)]
    wanted = [name for name in dict.fromkeys([form.moved, *on, *_CLASSIC]) if name in offered]
    return sorted(wanted[:_SLIDERS], key=offered.index)
