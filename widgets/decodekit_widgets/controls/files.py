"""What the buttons that write a file share."""

from pathlib import Path

import ipywidgets as w

from decodekit_widgets.controls.group import Group
from decodekit_widgets.panel import Board, Panel, hint
from decodekit_widgets.session.session import Session
from decodekit_widgets.views.markup import render


class FileGroup(Group):
    """Undo cannot take a file back, so one that exists is changed only by a second press."""

    def __init__(self, session: Session, board: Board, part: str, box: str, name: str) -> None:
        """`part` is the board's trait for the report, and `box` the control that holds `name`."""
        super().__init__(session)
        self.report = Panel(board, part, "dk-grow")
        text = w.Text(name, description="to", **hint("A path from the kernel's folder."))
        self.name_box = self.add(box, text, lambda _: None)
        self._suggested = {box: name}
        self._asked: tuple[object, ...] = ()  # what a first press would have written, and where

    def suggest(self, box: str, text: str) -> None:
        """A box follows these suggestions until somebody types something else into it."""
        if self.widgets[box].value == self._suggested.get(box, ""):
            self.put(box, text)
        self._suggested[box] = text

    def file_name(self) -> str:
        if not (name := self.name_box.value.strip()):
            raise ValueError("Type the file's name.")
        return name

    def may_write(self, name: str, content: object, replaced: str) -> bool:
        """If not, it has asked for the second press. `replaced` says what that would replace."""
        asked, self._asked = self._asked, (name, content)
        if Path(name).expanduser().is_file() and asked != self._asked:
            self.say(f"{name} exists. Press again to replace {replaced}.")
            return False
        return True

    def say(self, message: str, is_error: bool = False, progress: float | None = None) -> None:
        self.report.html = render("written", message=message, is_error=is_error, progress=progress)
