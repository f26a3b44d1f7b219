"""Import settings: a paste or an upload, and a report of what was taken."""

from typing import Any

import ipywidgets as w

from decodekit.engines.reading import SOURCES
from decodekit_widgets.controls.group import Group
from decodekit_widgets.controls.upload import Upload
from decodekit_widgets.panel import Panel, hint, set_class, styled
from decodekit_widgets.session.form import Form
from decodekit_widgets.session.session import Session
from decodekit_widgets.views.markup import render


class Importer(Group):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.report = Panel()
        self._content: str | bytes = ""  # the latest paste or upload
        tip = "A generation_config.json, a request's body, a Modelfile or a preset."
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
        buttons = [
            self.add("import_file", Upload(tooltip=tip), self._uploaded),
            self.add("import_engine", engine, self._read),
            self.add(
                "import_apply",
                w.Button(description="Import", tooltip="Replace the settings with these."),
                self._read,
            ),
        ]
        rows = [
            [self.add("import_text", styled(text, "dk-grow dk-prompt-box"), self._typed)],
            buttons,
        ]
        parts = [*(styled(w.HBox(row), "dk-row") for row in rows), self.report]
        self.box: w.VBox = styled(w.VBox(parts), "dk-hidden")

    def show(self, form: Form) -> None:
        self.report.html = render("imported", found=form.imported)

    def _typed(self, text: str) -> None:
        self._content = text.strip()

    def _uploaded(self, files: Any) -> None:
        if files:
            self._content = bytes(files[0]["content"])
            self._read(None)

    def _read(self, _: Any) -> None:
        ui = self.widgets
        taken = self._content and self.session.import_settings(
            self._content, ui["import_engine"].value or None
        )
        with self.showing():  # a request can hold a key, which the notebook would save
            ui["import_file"].value = ()
            ui["import_text"].value = "" if taken else ui["import_text"].value
