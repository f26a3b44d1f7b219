"""What every group of controls shares."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import ipywidgets as w

from decodekit_widgets.session.session import Session

_UNDRAWN = object()


def css_name(name: str) -> str:
    """A control as the page knows it. That of a user's stage has a dot in its name."""
    return re.sub(r"\W", "_", name, flags=re.ASCII)


class Group:
    """Passes gestures on to the session, and draws its form. It decides nothing itself."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.widgets: dict[str, w.DOMWidget] = {}
        self._drawn: dict[str, Any] = {}  # each control's value, as it was last drawn
        self._drawing: int | None = None  # the thread that is writing to the widgets

    def add(self, name: str, widget: w.DOMWidget, handler: Callable[[Any], None]) -> w.DOMWidget:
        """`handler` is given the widget's new value, or None for a click."""

        def changed(value: Any) -> None:
            if self._drawing != get_ident():
                with self.session.lock:
                    self._drawn.pop(name, None)
                    handler(value)

        if isinstance(widget, w.Button):
            widget.on_click(lambda _: changed(None))
        else:
            widget.observe(lambda change: changed(change.new), "value")
        self.widgets[name] = widget.add_class(f"dk-c-{css_name(name)}")
        return widget

    def button(self, name: str, label: str, tip: str, handler: Callable[[], Any]) -> w.Button:
        return self.add(name, w.Button(description=label, tooltip=tip), lambda _: handler())

    def set(self, settings: dict[str, Any], gesture: str | None = None) -> None:
        self.session.change(lambda state: state.with_settings(settings), gesture)

    def put(self, name: str, value: Any, options: tuple[Any, ...] | None = None) -> None:
        """Draw a value, if it is new. Drawing it again could overwrite a gesture on its way."""
        widget = self.widgets[name]
        with self.drawing():
            if options is not None and options != tuple(widget.options):
                widget.options, widget.index = options, None  # or ipywidgets 7 would show no choice
                self._drawn.pop(name, None)
            if self._drawn.get(name, _UNDRAWN) != value:
                widget.value = self._drawn[name] = value

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Changes made in here come from the program, so they are no gestures."""
        before, self._drawing = self._drawing, get_ident()
        try:
            yield
        finally:
            self._drawing = before
