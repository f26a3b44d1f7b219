"""The custom widgets: panels that show HTML and pass on clicks, and the link to the notebook."""

import anywidget
import ipywidgets as w
import traitlets

from decodekit_widgets.views.page import asset


class Board(w.Widget):
    """Holds the HTML that panels show, and hears of their clicks.

    An anywidget whose script takes over two seconds to start drops every later message from the
    kernel. So whatever changes is kept in this plain widget, and a panel never changes.
    """

    html = traitlets.Unicode().tag(sync=True)


class Panel(anywidget.AnyWidget):
    """Shows one trait of a board. Panels that share a board can change in one frame."""

    _esm = str(asset("panel.js"))
    board = traitlets.Instance(Board).tag(sync=True, **w.widget_serialization)
    part = traitlets.Unicode().tag(sync=True)

    def __init__(self, board: Board | None = None, part: str = "html", *classes: str) -> None:
        super().__init__(board=board or Board(), part=part, _dom_classes=classes)

    @property
    def html(self) -> str:
        return getattr(self.board, self.part)

    @html.setter
    def html(self, html: str) -> None:
        setattr(self.board, self.part, html)


class Host(anywidget.AnyWidget):
    """Brings the style sheets, and minds the keys, the kernel and the snapshot. One per viewer."""

    _esm = str(asset("host.js"))
    _css = str(asset("views.css") + asset("controls.css"))
    tag = traitlets.Unicode().tag(sync=True)


def hint(text: str) -> dict[str, str]:
    """The keyword for a tooltip on a control with a label. ipywidgets 7 has another name for it."""
    return {"tooltip" if hasattr(w.Text, "tooltip") else "description_tooltip": text}


def styled(widget: w.DOMWidget, classes: str) -> w.DOMWidget:
    for name in classes.split():
        widget.add_class(name)
    return widget


def set_class(widget: w.DOMWidget, name: str, on: bool) -> None:
    if on != (name in widget._dom_classes):
        (widget.add_class if on else widget.remove_class)(name)


def close_tree(widget: w.Widget) -> None:
    """ipywidgets holds every open widget, and with it whatever its callbacks refer to."""
    parts = [getattr(widget, name, None) for name in ("style", "layout", "board")]
    for part in [*getattr(widget, "children", ()), *parts]:
        if isinstance(part, w.Widget):
            close_tree(part)
    widget.close()
