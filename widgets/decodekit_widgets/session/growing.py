"""The Futures tab's work: reshape the known tree at once, and then grow it."""

from collections.abc import Callable, Generator
from itertools import chain
from time import perf_counter

from decodekit.analysis.futures.growth import Growth
from decodekit.analysis.futures.search import until_proven
from decodekit.analysis.futures.tree import Futures
from decodekit.models.base import Model
from decodekit_widgets.session.results import Result
from decodekit_widgets.state.state import State
from decodekit_widgets.views.scene import Scene

_INTERVAL = 0.15  # seconds between pictures
_PER_BOX = 100  # prefixes for each click on "Explore this box"


def grow(
    state: State,
    model: Model,
    notes: tuple[str, ...],
    known: Futures | None,
    publish: Callable[[Result], None],
) -> Generator[None, None, Result]:
    """The result does not depend on `known`, which only gives an early picture."""
    run, budget, started = state.start(model), state.budget, perf_counter()

    def result(growth: Growth, whole: bool) -> Result:
        scene = Scene.of_tree(Futures.of(growth), editable=True, notices=notes)
        return Result(state, scene, f"{perf_counter() - started:.2f} s", whole)

    growth, shown, due = Growth(model, run.plan, run.prompt, budget), 0, 0.0
    if known and known.model is model:
        yield from until_proven(growth, budget, budget, only=model.cache.holds)
        if growth.has_skipped:  # the rest has to wait for the model
            if shown := len(growth.expanded):
                publish(result(growth, False))
                due = perf_counter() + _INTERVAL
            growth.restart()
    boxes = (growth.grow_below(start, _PER_BOX) for start in state.here.boxes)
    for _ in chain(until_proven(growth, budget, budget), chain.from_iterable(boxes)):
        if len(growth.expanded) > shown and perf_counter() >= due:
            publish(result(growth, False))
            due = perf_counter() + _INTERVAL
        yield
    return result(growth, True)
