"""Turn a request into scenes. Every function here yields often, so that it can be dropped."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

from decodekit.analysis.compare import Comparison, compare
from decodekit.analysis.findings.diagnose import diagnose
from decodekit.analysis.stable import Span, stable_spans
from decodekit.config.settings import Settings
from decodekit.loop import Run, drive
from decodekit.models.base import Model
from decodekit.trace import Trace
from decodekit_widgets.keywords import read_keywords
from decodekit_widgets.session.models import ModelSource
from decodekit_widgets.session.request import LOW_PRECISION, SAME, SAMPLING, Request
from decodekit_widgets.views.scene import Scene

_INTERVAL = 0.05  # seconds between snapshots, at least
_DRAWING_SHARE = 0.25  # of the time, at most, however large the views grow
_ALONG_A = ("seed", "max_new_tokens", "forced_token_ids")

Fetch = Callable[[ModelSource, str], Model]  # a source and its role -> the model


def stream(
    model: Model, run: Run, publish: Callable[[Trace], None] | None = None
) -> Generator[None, None, Trace]:
    calls, due = model.forward_calls, 0.0
    for _ in drive(model, [run]):
        # Cached steps fly by. Showing them would only make the text blink.
        if publish and run.prefixes and model.forward_calls > calls and perf_counter() >= due:
            started = perf_counter()
            publish(Trace.of(run, model))
            due = started + max(_INTERVAL, (perf_counter() - started) / _DRAWING_SHARE)
        yield
    return Trace.of(run, model)


def explain_run(scene: Scene, request: Request, fetch: Fetch) -> Generator[None, None, Scene]:
    """Add what needs the whole run: a comparison, or findings and the greedy outcome."""
    trace = scene.trace
    if request.comparing:
        return replace(scene, comparison=(yield from _comparison(trace, request, fetch)))
    # The status line already says that a run met its length limit.
    findings = (f for f in diagnose(trace) if f.alarm or f.kind != "truncated")
    scene = replace(scene, findings=tuple(findings))
    if scene.beams and trace.model and not scene.greedy:
        plain = replace(request, parked=None).with_tab(SAMPLING, in_beams=True)
        forced = trace.settings.forced_token_ids
        greedy = plain.with_settings({"do_sample": False, "forced_token_ids": forced})
        scene = replace(scene, greedy=(yield from stream(trace.model, greedy.start(trace.model))))
    if scene.beams and request.follow:
        try:
            scene = replace(scene, followed=trace.follow(request.follow))
        except ValueError as error:  # the search itself is sound, so it stays on show
            scene = replace(scene, unfollowed=str(error))
    return scene


def band(trace: Trace, name: str, values: list[float]) -> Generator[None, None, Span | None]:
    """None where the stable range cannot be known, as for another engine's samples."""
    span = None
    try:
        for span in stable_spans(trace, name, values):  # noqa: B007
            yield
    except Exception:  # a user's stage may fail at values that nobody asked for
        return None
    return span


def warm(trace: Trace, sample: int) -> Iterator[None]:
    """Work out the ribbon's figures ahead, so that drawing it holds up no slider."""
    if not trace.settings.has_beams:
        for step, row, token_id in trace.route(min(sample, len(trace.sequences) - 1)):
            step.summary(row, token_id)
            yield


def _comparison(trace: Trace, request: Request, fetch: Fetch) -> Generator[None, None, Comparison]:
    side_b, own = request.side_b, trace.settings
    changes: dict[str, Any] = read_keywords(side_b.changes)
    if side_b.pinned:  # B still walks along A's tokens, under A's noise
        shared = {name: getattr(own, name) for name in _ALONG_A}
        own = side_b.pinned.replace(num_return_sequences=1, **shared)
    if side_b.preset == SAME:
        settings = own.replace(**changes)
    else:
        given: dict[str, Any] = dict(own.given) | {"seed": own.seed, "do_sample": own.sampling}
        settings = Settings(side_b.preset, **given | changes)
    if side_b.model == SAME:
        return compare(trace, settings)
    low = side_b.model == LOW_PRECISION
    model = fetch(
        ModelSource(request.source.name, dtype="bfloat16") if low else ModelSource(side_b.model),
        "B",
    )
    yield
    # One step is enough to carry B's model and settings; A's tokens are then scored in one pass.
    run = Run.start(model, trace.prompt, settings)
    next(drive(model, [run]))
    comparison = compare(trace, Trace.of(run, model))
    return replace(comparison, name_b=f"{model.name} (bfloat16)") if low else comparison
