"""The custom widgets: panels that show HTML, and the host whose script fills them."""

from collections.abc import Iterator
from typing import Any

import anywidget
import ipywidgets as w
import traitlets

from decodekit_widgets.views.page import asset, script


class Board(w.Widget):
    """Holds the HTML of panels that change in one frame, a trait for each, and hears of clicks.

    An anywidget whose script takes over two seconds to start drops every later message from the
    kernel. So whatever changes is kept in this plain widget, and the host never changes.
    """


def part() -> Any:
    """A trait of a board."""
    return traitlets.Unicode().tag(sync=True)


class Panel(w.Box):
    """An empty box, which the host fills with one trait of a board."""

    def __init__(self, board: Board, name: str, *classes: str) -> None:
        super().__init__(_dom_classes=("dk-panel", f"dk-part-{name}", *classes))
        self.board, self.name = board, name

    @property
    def html(self) -> str:
        return getattr(self.board, self.name)

    @html.setter
    def html(self, html: str) -> None:
        setattr(self.board, self.name, html)


class Host(anywidget.AnyWidget):
    """One per viewer. Make it last: its two seconds then start after the other widgets' work."""

    _esm = str(script("panel.js", "gestures.js", "notebook.js", "host.js"))
    _css = str(asset("views.css") + asset("controls.css"))
    tag = traitlets.Unicode().tag(sync=True)
    cell = traitlets.Unicode().tag(sync=True)  # the id of the notebook cell that made it
    board = traitlets.Instance(Board).tag(sync=True, **w.widget_serialization)
    panels = traitlets.Dict().tag(sync=True, **w.widget_serialization)  # name -> its board


def hint(text: str) -> dict[str, str]:
    """The keyword for a tooltip on a control with a label. ipywidgets 7 has another name for it."""
    return {"tooltip" if hasattr(w.Text, "tooltip") else "description_tooltip": text}


def styled(widget: w.DOMWidget, classes: str) -> w.DOMWidget:
    for name in classes.split():
        widget.add_class(name)
    return widget


def row(*children: w.DOMWidget, classes: str = "") -> w.HBox:
    return styled(w.HBox(children), f"dk-row {classes}")


def set_class(widget: w.DOMWidget, name: str, on: bool) -> None:
    if on != (name in widget._dom_classes):
        (widget.add_class if on else widget.remove_class)(name)


def walk(widget: w.Widget) -> Iterator[w.Widget]:
    """The widget and all that it holds, parts first."""
    parts = [getattr(widget, name, None) for name in ("style", "layout", "board")]
    for child in [*getattr(widget, "children", ()), *parts]:
        if isinstance(child, w.Widget):
            yield from walk(child)
    yield widget
