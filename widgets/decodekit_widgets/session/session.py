"""One explorer: a history of states, and a worker that answers the present one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

from decodekit.analysis.stable import Span
from decodekit.models.base import Model, ModelUnavailable
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import Vocabulary
from decodekit_widgets.session import experiments, knobs, runner
from decodekit_widgets.session.ahead import LookAhead
from decodekit_widgets.session.form import Form
from decodekit_widgets.session.models import LoadedModels
from decodekit_widgets.session.results import Result, Results
from decodekit_widgets.session.shown import Shown, explain
from decodekit_widgets.session.supplier import Supplier
from decodekit_widgets.session.worker import Job, Worker
from decodekit_widgets.state.conversation import Conversation
from decodekit_widgets.state.history import UndoHistory
from decodekit_widgets.state.own_stages import own_sliders, with_latest_classes
from decodekit_widgets.state.source import ModelSource
from decodekit_widgets.state.state import FUTURES, State
from decodekit_widgets.views.scene import Scene, Status

_GRACE = 0.1  # seconds


class Session:
    """The controls are drawn from `form` and `bands`, and the views from `shown`."""

    def __init__(
        self,
        state: State,
        model: Model | None,
        recorded: Result | None,
        threads: bool,
        look_ahead: bool | None = None,
    ) -> None:
        self.history, self.shown = UndoHistory(state), Shown()
        # A recorded trace's model counts as one that has worked, so that it is never given up.
        models = {recorded.state.source.name: recorded.state.source} if recorded else {}
        self.form = Form(state, state.settings, look_ahead=look_ahead, models=models)
        self.bands: Mapping[str, Span] = {}
        self.on_form: Callable[[], None] = lambda: None
        self.on_bands: Callable[[], None] = lambda: None
        self.lock, self.settled, self.worker = self.shown.lock, Event(), Worker(threads)
        self.supplier = Supplier(LoadedModels(model, threads), recorded, self._progress)
        self.answered = Event()  # unlike `settled`, it stays set
        self._results, self._closed = Results(recorded), False
        self._job = 0  # counts the worker's jobs; only the latest may publish
        self._latest: Result | None = None  # how far that job has got

    @property
    def state(self) -> State:
        return self.history.present

    @property
    def has_recorded(self) -> bool:
        """Whether a recorded trace answers the present state."""
        recorded = self._results.recorded
        return bool(recorded and recorded.state.same_run(self.state))

    @property
    def looks_ahead(self) -> bool:
        return self.form.looks_ahead and self.worker.threads

    @property
    def vocabulary(self) -> Vocabulary | None:
        """That of the present model, if it has come, or has left a result."""
        if model := self.supplier.models.ready(self.state.source):
            return model.vocabulary
        results = filter(None, (self._results.last, self._results.recorded))
        own = (r.scene.trace for r in results if r.state.source.name == self.state.source.name)
        return next((trace.vocabulary for trace in own), None)

    @property
    def reply(self) -> str | None:
        """The text on show, if the present prompt can go on from it."""
        scene, answered = self.shown.scene, self.shown.state
        if not (scene and answered and answered.same_start(self.state)) or scene.tree:
            return None
        if scene.trace.prompt.source and not self.state.conversation.chat:
            return None  # an encoder's input does not run on into the output
        return scene.trace.sequences[scene.sample(self.shown.focus)].text

    def check_recorded(self) -> list[str]:
        """If a recorded trace holds its model, check that now. Returns the warnings."""
        recorded = self._results.recorded
        if recorded and (model := recorded.scene.trace.model):
            notices = self.supplier.notes(recorded.state.source, model)
            scene = replace(recorded.scene, notices=notices)
            self._results.recorded = replace(recorded, scene=scene)
        return self.supplier.take_warnings()

    def apply(
        self, state: State, gesture: str | None = None, *, resume: bool = False, mark: bool = False
    ) -> None:
        """Make it the present state. Every change but undo and redo comes through here.

        `gesture` names a control that is being dragged or typed in. With `resume`, a stopped run
        is not taken for the answer. `mark` points out the controls that this changes.
        """
        with self.lock:
            self.require_open()
            try:
                state = replace(state, choices=with_latest_classes(state.choices))
                own_sliders(state.choices)
            except Exception as error:  # the user's constructor has failed, or a range is unsound
                self.refuse(explain(error))
                return
            self.history.record(state, gesture)
            self._answer_present(resume, mark)

    def change(
        self, change: Callable[[State], State], gesture: str | None = None, **options: bool
    ) -> None:
        """A control's change. If it is refused, the control goes back and the page says why."""
        with self.lock:
            try:
                state = change(self.state)
            except Exception as error:  # a user's stage may refuse a number in any way
                self.refuse(explain(error))
            else:
                self.apply(state, gesture, **options)

    def edit(
        self, edit: Callable[[Conversation], Conversation], gesture: str | None = None
    ) -> None:
        def change(state: State) -> State:
            return replace(state, conversation=edit(state.conversation.spelled(self.vocabulary)))

        self.change(change, gesture)

    def move(self, steps: int) -> bool:
        """Undo (-1) or redo (1). False if there is nothing to."""
        with self.lock:
            self.require_open()
            if moved := self.history.move(steps):
                self.form = replace(self.form, drafts={}, imported=None)
                self._answer_present(mark=True)
            return moved

    def end_gesture(self, control: str | None = None) -> None:
        with self.lock:
            self.history.end_gesture(control)

    def resume(self) -> None:
        """Carry on after a stop, or try again after a failure."""
        with self.lock:
            self.apply(self.state.with_model(self.form.failed or self.state.source), resume=True)

    def refuse(self, refusal: str) -> None:
        with self.lock:
            self.on_form()
            self.shown.report(replace(self.shown.status, refusal=refusal, drafts=self._problems()))

    def rearrange(self, **changes: Any) -> None:
        """A change to the form that leaves the state and the result as they are."""
        with self.lock:
            self.form = replace(self.form, **changes)
            self.on_form()
            self.renew_idle_work()

    def renew_idle_work(self) -> None:
        with self.lock:
            last = self._results.last
            if last and self.settled.is_set() and (idle := self._idle(last, self._job)):
                self.worker.submit(idle)

    def stop(self) -> None:
        """The text so far becomes the result."""
        with self.lock:
            if self.settled.is_set():
                return
            latest, source = self._latest, self.state.source
            if model := self.supplier.models.ready(source):
                model.interrupt()  # a server may be slow to answer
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

    def require_open(self) -> None:
        if self._closed:
            raise ValueError("This explorer is closed. Call explore again.")

    def _answer_present(self, resume: bool = False, mark: bool = False) -> None:
        state = self.state
        self._fit(mark, marked=(), failed=None)
        known = self._results.known(state)
        known = None if known and resume and not known.whole else known
        self._cancel()
        self.settled.clear()
        status = self._status(busy=True, stale=not known, timing=self.shown.status.timing)
        self.shown.preview(
            state, None if known else self.form.plan, status, 0 if known else self._grace()
        )
        self.worker.submit(self._answer(state, known, self._job))

    def _grace(self) -> float:
        """Drawing the wait would only hold up a text that has been worked out ahead."""
        form, old = self.form, self.shown.state
        follows = self.worker.threads and old and old.same_start(form.state)
        return _GRACE if follows and form.plan and self._results.ready.expects(form.plan) else 0

    def _answer(self, state: State, result: Result | None, job: int) -> Job:
        """The worker's job."""
        supplier = self.supplier
        try:
            if result is None:
                model = yield from supplier.side_a(state)
                if not self.form.plan:
                    with suppress(ValueError):  # the run meets it again, once the form is drawn
                        state.start(model)  # without the lock, since it may wait for a server
                with self.lock:
                    if job == self._job and not self.form.plan:  # the model has only just come
                        self._fit(is_encoded=True)
                        self.shown.report(replace(self.shown.status, message="", progress=None))
                notes, publish = supplier.notes(state.source, model), partial(self._publish, job)
                result = yield from runner.generate(
                    state, model, notes, self._results, self.shown.scene, publish
                )
            result = replace(result, scene=replace(result.scene, ended=True))
            yield from runner.warm(result.scene, self.shown.focus)
            with self.lock:
                if job == self._job:
                    self._latest = result
            scene = yield from runner.explain_run(result, supplier, self._results.ready)
        except Exception as error:
            return self._fail(job, error)
        with self.lock:
            if job != self._job:
                return None
            result = replace(result, scene=scene)
            self._present(result, self._status(timing=result.timing, stopped=not result.whole))
            self._results.last = result
            idle = self._idle(result, job)
            self._settle()
        yield from idle or ()
        return None

    def _idle(self, result: Result, job: int) -> Job | None:
        """The model is spare from this call on, until anything else asks for it."""
        form, scene, shown = self.form, result.scene, self.shown
        model, bands = self.supplier.models.ready(form.state.source), self._find_bands(result, job)
        suited = form.tab != FUTURES
        if scene.shows_parts(shown.focus) and scene.effects(shown.focus) is None:
            return self._attribute(result, job)
        if not result.whole or shown.status.stale:
            return None
        if not (model and suited and self.looks_ahead):
            return bands

        def dropped() -> bool:
            return job != self._job or not self.looks_ahead

        ahead = LookAhead(model, form, scene, shown.focus, self._results.ready, dropped)
        return ahead.around(bands, self.worker, shown.redraw)

    def _attribute(self, result: Result, job: int) -> Job:
        """The user has asked for this, so it comes first, and may load the model."""
        load = partial(self.supplier.side_a, result.state)
        yield from experiments.attribute(result.scene, self.shown.focus, load)
        self.shown.redraw()
        yield from self._idle(result, job) or ()

    def _find_bands(self, result: Result, job: int) -> Iterator[None]:
        names = [] if result.scene.tree else knobs.banded(self.form.knobs, self.form.unfolded)
        # While the text is the same, an old band stays until its successor is known.
        bands = {name: span for name, span in self.bands.items() if name in names}
        for name in names:
            values = knobs.notches(self.form.sliders[name])
            span = yield from runner.band(result.scene.trace, name, values)
            bands = {n: known for n, known in (bands | {name: span}).items() if known}
            with self.lock:
                if job == self._job:
                    self._set_bands(bands)

    def _publish(self, job: int, part: Result) -> None:
        list(runner.warm(part.scene, self.shown.focus))
        with self.lock:
            if job == self._job:
                self._latest = part
                self._present(part, self._status(busy=True, refusal=self.shown.status.refusal))

    def _present(self, result: Result, status: Status) -> None:
        before = _ends(self.shown.scene)
        self.shown.present(result.scene, result.state, status)
        if result.scene.tree or _ends(result.scene) != before:
            self._set_bands({})

    def _progress(self, source: ModelSource, message: str, fraction: float | None) -> None:
        with self.lock:
            if not self.settled.is_set():
                news = f"{source.name}: {message}…"
                self.shown.report(replace(self.shown.status, message=news, progress=fraction))

    def _fail(self, job: int, error: Exception) -> None:
        with self.lock:
            if job != self._job:
                return
            latest, models, source = self._latest, self.supplier.models, self.state.source
            if is_lost := isinstance(error, ModelUnavailable):
                models.disconnect(source)
            may_pass = is_lost or not (latest or models.ready(source))
            self._give_up_model()
            # A sound text stays: one that a server broke off, or whose tab's own view has failed.
            is_sound = latest and (is_lost or latest.scene.ended)
            self._rest_on(latest if is_sound else None, error=explain(error), retry=may_pass)

    def _give_up_model(self) -> bool:
        """A model that has never come is taken out of the history, so that the sliders work."""
        last, asked = self._results.last, self.state.source
        if not last or last.state.source == asked or self.form.models.get(asked.name) == asked:
            return False
        if self.supplier.models.ready(asked):
            return False
        working = last.state.source
        self.history.rewrite(lambda s: s.with_model(working) if s.source == asked else s)
        self._fit(failed=asked)
        return True

    def _rest_on(self, result: Result | None, **status: Any) -> None:
        """End the work early, on this result or else the last one."""
        self._cancel()
        self._set_bands({})
        if result:
            scene = result.scene if result.whole else result.scene.cancelled()
            self._results.last = replace(result, scene=scene)
        if last := self._results.last:
            stale = not last.state.same_run(self.state)
            status = {"stale": stale, "timing": last.timing, "stopped": not last.whole} | status
            self._present(last, self._status(**status))
        elif self.shown.scene and self.shown.state:  # the very first run has failed part way
            self.shown.present(
                self.shown.scene.cancelled(), self.shown.state, self._status(**status)
            )
        else:
            self.shown.report(self._status(**status))
        self._settle()
        if last and last.scene.shows_parts(self.shown.focus):
            self.renew_idle_work()

    def _fit(self, mark: bool = False, is_encoded: bool = False, **changes: Any) -> None:
        old, model = self.form, self.supplier.models.ready(self.state.source)
        self.form = replace(old.fitted(self.state, model, is_encoded), **changes)
        if mark:
            self.form = self.form.marking_changes(old)
        self.on_form()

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
        self._job, self._latest = self._job + 1, None
        self.worker.submit(None)


def _ends(scene: Scene | None) -> list[Prefix]:
    return [sequence.prefix for sequence in scene.trace.sequences] if scene else []
