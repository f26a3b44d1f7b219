"""One explorer's state: changes make requests, and a worker answers the latest."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

from decodekit.analysis.stable import Span
from decodekit.engines.reading import import_settings
from decodekit.models.base import Model
from decodekit.tokens.prefix import Prefix
from decodekit_widgets.keywords import read_keywords
from decodekit_widgets.session import knobs, runner
from decodekit_widgets.session.actions import after_click
from decodekit_widgets.session.ahead import LookAhead
from decodekit_widgets.session.form import Draft, Form
from decodekit_widgets.session.models import LoadedModels, ModelSource
from decodekit_widgets.session.prompt import PromptForm
from decodekit_widgets.session.request import FUTURES, Request
from decodekit_widgets.session.results import Result, Results
from decodekit_widgets.session.shown import Shown, explain
from decodekit_widgets.session.supplier import Supplier
from decodekit_widgets.session.worker import Job, Worker
from decodekit_widgets.views.scene import Scene, Status

Change = Callable[[Request], Request]
_GRACE = 0.1  # seconds


class Session:
    """The controls are drawn from `form` and `bands`, and the views from `shown`."""

    def __init__(
        self,
        request: Request,
        model: Model | None,
        recorded: Result | None,
        threads: bool,
        look_ahead: bool | None = None,
    ) -> None:
        self.form, self.shown = Form(request, request.settings, look_ahead=look_ahead), Shown()
        self.bands: Mapping[str, Span] = {}
        self.on_form: Callable[[], None] = lambda: None
        self.on_bands: Callable[[], None] = lambda: None
        self.lock, self.settled, self.worker = self.shown.lock, Event(), Worker(threads)
        self.supplier = Supplier(LoadedModels(model, threads), recorded, self._progress)
        self.answered = Event()  # unlike `settled`, it stays set
        self._results, self._closed = Results(recorded), False
        self._sources: dict[str, ModelSource] = {}  # each name's latest backend
        self._turn = 0  # counts requests; the worker publishes only for the current one
        self._latest: Result | None = None  # how far the current request has got

    @property
    def has_recorded(self) -> bool:
        """Whether a recorded trace answers what the controls ask for."""
        recorded = self._results.recorded
        return bool(recorded and recorded.request.same_run(self.form.request))

    @property
    def looks_ahead(self) -> bool:
        return self.form.looks_ahead and self.worker.threads

    def check_recorded(self) -> list[str]:
        """If a recorded trace holds its model, check that now. Returns the warnings."""
        recorded = self._results.recorded
        if recorded and (model := recorded.scene.trace.model):
            notices = self.supplier.notes(recorded.request.source, model)
            scene = replace(recorded.scene, notices=notices)
            self._results.recorded = replace(recorded, scene=scene)
        return self.supplier.take_warnings()

    def source_named(self, name: str) -> ModelSource:
        return self._sources.get(name) or ModelSource.named(name)

    def submit(self, request: Request, resume: bool = False) -> None:
        """With `resume`, a stopped run is not taken for the answer."""
        with self.lock:
            if self._closed:
                raise ValueError("This explorer is closed. Call explore again.")
            self._fit(request)
            known = self._results.known(request)
            known = None if known and resume and not known.whole else known
            self._cancel()
            self.settled.clear()
            status = self._status(busy=True, stale=not known, timing=self.shown.status.timing)
            self.shown.preview(
                request, None if known else self.form.plan, status, 0 if known else self._grace()
            )
            self.worker.submit(self._answer(request, known, self._turn))

    def change(self, change: Change) -> None:
        """A control's change. If it is refused, the control goes back and the page says why."""
        with self.lock:
            try:
                request = change(self.form.request)
            except ValueError as error:
                self._refuse(explain(error))
            else:
                self.submit(request)

    def set(self, changes: Mapping[str, Any]) -> None:
        self.change(lambda request: request.with_changes(changes))

    def type(self, box: str, text: str) -> None:
        """Text for a slider's box or "others". If it is refused, it stays there to be mended."""
        with self.lock:
            try:
                request = self.form.typed(box, text)
            except ValueError as error:
                self.form = self.form.with_draft(box, Draft(text, explain(error)))
                self._refuse("")
            else:
                self.form = self.form.with_draft(box, None)
                self.submit(request)
                if box == knobs.OTHERS:  # a setting that has a control leaves the box for it
                    self._point_at(name for name in read_keywords(text) if name in knobs.CONTROLS)

    def edit_prompt(self, **changes: Any) -> None:
        with self.lock:
            old = self.form.prompt or PromptForm("")
            self.submit(self.form.request.with_form(old, replace(old, **changes)))

    def act(self, action: str, argument: str) -> None:
        """A click in a view."""
        with self.lock:
            if action == "resume":
                return self.submit(self.form.request, resume=True)
            try:
                request, changed = after_click(self.shown, self.form.request, action, argument)
            except ValueError as error:
                return self._refuse(explain(error))
            if request is not self.form.request:
                self.submit(request)
                self._point_at(changed)
        return None

    def import_settings(self, content: str | bytes, engine: str | None) -> bool:
        """False if they could not be read."""
        with self.lock:
            try:
                found = import_settings(content, engine)
                request = self.form.request.with_imported(found.settings)
            except ValueError as error:
                self.form = replace(self.form, imported=explain(error))
                self.on_form()
                return False
            self.form = replace(self.form, imported=found)
            self.submit(request)
            self._point_at(found.taken.values())
            return True

    def unfold(self, unfolded: bool) -> None:
        self._rearrange(unfolded=unfolded)

    def allow_look_ahead(self, allowed: bool | None) -> None:
        self._rearrange(look_ahead=allowed)

    def stop(self) -> None:
        """The text so far becomes the result."""
        with self.lock:
            if self.settled.is_set():
                return
            latest, source = self._latest, self.form.request.source
            if model := self.supplier.models.ready(source):
                model.interrupt()  # a server may be slow to answer
            if latest and not latest.whole:
                latest = replace(latest, scene=latest.scene.cancelled())
            if not latest and self._give_up_model():
                self._rest_on(None, message=f"Stopped loading {source.name}.")
            else:
                self._rest_on(latest, stopped=True)

    def close(self) -> None:
        with self.lock:
            self._cancel()
            self._closed, self._results = True, Results()
            self.supplier = Supplier(LoadedModels(), None, self._progress)
            self._settle()

    def _grace(self) -> float:
        """Drawing the wait would only hold up a text that has been worked out ahead."""
        form, old = self.form, self.shown.request
        follows = self.worker.threads and old and old.same_start(form.request)
        return _GRACE if follows and form.plan and self._results.ready.expects(form.plan) else 0

    def _rearrange(self, **changes: Any) -> None:
        """A change to the form that leaves the result as it is."""
        with self.lock:
            self.form, last = replace(self.form, **changes), self._results.last
            self.on_form()
            if self.settled.is_set() and last and last.whole and not self.shown.status.stale:
                self.worker.submit(self._idle(last, self._turn))

    def _answer(self, request: Request, result: Result | None, turn: int) -> Job:
        """The worker's job."""
        supplier = self.supplier
        try:
            if result is None:
                model = yield from supplier.side_a(request)
                with self.lock:
                    if turn == self._turn and not self.form.plan:  # the model has only just come
                        self._fit(request)
                        self.shown.report(replace(self.shown.status, message="", progress=None))
                notes, publish = supplier.notes(request.source, model), partial(self._publish, turn)
                result = yield from runner.generate(
                    request, model, notes, self._results, self.shown.scene, publish
                )
            result = replace(result, scene=replace(result.scene, ended=True))
            yield from runner.warm(result.scene, self.shown.focus)
            with self.lock:
                if turn == self._turn:
                    self._latest = result
            scene = yield from runner.explain_run(
                result.scene, request, supplier, self._results.ready
            )
        except Exception as error:
            return self._fail(turn, error)
        with self.lock:
            if turn != self._turn:
                return None
            result = replace(result, scene=scene)
            self._present(result, self._status(timing=result.timing, stopped=not result.whole))
            self._results.keep(result)
            idle = self._idle(result, turn)
            self._settle()
        if result.whole:
            yield from idle
        return None

    def _idle(self, result: Result, turn: int) -> Job:
        """The model is spare from this call on, until anything else asks for it."""
        form, bands = self.form, self._find_bands(result, turn)
        model = self.supplier.models.ready(form.request.source)
        # A user's stage may print, count or draw random numbers, so it is not run on a guess.
        suited = form.tab != FUTURES and not form.settings.stages
        if not (model and suited and self.looks_ahead):
            return bands

        def dropped() -> bool:
            return turn != self._turn or not self.looks_ahead

        trace, ready = result.scene.trace, self._results.ready
        ahead = LookAhead(model, form, trace, self.shown.focus, ready, dropped)
        return ahead.around(bands, self.worker)

    def _find_bands(self, result: Result, turn: int) -> Iterator[None]:
        names = [] if result.scene.tree else knobs.banded(self.form.knobs, self.form.unfolded)
        # While the text is the same, an old band stays until its successor is known.
        bands = {name: span for name, span in self.bands.items() if name in names}
        for name in names:
            values = knobs.notches(knobs.SLIDERS[name])
            span = yield from runner.band(result.scene.trace, name, values)
            bands = {n: known for n, known in (bands | {name: span}).items() if known}
            with self.lock:
                if turn == self._turn:
                    self._set_bands(bands)

    def _publish(self, turn: int, part: Result) -> None:
        list(runner.warm(part.scene, self.shown.focus))
        with self.lock:
            if turn == self._turn:
                self._latest = part
                self._present(part, self._status(busy=True, refusal=self.shown.status.refusal))

    def _present(self, result: Result, status: Status) -> None:
        before = _ends(self.shown.scene)
        self.shown.present(result.scene, result.request, status)
        if result.scene.tree or _ends(result.scene) != before:
            self._set_bands({})

    def _progress(self, source: ModelSource, message: str, fraction: float | None) -> None:
        with self.lock:
            if not self.settled.is_set():
                news = f"{source.name}: {message}…"
                self.shown.report(replace(self.shown.status, message=news, progress=fraction))

    def _fail(self, turn: int, error: Exception) -> None:
        with self.lock:
            if turn == self._turn:
                self._give_up_model()
                # A sound text stays, even though its tab's own view of it has failed.
                sound = self._latest and self._latest.scene.ended
                self._rest_on(self._latest if sound else None, error=explain(error))

    def _give_up_model(self) -> bool:
        """If the model asked for is not there, go back to the last, so that the sliders work."""
        last, asked = self._results.last, self.form.request
        if not last or last.request.source == asked.source:
            return False
        if self.supplier.models.ready(asked.source):
            return False
        # A change of model drops the forks and the EOS ids, which a typo must not cost.
        alone = asked == last.request.with_model(asked.source)
        self._fit(last.request if alone else asked.with_model(last.request.source))
        return True

    def _rest_on(self, result: Result | None, **status: Any) -> None:
        """End the work early, on this result or else the last one."""
        self._cancel()
        self._set_bands({})
        if result:
            self._results.keep(result)
        scene, request = self.shown.scene, self.shown.request
        if last := self._results.last:
            stale = not last.request.same_run(self.form.request)
            status = {"stale": stale, "timing": last.timing, "stopped": not last.whole} | status
            self._present(last, self._status(**status))
        elif scene and request:  # the very first run has failed part way
            self.shown.present(scene.cancelled(), request, self._status(**status))
        else:
            self.shown.report(self._status(**status))
        self._settle()

    def _fit(self, request: Request) -> None:
        recorded = self._results.recorded
        vocabulary = recorded.scene.trace.vocabulary if recorded else None
        model = self.supplier.models.ready(request.source)
        self.form = self.form.fitted(request, model, vocabulary)
        self._sources[request.source.name] = request.source
        self.on_form()

    def _point_at(self, settings: Iterable[str]) -> None:
        self.form = self.form.pointing_at(settings)
        self.on_form()

    def _refuse(self, refusal: str) -> None:
        self.on_form()
        self.shown.report(replace(self.shown.status, refusal=refusal, drafts=self._problems()))

    def _status(self, **values: Any) -> Status:
        return Status(drafts=self._problems(), **values)

    def _problems(self) -> tuple[str, ...]:
        return tuple(draft.problem for draft in self.form.drafts.values())

    def _set_bands(self, bands: Mapping[str, Span]) -> None:
        self.bands = bands
        self.on_bands()

    def _settle(self) -> None:
        self.answered.set()
        self.settled.set()

    def _cancel(self) -> None:
        self._turn, self._latest = self._turn + 1, None
        self.worker.submit(None)


def _ends(scene: Scene | None) -> list[Prefix]:
    return [sequence.prefix for sequence in scene.trace.sequences] if scene else []
