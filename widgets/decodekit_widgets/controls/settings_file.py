"""Write the settings that are on show into an engine's file."""

import warnings

from decodekit.engines.writing import FILE_NAMES, write_settings
from decodekit_widgets.controls.files import FileGroup
from decodekit_widgets.panel import Board, row
from decodekit_widgets.session.code import settings_to_ship
from decodekit_widgets.session.session import Session


class SettingsFile(FileGroup):
    def __init__(self, session: Session, board: Board) -> None:
        super().__init__(session, board, "written", "settings_file", FILE_NAMES["transformers"])
        self._engine: str | None = None
        tip = "Put these settings into the file, for the engine chosen above. The rest of it stays."
        button = self.button("write_settings", "Write settings", tip, self._write)
        self.box = row(button, self.name_box, self.report, classes="dk-write")

    def follow(self, engine: str, preset: str | None) -> None:
        """The name is the engine's usual one, until somebody types another."""
        self._engine = None if engine == "decodekit" else engine
        usual = FILE_NAMES.get(self._engine or preset or "", FILE_NAMES["transformers"])
        self.suggest("settings_file", usual)

    def forget(self) -> None:
        """What it said was of other settings."""
        self.report.html, self._asked = "", ()

    def _write(self) -> None:
        try:
            name = self.file_name()
            if self._engine not in (None, *FILE_NAMES):
                raise ValueError(f"{self._engine} has no settings file. Use Copy as code.")
            settings = settings_to_ship(self.session.shown)
            if not self.may_write(name, (settings, self._engine), "the settings in it"):
                return
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                file = write_settings(settings, name, self._engine)
        except (ValueError, OSError) as error:
            self.say(str(error).replace("with engine=", "under “for”"), is_error=True)
        else:
            self.say(" ".join([f"Wrote {file.name}.", *(str(note.message) for note in caught)]))
