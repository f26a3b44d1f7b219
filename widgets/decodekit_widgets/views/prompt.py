"""The prompt as the model met it, with the place of any fault marked."""

from itertools import groupby

from markupsafe import Markup

from decodekit_widgets.views.chips import Chip
from decodekit_widgets.views.markup import render
from decodekit_widgets.views.scene import Focus, Scene

_AROUND = 300  # tokens shown at each end of a long prompt, and the most faulty ones


def prompt_tokens(scene: Scene, focus: Focus) -> Markup:
    tokens, findings = scene.trace.prompt_tokens(), scene.findings(focus) or ()
    faults = {at: f.kind.replace("_", " ") for f in findings for at in f.prompt_positions}
    near = {at + shift for at in sorted(faults)[:_AROUND] for shift in range(-3, 4)}
    chips = []
    for shown, run in groupby(
        range(len(tokens)), lambda at: at in near or not _AROUND <= at < len(tokens) - _AROUND
    ):
        if not shown:
            chips.append(Chip(f"… {len(list(run)):,} more …", marks="dk-muted"))
            continue
        for at in run:
            token_id, label, special, masked = tokens[at]
            facts = [f"id {token_id}", "special" * special, "masked" * masked, faults.get(at)]
            marks = "dk-special " * special + "dk-masked " * masked + "dk-faulty" * (at in faults)
            chips.append(Chip(label, title=", ".join(filter(None, facts)), marks=marks))
    kinds = list(dict.fromkeys(faults.values()))
    return render("tokens", items=chips, count=len(tokens), kinds=kinds)
