"""Experiments on the text on show: its findings' cures, and its prompt without each part."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from decodekit.analysis.attribute import measuring
from decodekit.analysis.findings.base import Changes
from decodekit.analysis.findings.trials import Bench, Work, other_model, trying
from decodekit.loop import Run
from decodekit.models.base import Model
from decodekit.trace import Trace
from decodekit_widgets.session.shown import explain
from decodekit_widgets.session.spare import SpareTime
from decodekit_widgets.state.state import State
from decodekit_widgets.views.chips import BY_PART
from decodekit_widgets.views.scene import Focus, Scene, is_worth_showing, memo_of


class _SpareBench(Bench):
    """Each trial is the run that its button leads to, so the text beside it is the one to come."""

    def __init__(self, trace: Trace, state: State, spare: SpareTime) -> None:
        super().__init__(trace, spare.model)
        self._state, self._spare = state, spare

    def start(self, changes: Changes) -> Run:
        return self._state.with_click(changes, self.trace.plan).start(self.model)

    def steps(self, runs: list[Run]) -> Iterator[object]:
        return self._spare.drive(runs)

    def holding(self) -> AbstractContextManager[None]:
        return self._spare.holding()


def try_findings(
    scene: Scene, focus: Focus, state: State, spare: SpareTime, redraw: Callable[[], None]
) -> Iterator[None]:
    memo, sample = memo_of(scene.trace), scene.sample(focus)
    if scene.comparison or sample in memo.cures or not scene.findings(focus):
        return
    trace = scene.trace if scene.trace.model is spare.model else scene.trace.with_model(spare.model)
    with spare.holding():
        if other_model(trace):
            return
    found = yield from trying(_SpareBench(scene.trace, state, spare), sample, is_worth_showing)
    memo.findings[sample] = [replace(finding, after=None) for finding in found]
    memo.cures[sample] = {
        f.kind: f.after.sequences[min(sample, len(f.after.sequences) - 1)].text
        for f in found
        if f.after
    }
    redraw()


def attribute(scene: Scene, focus: Focus, load: Callable[[], Work[Model]]) -> Iterator[None]:
    known, key = memo_of(scene.trace).effects, (scene.sample(focus), focus.shade)
    try:
        model = yield from load()
        known[key] = yield from measuring(scene.trace, model, BY_PART[focus.shade], key[0])
    except Exception as error:  # a user's model can raise anything
        known[key] = explain(error)
