"""Import settings: a paste or an upload, and a report of what was taken."""

from contextlib import suppress
from io import BytesIO

import ipywidgets as w

from decodekit.checks.limits import SETTINGS_BYTES
from decodekit.checks.sources import as_text
from decodekit.engines.reading import SOURCES
from decodekit_widgets.controls.group import Group
from decodekit_widgets.panel import Board, Panel, hint, row, set_class, styled
from decodekit_widgets.session.form import Form
from decodekit_widgets.session.gestures import import_from
from decodekit_widgets.session.importing import PROMPT_KEYS
from decodekit_widgets.session.session import Session
from decodekit_widgets.views.markup import render

_BOX_BYTES = 2**16  # of an upload that is put in the box


class Importer(Group):
    """It imports what its box holds, and nothing that was there before."""

    def __init__(self, session: Session, board: Board) -> None:
        super().__init__(session)
        self.report = Panel(board, "imported")
        tip = "A generation_config.json, a request's body, a Modelfile, a preset or a command."
        toggle = w.ToggleButton(description="Import settings", tooltip=tip)
        text = w.Textarea(rows=4, placeholder=f"Paste here. {tip}", **hint(tip))
        engine = w.Dropdown(
            description="written for",
            options=[("tell by its keys", ""), *((name, name) for name in SOURCES)],
            **hint("Whose defaults and units to read it by."),
        )
        self.toggle = self.add(
            "import", toggle, lambda on: set_class(self.box, "dk-hidden", not on)
        )
        buttons = row(
            self.button("import_file", "Upload", tip, lambda: None),  # the page opens the dialog
            self.add("import_engine", engine, self._engine_chosen),
            self.button(
                "import_apply", "Import", "Replace the settings with these.", self._read_box
            ),
        )
        box = self.add("import_text", styled(text, "dk-grow dk-code-box"), lambda _: None)
        self.box: w.VBox = styled(w.VBox([row(box), buttons, self.report]), "dk-hidden")

    def draw(self, form: Form) -> None:
        self.report.html = render("imported", found=form.imported, prompt_keys=PROMPT_KEYS)

    def upload(self, content: bytes) -> None:
        """A file that is refused goes into the box, to be mended or given its engine."""
        if len(content) > SETTINGS_BYTES:  # the page has sent only its start
            too_large = (
                f"The file is over {SETTINGS_BYTES // 2**20} MiB, which is too large for settings."
            )
            self.session.rearrange(imported=too_large)
        elif not self._read(content) and len(content) <= _BOX_BYTES:
            with suppress(UnicodeDecodeError):
                self.widgets["import_text"].value = as_text(BytesIO(content)).read()

    def _engine_chosen(self, _: str) -> None:
        if self.widgets["import_text"].value.strip():
            self._read_box()

    def _read_box(self) -> None:
        if not (text := self.widgets["import_text"].value.strip()):
            self.session.rearrange(imported="The box is empty. Paste settings, or upload a file.")
        elif self._read(text):  # a request can hold a key, which the notebook would save
            self.widgets["import_text"].value = ""

    def _read(self, content: str | bytes) -> bool:
        return import_from(self.session, content, self.widgets["import_engine"].value or None)
