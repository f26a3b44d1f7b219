"""The custom widgets: panels that show HTML and pass on clicks, and the link to the notebook."""

import anywidget
import ipywidgets as w
import traitlets

from decodekit_widgets.views.page import asset


class Panel(w.Widget):
    """Holds the HTML that its `view` shows.

    An anywidget whose script takes over two seconds to start drops every later message from the
    kernel. So whatever changes is kept in this plain widget, and the view never changes.
    """

    html = traitlets.Unicode().tag(sync=True)
    selected = traitlets.Unicode().tag(sync=True)

    def __init__(self, *classes: str) -> None:
        super().__init__()
        self.view = PanelView(panel=self, _dom_classes=classes)


class PanelView(anywidget.AnyWidget):
    _esm = str(asset("panel.js"))
    panel = traitlets.Instance(Panel).tag(sync=True, **w.widget_serialization)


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
    parts = [getattr(widget, name, None) for name in ("style", "layout", "panel")]
    for part in [*getattr(widget, "children", ()), *parts]:
        if isinstance(part, w.Widget):
            close_tree(part)
    widget.close()
