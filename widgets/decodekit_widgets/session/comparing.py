"""The Compare tab's work: side B from side A, and the two along A's tokens."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

from decodekit.analysis.compare import compare
from decodekit.checks.wording import listing
from decodekit.config.plan import switched_on
from decodekit.config.settings import Settings
from decodekit.loop import Run, drive
from decodekit.trace import Trace
from decodekit_widgets.keywords import read_keywords
from decodekit_widgets.session.models import ModelSource
from decodekit_widgets.session.request import LOW_PRECISION, SAME, Request, SideB
from decodekit_widgets.session.supplier import Supplier
from decodekit_widgets.views.scene import Scene

_ALONG_A = ("seed", "max_new_tokens", "forced_token_ids")


def compared(scene: Scene, request: Request, supplier: Supplier) -> Generator[None, None, Scene]:
    trace, side_b = scene.trace, request.side_b
    settings, notes = _settings(trace.settings, side_b)
    other: Trace | Settings = settings
    if side_b.model != SAME:
        if side_b.model == LOW_PRECISION:
            own = yield from supplier.side_a(request)
            notes += supplier.notes(request.source, own)
            model = supplier.models.in_bfloat16(own)
        else:
            model = yield from supplier.side_b(ModelSource(side_b.model))
        yield
        # One step is enough to carry B's model and settings; `compare` scores the rest.
        run = Run.start(model, trace.prompt, settings)
        next(drive(model, [run]))
        other = Trace.of(run, model)
    comparison = compare(trace, other)
    notes = list(dict.fromkeys([*trace.notes, *notes]))
    return replace(scene, comparison=replace(comparison, notes=(*notes, *comparison.notes)))


def _settings(a: Settings, side_b: SideB) -> tuple[Settings, list[str]]:
    changes: dict[str, Any] = read_keywords(side_b.changes)
    if side_b.pinned:  # B still walks along A's tokens, under A's noise
        shared = {name: getattr(a, name) for name in _ALONG_A}
        a = side_b.pinned.replace(num_return_sequences=1, **shared)
    preset = changes.pop("preset", a.preset if side_b.preset == SAME else side_b.preset)
    if preset == a.preset:
        return a.replace(**changes), []
    has = Settings(preset).engine.has
    given: dict[str, Any] = {name: value for name, value in a.given.items() if has(name)}
    given |= {"seed": a.seed, "do_sample": a.sampling}
    lacking = [name for name in a.given if not has(name) and switched_on(a, name)]
    notes = [f"The {preset} preset has no {listing(lacking)}, so B goes without."] * bool(lacking)
    return Settings(preset, **given | changes), notes
