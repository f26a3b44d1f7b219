"""What `show` returns for a result: its views, with a snapshot to fall back on."""

from collections.abc import MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as w

from decodekit.checks.values import COUNT
from decodekit.trace import Trace
from decodekit_widgets.display import Displayed, NotebookCell, kernel
from decodekit_widgets.inspector import Inspector
from decodekit_widgets.session.shown import Shown
from decodekit_widgets.snapshots import Snapshots
from decodekit_widgets.views.scene import Focus, Scene, Status, scene_of


class Viewer(Displayed):
    """Made by `show`."""

    _noun = "viewer"

    def __init__(
        self, shown: Shown, inspector: Inspector, threads: bool, cell: NotebookCell | None = None
    ) -> None:
        super().__init__(cell)
        self._shown, self._inspector = shown, inspector
        self._last: Trace | None = None
        self._snapshots = Snapshots(shown, self._tag, threads, self._reopening_call)
        shown.listeners.append(self._snapshots.renew_soon)
        self.controls: MutableMapping[str, w.DOMWidget] = {
            name: getattr(inspector, name) for name in ("shade", "find", "draws")
        }
        self._assemble(inspector.board, self._parts())

    @property
    def trace(self) -> Trace | None:
        """What is on show. None until the first token is there."""
        scene = self._shown.scene
        return scene.trace if scene else self._last

    def select(self, step: int, row: int = 0) -> None:
        """Show one step's table, for a sample or a beam."""
        self._shown.look(step=COUNT("step", step), sample=COUNT("row", row), token_id=None)

    def close(self) -> None:
        """Remove the widget and let go of the model. `trace` stays readable."""
        with self._shown.lock:
            if scene := self._shown.scene:  # not `trace`, which may wait for whoever needs the lock
                self._last = replace(scene.trace, model=None)
            self.closed = True
            self._snapshots.close()
            self._shown.forget()
            self._inspector.forget()
            super().close()

    def _on_show(self) -> tuple[Scene, Focus, list[str]]:
        """What `export_html` writes, and the sliders that it gets by default."""
        if not (scene := self._shown.scene):
            raise ValueError(f"This {self._noun} is closed. Export its trace instead.")
        return scene, self._shown.focus, []

    def _parts(self) -> Sequence[w.DOMWidget]:
        return [self._inspector.tokens, self._inspector.box]

    def _receive(self, message: dict[str, str], buffers: list[memoryview]) -> None:
        if "mounted" in message:
            self._snapshots.renew_soon(lost=True)
        else:
            self._inspector.receive(message)

    def _reopening_call(self) -> str:
        return ""

    def _await_snapshot(self) -> None:
        pass

    def _display_snapshot(self) -> None:
        try:
            self._await_snapshot()
        finally:  # an interrupt ends the wait, and the snapshot is filled in later
            self._snapshots.display(updating=kernel() is not None)


def viewer_of(subject: Any, pivots: Any, threads: bool, cell: NotebookCell | None = None) -> Viewer:
    """A finished trace, comparison or tree, to look at."""
    shown = Shown(scene_of(subject, pivots))
    shown.focus = Focus(step=getattr(subject, "focus", None) or 0)
    viewer = Viewer(shown, Inspector(shown), threads, cell)
    shown.report(Status())
    return viewer
