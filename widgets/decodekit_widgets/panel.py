"""The one custom widget: it shows HTML, and passes on what was clicked."""

import anywidget
import ipywidgets as w
import traitlets

from decodekit_widgets.views.page import asset


class Panel(anywidget.AnyWidget):
    _esm = str(asset("panel.js"))
    html = traitlets.Unicode().tag(sync=True)
    selected = traitlets.Unicode().tag(sync=True)


class StyledPanel(Panel):
    """Brings the style sheets. One per explorer is enough, and keeps saved state small."""

    _css = str(asset("views.css") + asset("controls.css"))


def styled(widget: w.DOMWidget, classes: str) -> w.DOMWidget:
    for name in classes.split():
        widget.add_class(name)
    return widget


def set_class(widget: w.DOMWidget, name: str, on: bool) -> None:
    if on != (name in widget._dom_classes):
        (widget.add_class if on else widget.remove_class)(name)


def close_tree(widget: w.Widget) -> None:
    """ipywidgets holds every open widget, and with it whatever its callbacks refer to."""
    parts = [*getattr(widget, "children", ()), getattr(widget, "style", None)]
    for part in [*parts, getattr(widget, "layout", None)]:
        if isinstance(part, w.Widget):
            close_tree(part)
    widget.close()
