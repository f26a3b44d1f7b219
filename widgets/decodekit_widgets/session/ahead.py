"""Look ahead: work out the sliders' next notches, and try the cures, while the model is idle."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from decodekit.loop import Run, batched, rows_of
from decodekit.models.base import Model
from decodekit.trace import Trace
from decodekit_widgets.session import knobs, runner
from decodekit_widgets.session.cores import one_core
from decodekit_widgets.session.experiments import try_findings
from decodekit_widgets.session.form import Form
from decodekit_widgets.session.ready import Ready, run_key
from decodekit_widgets.session.spare import SpareTime
from decodekit_widgets.session.worker import SPARE, Job, Worker
from decodekit_widgets.views import page
from decodekit_widgets.views.scene import Focus, Scene

# Of one batch. A wider one is slower to give way, and each row attends to its whole text.
_ROWS, _TOKENS = 8, 4096
_PAUSE = 0.1  # seconds for the page to draw, and for a drag to go on, before any further work


class LookAhead:
    """One pause's worth. Every method yields often, so that it can be dropped."""

    def __init__(
        self,
        model: Model,
        form: Form,
        scene: Scene,
        focus: Focus,
        ready: Ready,
        dropped: Callable[[], bool],
    ) -> None:
        self._form, self._scene, self._focus, self._ready = form, scene, focus, ready
        self._model, self._spare, self._over = model, SpareTime(model, scene.trace, dropped), False
        sliders = knobs.movable(form.knobs, form.unfolded)
        self._moved = [name for name in sliders if name == form.moved]
        self._others = [name for name in sliders if name != form.moved]

    def around(self, bands: Iterator[None], worker: Worker, redraw: Callable[[], None]) -> Job:
        """The nearest notches come before the bands, unless somebody is waiting for those."""
        near = self._prepare(self._moved, (1, -1, 2, -2))
        worker.pause(_PAUSE)
        yield None
        # One step of a model that is not precise can take a whole prompt, to catch up.
        while self._model.precise and not worker.waiters and next(near, StopIteration) is None:
            yield None
        yield from bands
        yield SPARE
        worker.pause(_PAUSE)
        yield None
        yield from near
        state, spare = self._form.state, self._spare
        yield from self._while_spare(try_findings(self._scene, self._focus, state, spare, redraw))
        yield from self._prepare(self._others, (1, -1))
        yield from self._prepare(self._moved, (3, -3, 4, -4))

    def _prepare(self, sliders: list[str], shifts: tuple[int, ...]) -> Iterator[None]:
        return self._while_spare(self._notches(sliders, shifts))

    def _while_spare(self, work: Iterator[None]) -> Iterator[None]:
        try:
            if not self._over:
                self._spare.check()
                yield from work
        except Exception:  # the model is wanted, or work that nobody asked for has failed
            self._over = True

    def _notches(self, sliders: list[str], shifts: tuple[int, ...]) -> Iterator[None]:
        runs: list[Run] = []
        for shift in shifts:
            for name in sliders:
                runs += self._missing(name, shift, runs)
                yield
        for batch in batched(runs, _fits):
            yield from self._complete(batch)

    def _missing(self, name: str, shift: int, planned: list[Run]) -> list[Run]:
        """The runs that this move would have to wait for."""
        value = knobs.notch_from(knobs.SLIDERS[name], self._form.knobs[name].value, shift)
        runs = []
        if value is not None:
            with suppress(ValueError):  # the settings refuse it
                state = self._form.state.with_settings(knobs.slid(name, value))
                runs.append(state.start(self._model))
                if runs[0].plan.settings.has_beams:
                    runs.append(runner.greedy_beside(state, runs[0].plan).start(self._model))
        known = [run_key(run.plan, run.prompt) for run in planned]
        with self._spare.holding():
            return [
                run
                for run in runs
                if run_key(run.plan, run.prompt) not in known
                and not self._ready.find(self._model, run)
            ]

    def _complete(self, runs: list[Run]) -> Iterator[None]:
        try:
            for run in self._spare.drive(runs):
                yield
                if not run.prefixes:
                    scene = Scene(Trace.of(run, self._model), ended=True, editable=True)
                    yield from runner.warm(scene, self._focus)
                    yield
                    with one_core():
                        page.detail(scene, self._focus, scene.locate(self._focus))
                    self._ready.keep(scene.trace)
        except ValueError:
            # A notch may leave no token to pick. The user hears of that on going there.
            for run in runs if len(runs) > 1 else ():
                if run.prefixes:
                    yield from self._complete([Run(run.plan, run.prompt)])


def _fits(runs: list[Run]) -> bool:
    length = len(runs[-1].prompt.ids) + runs[-1].plan.max_steps
    return rows_of(runs) <= min(_ROWS, _TOKENS // length)
