"""The Compare tab's work: side B from side A, B's own text, and the two along A's tokens."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

from decodekit.analysis.compare import compare
from decodekit.checks.wording import listing
from decodekit.config.plan import switched_on
from decodekit.config.settings import Settings
from decodekit.loop import Run, drive
from decodekit.models.base import Model
from decodekit.trace import Trace
from decodekit_widgets.session.results import Result
from decodekit_widgets.session.supplier import Supplier
from decodekit_widgets.state.keywords import read_keywords
from decodekit_widgets.state.source import ModelSource
from decodekit_widgets.state.state import LOW_PRECISION, SAME, SideB
from decodekit_widgets.views.scene import Scene

_ALONG_A = ("seed", "max_new_tokens", "forced_token_ids")


def compared(result: Result, supplier: Supplier) -> Generator[None, None, Scene]:
    a, state, side_b = result.scene.trace, result.state, result.state.side_b
    settings, notes = _settings(a, side_b)
    if side_b.model == LOW_PRECISION:
        own = yield from supplier.side_a(state)
        notes += supplier.notes(state.source, own)
        model: Model | None = supplier.models.in_bfloat16(own)
    elif side_b.model != SAME:
        model = yield from supplier.side_b(ModelSource.named(side_b.model))
    else:  # looking at a stopped or a saved run starts no model
        can_run = result.whole and a.model and a.logits_from != "reply"
        model = a.model if can_run and not a.model_mismatch() else None
    yield
    b = (yield from _own_run(model, a, settings, notes)) if model else None
    has_own_seed = settings.seed != a.settings.seed
    if side_b.model != SAME or (b and has_own_seed):
        assert b
        comparison = compare(a, b)
    else:
        comparison = replace(compare(a, settings), b=b)
        if has_own_seed:
            notes.append("B shares A's seed here: its own would act only on a text of its own.")
    notes = list(dict.fromkeys([*a.notes, *notes, *comparison.notes]))
    return replace(result.scene, comparison=replace(comparison, notes=tuple(notes)))


def _own_run(
    model: Model, a: Trace, settings: Settings, notes: list[str]
) -> Generator[None, None, Trace | None]:
    run = Run.start(model, a.prompt, settings)
    try:
        for _ in drive(model, [run]):
            yield
    except ValueError as error:  # the comparison shows where B is left with no token
        if not run.steps and model is not a.model:
            raise
        notes.append(f"B's own text breaks off. {error}")
    return Trace.of(run, model).cancelled() if run.steps else None


def _settings(trace: Trace, side_b: SideB) -> tuple[Settings, list[str]]:
    a, changes = trace.settings, read_keywords(side_b.changes)
    if side_b.pinned:  # B still walks along A's tokens, under A's noise
        a = side_b.pinned.replace(**{name: getattr(a, name) for name in _ALONG_A})
    shared: dict[str, Any] = {"num_return_sequences": 1} if a.num_return_sequences > 1 else {}
    preset = changes.pop("preset", a.preset if side_b.preset == SAME else side_b.preset)
    if preset == a.preset:
        return a.replace(**shared | changes), []
    has = Settings(preset).engine.has
    given: dict[str, Any] = {name: value for name, value in a.given.items() if has(name)}
    shared |= {"seed": a.seed, "do_sample": a.sampling, "max_new_tokens": trace.plan.max_steps}
    lacking = [name for name in a.given if not has(name) and switched_on(a, name)]
    notes = [f"The {preset} preset has no {listing(lacking)}, so B goes without."] * bool(lacking)
    return Settings(preset, **given | shared | changes), notes
