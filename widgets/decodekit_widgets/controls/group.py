"""What every group of controls shares."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import ipywidgets as w

from decodekit_widgets.session.session import Session


class Group:
    """Passes changes on to the session, and shows its form. It keeps no state of its own."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.widgets: dict[str, w.DOMWidget] = {}
        self._showing: int | None = None  # the thread that is writing to the widgets

    def add(self, name: str, widget: w.DOMWidget, handler: Callable[[Any], None]) -> w.DOMWidget:
        """`handler` is given the widget's new value, or None for a click."""

        def changed(value: Any) -> None:
            if self._showing != get_ident():
                handler(value)

        if isinstance(widget, w.Button):
            widget.on_click(lambda _: changed(None))
        else:
            widget.observe(lambda change: changed(change.new), "value")
        self.widgets[name] = widget.add_class(f"dk-c-{name}")
        return widget

    def set(self, **settings: Any) -> None:
        self.session.set(settings)

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Changes made in here come from the program, so they are not reported back."""
        self._showing = get_ident()
        try:
            yield
        finally:
            self._showing = None
