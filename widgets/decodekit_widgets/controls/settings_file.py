"""Write the settings that are on show into an engine's file."""

import warnings
from pathlib import Path

import ipywidgets as w

from decodekit.engines.writing import FILE_NAMES, write_settings
from decodekit_widgets.controls.group import Group
from decodekit_widgets.panel import Board, Panel, hint, row, styled
from decodekit_widgets.session.code import settings_to_ship
from decodekit_widgets.session.session import Session
from decodekit_widgets.views.markup import render


class SettingsFile(Group):
    """Undo cannot take a file back, so one that exists is changed only by a second press."""

    def __init__(self, session: Session, board: Board) -> None:
        super().__init__(session)
        self.report, self._usual = Panel(board, "written"), FILE_NAMES["transformers"]
        self._engine: str | None = None
        self._asked: tuple[object, ...] = ()  # what a first press would have written, and where
        tip = "Put these settings into the file, for the engine chosen above. The rest of it stays."
        name = w.Text(self._usual, description="to", **hint("A path from the kernel's folder."))
        self.box = row(
            self.button("write_settings", "Write settings", tip, self._write),
            self.add("settings_file", name, lambda _: None),
            styled(self.report, "dk-grow"),
            classes="dk-write",
        )

    def follow(self, engine: str, preset: str | None) -> None:
        """The name is the engine's usual one, until somebody types another."""
        self._engine = None if engine == "decodekit" else engine
        usual = FILE_NAMES.get(self._engine or preset or "", FILE_NAMES["transformers"])
        if self.widgets["settings_file"].value == self._usual:
            self.put("settings_file", usual)
        self._usual = usual

    def forget(self) -> None:
        """What it said was of other settings."""
        self.report.html, self._asked = "", ()

    def _write(self) -> None:
        name = self.widgets["settings_file"].value.strip()
        try:
            if not name:
                raise ValueError("Type the file's name.")
            if self._engine not in (None, *FILE_NAMES):
                raise ValueError(f"{self._engine} has no settings file. Use Copy as code.")
            settings = settings_to_ship(self.session.shown)
            asked, self._asked = self._asked, (name, settings, self._engine)
            if Path(name).expanduser().is_file() and asked != self._asked:
                self._say(f"{name} exists. Press again to replace the settings in it.")
                return
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                file = write_settings(settings, name, self._engine)
        except (ValueError, OSError) as error:
            self._say(str(error).replace("with engine=", "under “for”"), is_error=True)
        else:
            self._say(" ".join([f"Wrote {file.name}.", *(str(note.message) for note in caught)]))

    def _say(self, message: str, is_error: bool = False) -> None:
        self.report.html = render("written", message=message, is_error=is_error)
