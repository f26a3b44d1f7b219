"""One self-contained HTML page, in which a trace can be browsed with no kernel."""

from os import PathLike
from pathlib import Path

from decodekit.analysis.compare import Comparison
from decodekit.analysis.futures.tree import Futures
from decodekit.checks import limits
from decodekit.results.step import Step
from decodekit.storage.files import replacing
from decodekit.trace import Trace
from decodekit_widgets.views import page
from decodekit_widgets.views.futures import read_ids, tiles
from decodekit_widgets.views.markup import render
from decodekit_widgets.views.prompt import prompt_tokens
from decodekit_widgets.views.scene import Focus, Selection, Status, scene_of

EXPORT_TABLES = 10_000


def export_html(trace: Trace | Comparison | Futures, path: str | PathLike[str]) -> Path:
    """Write the page, and return its path."""
    steps = trace.a.steps if isinstance(trace, Comparison) else getattr(trace, "steps", ())
    limits.check("Steps × rows in an export", sum(len(s.prefixes) for s in steps), EXPORT_TABLES)
    scene = scene_of(trace)
    details = {
        f"{step.index}:{sample}": page.detail(
            scene, Focus(step.index, sample), Selection(step, row, _picked(step, row))
        )
        for step in steps
        for row, sample in enumerate(step.samples)
    }
    if tree := scene.tree:
        keys = ["", *(tile.key for tile in tiles(tree, tree.nodes[0]))]
        views = {f"zoom:{key}": Focus(zoom=read_ids(key)) for key in keys}
        views["0:0"] = Focus()
        details = {key: page.detail(scene, at, scene.locate(at)) for key, at in views.items()}
    html = render(
        "export",
        title=f"decodekit: {scene.trace.model_name}",
        css=page.asset("views.css"),
        script=page.asset("panel.js"),
        summary=page.status_line(scene, Focus(), Status()),
        prompt=page.whole_prompt(scene.trace, unfolded=True) + prompt_tokens(scene, Focus()),
        overview=page.overview(scene, Focus(), whole=True),
        origins=page.origins(scene.trace),
        details=details,
        first=first.key if (first := scene.locate(Focus())) else "",
    )
    with replacing(path) as file:
        file.write(html.encode(errors="replace"))
    return Path(path).expanduser()


def _picked(step: Step, row: int) -> int:
    return next((c.token_id for c in step.candidates if c.parent == row), step.token_id)
