"""The explorer: controls make requests, a worker answers them, and the inspector shows that."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from threading import Event
from time import perf_counter
from typing import Any

import ipywidgets as w

from decodekit.analysis.stable import stable_spans
from decodekit.draw.noise import new_seed
from decodekit.loop import Run
from decodekit.models.base import Model
from decodekit.pipeline import inherit
from decodekit.prompts import _normalised as normalise_prompt
from decodekit.trace import Trace
from decodekit_widgets import runner
from decodekit_widgets.controls.code import CodeBar
from decodekit_widgets.controls.header import Header
from decodekit_widgets.controls.sidebar import Sidebar
from decodekit_widgets.inspector import Inspector, explain
from decodekit_widgets.panel import styled
from decodekit_widgets.request import BEAMS, COMPARE, SAMPLING, Request
from decodekit_widgets.shelf import Shelf, Source
from decodekit_widgets.viewer import Viewer
from decodekit_widgets.views.markup import plural
from decodekit_widgets.views.page import summary
from decodekit_widgets.views.scene import Scene
from decodekit_widgets.worker import Worker

_BRANCHES = 12
_FIRST_RUN_SECONDS = 30  # how long displaying waits, so that the snapshot has a result


class Explorer(Viewer):
    """Made by `explore`. `controls` holds its widgets by name, and `bands` the stable ranges."""

    def __init__(
        self,
        request: Request,
        model: Model | None,
        recorded: tuple[Request, Trace] | None,
        threads: bool,
    ) -> None:
        super().__init__(Inspector(self._act))
        self.error: str | None = None
        self.bands: dict[str, tuple[float, float]] = {}
        self._lock, self._settled = self._inspector.lock, Event()
        self._worker, self._shelf = Worker(threads), Shelf(model)
        self._request, self._turn = request, 0
        self._recorded = recorded
        self._good: tuple[Request, Scene, str] | None = None  # the last result, and its status
        self._header = Header(self._control, threads)
        self._sidebar = Sidebar(self._control, threads, self._tag)
        self._code = CodeBar()
        self._inspector.box.children += (self._code.box,)
        body = styled(w.Box([self._sidebar.box, self._inspector.box]), "dk-body")
        self.widget.children = (self._header.box, body)
        groups = (self._header, self._sidebar, self._sidebar.sliders, self._code)
        self.controls |= {name: c for group in groups for name, c in group.widgets.items()}
        self._submit(request)

    def set(self, *, model: str | None = None, prompt: Any = None, **settings: Any) -> None:
        """Change the model's name, the prompt or any settings, as the controls would."""
        with self._lock:
            request = self._request
            if model is not None:
                request = request.with_input(source=Source(model))
            if prompt is not None:
                request = request.with_input(prompt=normalise_prompt(prompt))
            self._submit(request.with_settings(settings))

    def wait(self, timeout: float | None = None, *, bands: bool = False) -> bool:
        """Block until the latest change has its result (and its bands). False on a timeout."""
        return self._worker.wait(timeout) if bands else self._settled.wait(timeout)

    def stop(self) -> None:
        """Stop generating, and keep the text so far."""
        with self._lock:
            scene, running = self._inspector.scene, not self._settled.is_set()
            self._cancel()
            if scene and running:
                trace = runner.cancelled(scene.trace)
                self._inspector.present(replace(scene, trace=trace), summary(trace))
            elif running:
                self._inspector.report("Stopped.")
            self._settle()

    def code(self, engine: str = "decodekit") -> str:
        """The call that repeats the result in an engine, with what cannot be carried over."""
        return self._code.text(engine)

    def close(self) -> None:
        with self._lock:
            self._cancel()
            self._settled.set()
            self._good = self._recorded = None
            self._shelf = Shelf()
            self._code.forget()
            super().close()

    def _await_snapshot(self) -> None:
        self.wait(_FIRST_RUN_SECONDS)

    # From the controls to a request

    def _control(self, name: str, value: Any) -> None:
        with self._lock:
            if name == "stop":
                return self.stop()
            try:
                request = self._changed(self._request, name, value)
            except ValueError as error:
                self._show_controls(self._request)
                return self._show_error(error)
            self._submit(request)

    def _changed(self, request: Request, name: str, value: Any) -> Request:
        match name:
            case "settings":
                return request.with_settings(value)
            case "typed":
                return request.with_settings(value())
            case "seed" | "new_seed":
                return request.with_settings({"seed": new_seed() if value is None else value})
            case "prompt":
                return request.with_input(prompt=value)
            case "model":
                return request.with_input(source=self._shelf.source(value, request.source.backend))
            case "backend":
                return replace(request, source=Source(request.source.name, value))
            case "preset":
                return request.with_preset(value or None, self.controls["max_new_tokens"].value)
            case "tab":
                return request.with_tab(value, self._in_beams)
        return replace(request, **{name: value})

    def _act(self, action: str, number: int) -> None:
        with self._lock:
            scene = self._inspector.scene
            if action == "fork":
                self._control("settings", {"forced_token_ids": self._inspector.fork_at(number)})
            elif scene and action == "branch" and number < len(scene.branches):
                self._control("settings", {"forced_token_ids": list(scene.branches)[number]})
            elif scene and action == "try" and number < len(scene.findings or ()):
                self._control("settings", (scene.findings or ())[number].suggestion)

    def _submit(self, request: Request) -> None:
        with self._lock:
            if self.closed:
                raise ValueError("This explorer is closed. Call explore again.")
            self._cancel()
            self._request, self.error = request, None
            self._settled.clear()
            self._header.widgets["stop"].disabled = False
            if run := self._show_controls(request):
                self._inspector.preview(run.plan)
            job = self._answer(request, run, self._turn)
            self._worker.submit(job)

    def _show_controls(self, request: Request) -> Run | None:
        model, run = self._shelf.ready(request.source), None
        settings, known = request.settings, model or (self._recorded and self._recorded[1])
        try:
            if model:
                settings = inherit(settings, model.generation_config)
                run = request.start(model)
        except ValueError:
            pass  # the worker meets the same error, and reports it
        self._in_beams = settings.num_beams > 1
        tab = BEAMS if self._in_beams else COMPARE if request.comparing else SAMPLING
        self._header.show(request, tab, known.vocabulary if known else None)
        self._sidebar.show(request, settings, run.plan if run else None)
        return run

    # From a request to a scene. This part runs in the worker.

    def _answer(self, request: Request, run: Run | None, turn: int) -> Iterator[None]:
        def fetch(source: Source, role: str = "A") -> Model:
            return self._shelf.fetch(source, lambda *p: self._progress(turn, source, *p), role)

        try:
            scene, timing = self._scene_for(request), ""
            trace = self._known(request)
            if trace is None:
                model = fetch(request.source)
                with self._lock:
                    if run is None and turn == self._turn:
                        self._show_controls(request)
                started, calls = perf_counter(), model.forward_calls
                trace = yield from runner.stream(
                    model, run or request.start(model), lambda t: self._publish(turn, scene(t))
                )
                passes = plural(model.forward_calls - calls, "model call")
                timing = f"{perf_counter() - started:.2f} s, {passes}"
            yield from runner.warm(trace, self._inspector.focus.sample)
            result = yield from runner.explain_run(scene(trace), request, fetch)
            self._publish(turn, result, summary(trace, timing), request)
        except Exception as error:
            return self._fail(turn, request, error)
        yield from self._find_bands(turn, trace)

    def _known(self, request: Request) -> Trace | None:
        """A recorded run keeps its own tokens, and a change of view needs no new ones."""
        last = self._good and (self._good[0], self._good[1].trace)
        pairs = filter(None, (self._recorded, last))
        return next((trace for old, trace in pairs if old.same_run(request)), None)

    def _scene_for(self, request: Request) -> Any:
        old, last = self._good[:2] if self._good else (None, None)

        def scene(trace: Trace) -> Scene:
            if last and trace is last.trace:
                return replace(last, comparison=None, followed=None)
            related = last and old and old.source.name == request.source.name
            related = related and last and last.beams == (trace.settings.num_beams > 1)
            forks = related and last and last.trace.prompt == trace.prompt
            branches = {(): ""} | (dict(last.branches) if last and forks else {})
            branches[trace.settings.forced_token_ids] = trace.text
            if len(branches) > _BRANCHES:
                del branches[list(branches)[1]]
            previous = replace(last.trace, steps=(), model=None) if last and related else None
            return Scene(trace, previous, branches=branches, editable=True)

        return scene

    def _publish(
        self, turn: int, scene: Scene, status: str = "", finished: Request | None = None
    ) -> None:
        for _ in runner.warm(scene.trace, self._inspector.focus.sample):
            pass
        with self._lock:
            if turn != self._turn:
                return
            if not self._good or scene.trace.text != self._good[1].trace.text:
                self._show_bands({})
            self._inspector.present(scene, status or summary(scene.trace))
            if finished:
                self._good = finished, scene, status
                self._code.show(scene.trace)
                self._settle()

    def _progress(self, turn: int, source: Source, message: str, fraction: float | None) -> None:
        with self._lock:
            if source.name == self._request.source.name or turn == self._turn:
                self._inspector.report(f"{source.name}: {message}…", fraction)

    def _fail(self, turn: int, request: Request, error: Exception) -> None:
        with self._lock:
            if turn != self._turn:
                return
            if self._good:
                good, scene, status = self._good
                self._inspector.present(scene, status)
                if not self._shelf.ready(request.source):  # so that the sliders go on working
                    self._request = request.with_input(source=good.source)
                    self._show_controls(self._request)
            self._show_error(error)
            self._settle()

    def _find_bands(self, turn: int, trace: Trace) -> Iterator[None]:
        with self._lock:
            notches = self._sidebar.sliders.notches()
        bands = {name: span for name, span in self.bands.items() if name in notches}
        for name, values in notches.items():
            try:
                for bands[name] in stable_spans(trace, name, values):
                    yield
            except Exception:  # the range cannot be known, as for another engine's samples
                bands.pop(name, None)
            with self._lock:
                if turn == self._turn:
                    self._show_bands(dict(bands))

    def _show_bands(self, bands: dict[str, tuple[float, float]]) -> None:
        if bands != self.bands:
            self.bands = bands
            self._sidebar.show_bands(bands)

    def _show_error(self, error: Exception) -> None:
        self.error = explain(error)
        self._inspector.report(error=self.error)

    def _cancel(self) -> None:
        self._turn += 1
        self._worker.submit(None)

    def _settle(self) -> None:
        self._header.widgets["stop"].disabled = True
        self._settled.set()
