"""Draw everything that a page can show, and write it as one file."""

import re
from collections.abc import Generator, Hashable, Iterator
from dataclasses import replace
from os import PathLike
from typing import Any

from markupsafe import Markup

from decodekit.analysis.futures.tree import Futures
from decodekit.analysis.replay import is_foreign_draw
from decodekit.checks import limits
from decodekit.checks.values import expect
from decodekit.loop import BATCH_ROWS, Run, batched, drive, rows_of
from decodekit.results.step import Step
from decodekit.storage.files import replacing
from decodekit.trace import Trace
from decodekit_widgets.lesson.contents import Contents, View
from decodekit_widgets.lesson.grid import POSITIONS, TABLES, Grid, Position, make_grid
from decodekit_widgets.lesson.privacy import public
from decodekit_widgets.session.cores import one_core
from decodekit_widgets.views import page
from decodekit_widgets.views.chips import BY_PART
from decodekit_widgets.views.futures import zoom_key
from decodekit_widgets.views.markup import render
from decodekit_widgets.views.prompt import prompt_tokens
from decodekit_widgets.views.scene import Focus, Scene, Selection, Status

_BATCH_BYTES = 2**28  # of logits, in the runs that are held at one time
_GREEDY: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "do_sample": False,
    "stochastic_beams": False,
}


class Lesson:
    """Making one checks the request, and computes nothing. `write` does the work."""

    def __init__(
        self, scene: Scene, focus: Focus, sliders: Any, title: str | None = None, text: str = ""
    ) -> None:
        expect(title, str | None, "the title as text")
        expect(text, str, "the explanation as text")
        self._title, self._text = title, text
        self._scene = replace(scene, editable=False, previous=())
        # These shades need a model to answer each click.
        self._focus = replace(focus, shade=Focus.shade) if focus.shade in BY_PART else focus
        self._grid = _grid(scene, sliders)
        self._contents, self._drawn = Contents(), dict[Hashable, int]()
        self.warnings = self._grid.without_effect() if self._grid else []
        self._first_pick = ""  # the token that is selected when the page opens
        self._zooms = _zooms(scene.tree, focus) if scene.tree else {}
        if not self._grid:
            tables = sum(len(step.prefixes) for step in scene.trace.steps)
            limits.check("The number of tables (steps × samples or beams)", tables, TABLES)

    @property
    def has_sliders(self) -> bool:
        return self._grid is not None

    @property
    def total(self) -> int:
        """How many views the page will hold."""
        return len(self._grid.positions) if self._grid else len(self._zooms) or 1

    def write(self, path: str | PathLike[str]) -> Generator[int, None, None]:
        """Yields how many views are done. If it is closed before its end, nothing is written."""
        with replacing(path) as file:  # first, so that a bad path fails at once
            if self._grid:
                work = self._draw_positions(self._grid)
            else:
                work = self._draw_zooms() if self._zooms else self._draw("", public(self._scene))
            for _ in work:
                yield len(self._contents.views)
            file.write(self._html().encode(errors="replace"))

    @property
    def _opening(self) -> str:
        if self._grid:
            return _key(self._grid.opening)
        tree = self._scene.tree
        return f"zoom:{zoom_key([tree.nodes[0], *tree.path(self._focus.zoom)][-1])}" if tree else ""

    def _draw_positions(self, grid: Grid) -> Iterator[None]:
        model, mismatch = grid.trace.require_model("A page"), grid.trace.model_mismatch()
        notices: tuple[str, ...] = (mismatch,) if mismatch else ()
        if is_foreign_draw(grid.trace) or grid.trace.is_secondhand:
            notices += ("These texts are generated anew, so the original may not be among them.",)
        self.warnings += notices
        positions = iter(grid.positions)
        for runs in batched(map(grid.start, grid.positions), _fits):
            greedy = {
                run: Run.start(model, run.prompt, run.plan.settings.replace(**_GREEDY))
                for run in runs
                if run.plan.settings.has_beams
            }
            yield from (None for _ in drive(model, [*runs, *greedy.values()]))
            for run in runs:
                beside = Trace.of(greedy[run], model) if run in greedy else None
                trace = Trace.of(run, model)
                scene = Scene(trace, ended=True, notices=notices, greedy=beside, has_sliders=True)
                yield from self._draw(_key(next(positions)), public(scene))

    def _draw_zooms(self) -> Iterator[None]:
        scene = public(self._scene)
        for key, ids in self._zooms.items():
            focus = replace(self._focus, zoom=ids)
            with one_core():
                detail = self._contents.add(page.detail(scene, focus, scene.locate(focus)))
                self._add_view(key, scene, focus, {"": detail})
            yield

    def _draw(self, key: str, scene: Scene) -> Iterator[None]:
        details = {}
        for step in scene.trace.steps:
            with one_core():
                for row, sample in enumerate(step.samples):
                    details[f"{step.index}:{sample}"] = self._detail(scene, step, row)
            yield
        if key == self._opening and (selection := scene.locate(self._focus)):
            self._first_pick = selection.key
        with one_core():
            self._add_view(key, scene, self._focus, details)
        yield

    def _detail(self, scene: Scene, step: Step, row: int) -> int:
        """Many positions reach the same step, as all length penalties do. It is drawn once."""
        plan, picks = step.plan, tuple(c for c in step.candidates if c.parent == row)
        rules = plan.stages, plan.seed, plan.settings.search, plan.forced_at(step.index)
        inputs = step.prefixes[row], step.samples[row], len(scene.trace.sequences), picks, rules
        # A step with effects may have met a user's stage, which need not answer alike twice.
        drawn = {} if step.effects else self._drawn
        if inputs not in drawn:
            focus = replace(self._focus, step=step.index, sample=step.samples[row])
            selection = Selection(step, row, picks[0].token_id if picks else step.token_id)
            drawn[inputs] = self._contents.add(page.detail(scene, focus, selection))
        return drawn[inputs]

    def _add_view(self, key: str, scene: Scene, focus: Focus, details: dict[str, int]) -> None:
        trace, add = scene.trace, self._contents.add
        self._title = self._title or f"decodekit: {trace.model_name}"
        prompt = page.whole_prompt(trace, unfolded=not scene.has_sliders)
        self._contents.views[key] = View(
            add(page.status_line(scene, focus, Status()) + prompt),
            add(page.overview(scene, focus, whole=True)),
            add(prompt_tokens(scene, focus) + page.origins(trace)),
            details,
        )

    def _html(self) -> Markup:
        """The opening view is also there as plain HTML, for a preview that runs no script."""
        contents, pick = self._contents, self._first_pick
        view = contents.views[self._opening]
        fragments = {"summary": view.summary, "overview": view.overview, "origins": view.origins}
        if (detail := view.details.get(pick.rpartition(":")[0])) is not None:
            fragments["detail"] = detail
        return render(
            "lesson",
            title=self._title,
            paragraphs=[part for part in re.split(r"\n\s*\n", self._text.strip()) if part],
            axes=self._grid.axes if self._grid else [],
            parts={part: Markup(contents.html(number)) for part, number in fragments.items()},
            css=page.asset("views.css") + page.asset("lesson.css"),
            script=page.script("panel.js", "lesson.js"),
            opening={"view": self._opening, "pick": pick},
            contents=contents.packed(),
        )


def _grid(scene: Scene, sliders: Any) -> Grid | None:
    if sliders is None or (isinstance(sliders, list | tuple | dict) and not sliders):
        return None
    if scene.tree or scene.comparison:
        what = "A tree of futures" if scene.tree else "A comparison"
        raise ValueError(f"{what} is exported without sliders. They work on sampling and beams.")
    return make_grid(scene.trace, sliders)


def _key(position: Position) -> str:
    return ",".join(map(str, position))


def _zooms(tree: Futures, focus: Focus) -> dict[str, tuple[int, ...]]:
    """The boxes that can fill the chart. Past the limit, the least likely open their parent."""
    likeliest = sorted(tree.nodes, key=lambda node: -node.logprob)[:POSITIONS]
    nodes = [*likeliest, *tree.path(focus.zoom)]
    return {f"zoom:{zoom_key(node)}": tuple(node.branch.prefix.output()) for node in nodes}


def _fits(runs: list[Run]) -> bool:
    """Neighbours share most prefixes, and the model reads a batch's distinct ones in one pass."""
    rows, steps = rows_of(runs), max(run.plan.max_steps for run in runs)
    return rows <= BATCH_ROWS and 4 * rows * steps * runs[0].plan.vocabulary.size <= _BATCH_BYTES
