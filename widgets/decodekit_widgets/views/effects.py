"""The parts of the prompt, shaded by what the selected token loses without each."""

from markupsafe import Markup

from decodekit.analysis.attribute import Effects
from decodekit.checks.wording import shortened
from decodekit_widgets.views.chips import BY_PART, effect_heat, readable
from decodekit_widgets.views.markup import render
from decodekit_widgets.views.scene import Focus, Scene

_LONGEST = 240  # characters shown of a part


def prompt_effects(scene: Scene, focus: Focus) -> Markup:
    if not scene.shows_parts(focus):
        return Markup()
    effects = scene.effects(focus)
    if not isinstance(effects, Effects):
        return render("effects", parts=None, problem=effects, unit=BY_PART[focus.shade])
    ids = scene.trace.sequences[scene.sample(focus)].token_ids
    step = min(focus.step, len(ids) - 1)
    columns = effects.parts, effects.prompts, effects.by_step[:, step], effects.by_step.sum(1)
    parts = [
        {
            "text": readable(shortened(" ".join(part.text.split()), _LONGEST)),
            "role": part.role,
            "lost": float(lost),
            "total": float(total),
            "heat": effect_heat(abs(float(lost))),
            "can_drop": scene.editable and prompt is not None,
        }
        for part, prompt, lost, total in zip(*columns, strict=True)
    ]
    token = scene.trace.vocabulary.label(ids[step])
    return render("effects", parts=parts, token=token, unit=BY_PART[focus.shade])
