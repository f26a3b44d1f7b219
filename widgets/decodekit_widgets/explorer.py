"""The explorer: controls make requests, a worker answers them, and the inspector shows that."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from threading import Event
from time import perf_counter
from typing import Any, Unpack

import ipywidgets as w

from decodekit.checks.wording import plural
from decodekit.config.options import Keywords
from decodekit.config.plan import inherit
from decodekit.loop import Run
from decodekit.models.base import Model
from decodekit.tokens.prefix import Prefix
from decodekit.trace import Trace
from decodekit_widgets.controls.code import CodeBar
from decodekit_widgets.controls.group import Change
from decodekit_widgets.controls.header import Header
from decodekit_widgets.controls.sidebar import Sidebar
from decodekit_widgets.inspector import Inspector, explain
from decodekit_widgets.panel import styled
from decodekit_widgets.session import runner
from decodekit_widgets.session.models import LoadedModels, ModelSource
from decodekit_widgets.session.request import Request
from decodekit_widgets.session.results import Result, Results
from decodekit_widgets.session.worker import Worker
from decodekit_widgets.viewer import Viewer
from decodekit_widgets.views.scene import Scene

_FIRST_RUN_SECONDS = 30  # how long displaying waits, so that the snapshot has a result


class Explorer(Viewer):
    """Made by `explore`. `error` is the message on show, if there is one."""

    def __init__(
        self, request: Request, model: Model | None, recorded: Result | None, threads: bool
    ) -> None:
        super().__init__(Inspector(self._act))
        self.error: str | None = None
        self._lock, self._settled = self._inspector.lock, Event()
        self._worker, self._models, self._results = (
            Worker(threads),
            LoadedModels(model),
            Results(recorded),
        )
        self._request = request
        self._turn = 0  # counts requests; the worker publishes only for the current one
        self._shown = 0  # the turn whose text is on show
        self._header = Header(self._change, self.stop, live=threads)
        self._sidebar = Sidebar(self._change, self._tag, live=threads)
        self._code = CodeBar(self._change)
        self._inspector.box.children += (self._code.box,)
        body = styled(w.Box([self._sidebar.box, self._inspector.box]), "dk-body")
        self.widget.children = (self._header.box, body)
        for group in (self._header, self._sidebar, self._sidebar.sliders, self._code):
            self.controls |= group.widgets
        self._submit(request)

    @property
    def bands(self) -> dict[str, tuple[float, float]]:
        """The stable range that is drawn on each slider."""
        return dict(self._sidebar.bands)

    def set(
        self, *, model: str | None = None, prompt: Any = None, **settings: Unpack[Keywords]
    ) -> None:
        """Change the model's name, the prompt or any settings, as the controls would."""
        with self._lock:
            request = (
                self._request if model is None else self._request.with_model(ModelSource(model))
            )
            request = request if prompt is None else request.with_prompt(prompt)
            self._submit(request.with_settings(settings))

    def wait(self, timeout: float | None = None, *, bands: bool = False) -> bool:
        """Block until the latest change has its result (and its bands). False on a timeout."""
        return self._worker.wait(timeout) if bands else self._settled.wait(timeout)

    def stop(self) -> None:
        """Stop generating, and keep the text so far."""
        with self._lock:
            if self._settled.is_set():
                return
            scene, begun = self._inspector.scene, self._shown == self._turn
            self._cancel()
            self._rest_on(scene)
            if not begun:
                older = " The text below is from before the change." if scene else ""
                self._inspector.report(f"Stopped.{older}")
            self._settle()

    def code(self, engine: str = "decodekit") -> str:
        """The call that repeats the result in an engine, with what cannot be carried over."""
        return self._code.text(engine)

    def close(self) -> None:
        with self._lock:
            self._cancel()
            self._settled.set()
            self._models, self._results, self._code.trace = LoadedModels(), Results(), None
            super().close()

    def _await_snapshot(self) -> None:
        self.wait(_FIRST_RUN_SECONDS)

    def _change(self, change: Change) -> None:
        with self._lock:
            try:
                request = change(self._request)
            except ValueError as error:
                self._show_controls()
                self._show_error(error)
            else:
                self._submit(request)

    def _act(self, action: str, number: int) -> None:
        with self._lock:
            if changes := self._inspector.settings_for(action, number):
                self._change(lambda request: request.with_settings(changes))

    def _submit(self, request: Request) -> None:
        if self.closed:
            raise ValueError("This explorer is closed. Call explore again.")
        self._cancel()
        self._request, self.error = request, None
        self._settled.clear()
        self.controls["stop"].disabled = False
        run, model = self._show_controls(), self._models.ready(request.source)
        if run and model and not self._results.known(request):
            self._inspector.preview(run, model.name)
        self._worker.submit(self._answer(request, run, self._turn))

    def _show_controls(self) -> Run | None:
        request, recorded, run = self._request, self._results.recorded, None
        settings, vocabulary = request.settings, recorded and recorded.scene.trace.vocabulary
        if model := self._models.ready(request.source):
            vocabulary = model.vocabulary
            with suppress(ValueError):  # the worker meets the same error, and reports it
                settings = inherit(settings, model.generation_config)
                run = request.start(model)
        self._header.show(request, settings.has_beams, vocabulary or None)
        self._sidebar.show(request, settings, run.plan if run else None)
        return run

    def _answer(self, request: Request, run: Run | None, turn: int) -> Iterator[None]:
        """The worker's job."""
        results, models = self._results, self._models

        def fetch(source: ModelSource, role: str) -> Model:
            return models.fetch(source, lambda *news: self._progress(source, *news), role)

        try:
            if known := results.known(request):
                trace, timing = known.scene.trace, known.timing
            else:
                model = fetch(request.source, "A")
                yield
                with self._lock:
                    if run is None and turn == self._turn:  # the model has only just come
                        self._show_controls()
                started, calls = perf_counter(), model.forward_calls
                trace = yield from runner.stream(
                    model,
                    run or request.start(model),
                    lambda partial: self._publish(turn, results.scene(request, partial)),
                )
                calls = model.forward_calls - calls
                timing = f"{perf_counter() - started:.2f} s, {plural(calls, 'model call')}"
            yield from runner.warm(trace, self._inspector.focus.sample)
            scene = yield from runner.explain_run(results.scene(request, trace), request, fetch)
            self._publish(turn, scene, Result(request, scene, timing))
        except Exception as error:
            self._fail(turn, error)
            return
        # While the text is the same, an old band stays until its successor is known.
        notches = self._sidebar.sliders.notches()
        bands = {name: span for name, span in self.bands.items() if name in notches}
        for name, values in notches.items():
            span = yield from runner.band(trace, name, values)
            bands = {n: known for n, known in (bands | {name: span}).items() if known}
            with self._lock:
                if turn == self._turn:
                    self._sidebar.show_bands(bands)

    def _publish(self, turn: int, scene: Scene, result: Result | None = None) -> None:
        list(runner.warm(scene.trace, self._inspector.focus.sample))
        with self._lock:
            if turn != self._turn:
                return
            if self.trace is None or _ends(scene.trace) != _ends(self.trace):
                self._sidebar.show_bands({})
            self._shown = turn
            self._inspector.present(scene, result.timing if result else "")
            if result:
                self._results = replace(self._results, last=result)
                self._code.show(scene.trace)
                self._settle()

    def _progress(self, source: ModelSource, message: str, fraction: float | None) -> None:
        with self._lock:
            if not self._settled.is_set():  # a newer request waits for this load too
                self._inspector.report(f"{source.name}: {message}…", fraction)

    def _fail(self, turn: int, error: Exception) -> None:
        with self._lock:
            if turn != self._turn:
                return
            last, failed = self._results.last, self._request
            self._rest_on(last.scene if last else self._inspector.scene)
            if last and not self._models.ready(failed.source):  # so that the sliders still work
                # A change of model drops the forks and the EOS ids, which a typo must not cost.
                alone = failed == last.request.with_model(failed.source)
                self._request = last.request if alone else failed.with_model(last.request.source)
                self._show_controls()
            self._show_error(error)
            self._settle()

    def _rest_on(self, scene: Scene | None) -> None:
        """Leave a scene on show that is not the whole answer to what the controls ask."""
        self._sidebar.show_bands({})
        if scene:
            if scene.trace.finish_reason is None:
                scene = replace(scene, trace=scene.trace.cancelled())
            self._inspector.present(scene)
            self._code.show(scene.trace)

    def _show_error(self, error: Exception) -> None:
        self.error = explain(error)
        self._inspector.report(error=self.error)

    def _cancel(self) -> None:
        self._turn += 1
        self._worker.submit(None)

    def _settle(self) -> None:
        self.controls["stop"].disabled = True
        self._settled.set()


def _ends(trace: Trace) -> list[Prefix]:
    return [sequence.prefix for sequence in trace.sequences]
