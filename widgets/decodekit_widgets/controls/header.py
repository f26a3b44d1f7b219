"""The model, preset, prompt, seed and tabs."""

from collections.abc import Callable
from typing import Any

import ipywidgets as w

from decodekit.config.options import OPTIONS
from decodekit.config.presets import PRESETS
from decodekit.models.loading import BACKENDS, DEFAULT_MODEL
from decodekit_widgets.controls.group import Group
from decodekit_widgets.controls.importer import Importer
from decodekit_widgets.controls.prompt import PromptBox
from decodekit_widgets.panel import hint, set_class, styled
from decodekit_widgets.session.form import Form
from decodekit_widgets.session.models import ModelSource
from decodekit_widgets.session.request import TABS
from decodekit_widgets.session.session import Session

MODELS = (
    DEFAULT_MODEL,
    "openai-community/gpt2",
    "EleutherAI/gpt-neo-125m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-small",
)
PRESET_OPTIONS = [(name or "none", name or "") for name in PRESETS]
_OTHER = "another model…"


class Header(Group):
    def __init__(self, session: Session, live: bool) -> None:
        super().__init__(session)
        self._prompt = PromptBox(session, live)
        self._importer = Importer(session)
        self.widgets |= self._prompt.widgets | self._importer.widgets

        def menu(name: str, options: Any, tip: str, handler: Callable[[str], None]) -> w.Dropdown:
            return self.add(
                name, w.Dropdown(description=name, options=options, **hint(tip)), handler
            )

        def button(name: str, label: str, tip: str, handler: Callable[[], None]) -> w.Button:
            return self.add(name, w.Button(description=label, tooltip=tip), lambda _: handler())

        other = w.Text(
            placeholder="hub name, folder or URL, then Enter",
            **hint("Any text generator on the Hugging Face Hub, in a folder or on a llama-server."),
            continuous_update=False,
        )
        tabs = w.ToggleButtons(options=list(TABS), tooltips=list(TABS.values()))
        seed = w.IntText(description="seed", **hint(OPTIONS["seed"].help))
        seeding = [
            self.add("seed", seed, lambda value: self.set(seed=value)),
            button("new_seed", "New seed", "Draw again.", lambda: self.set(seed=None)),
        ]
        first = [
            menu("model", [*MODELS, _OTHER], "Downloaded on first use.", self._model),
            styled(self.add("other_model", other, self._model), "dk-grow dk-hidden"),
            menu(
                "backend",
                list(BACKENDS),
                "ONNX is exported once, and then runs faster.",
                self._backend,
            ),
            menu("preset", PRESET_OPTIONS, "An engine's defaults, order and rules.", self._preset),
            self._importer.toggle,
            styled(w.HBox(seeding), "dk-row dk-push"),
        ]
        last = [
            styled(self.add("tab", tabs, self._tab), "dk-tabs"),
            styled(
                button("stop", "Stop", "Stop, and keep the text so far.", session.stop), "dk-push"
            ),
        ]
        top, bottom = styled(w.HBox(first), "dk-row"), styled(w.HBox(last), "dk-row dk-tab-row")
        self.box = w.VBox([top, self._importer.box, *self._prompt.rows, bottom])

    def show(self, form: Form) -> None:
        request, source, ui = form.request, form.request.source, self.widgets
        self._prompt.show(form.prompt)
        self._importer.show(form)
        with self.showing():
            for name, value in (("model", source.name), ("backend", source.backend)):
                if value not in ui[name].options:
                    ui[name].options = (value, *ui[name].options)
                ui[name].value = value
            set_class(ui["other_model"], "dk-hidden", True)
            ui["backend"].disabled = source.backend == "server"
            ui["preset"].value = request.settings.preset or ""
            ui["seed"].value = request.settings.seed
            ui["tab"].value = form.tab

    def _model(self, name: str) -> None:
        if name == _OTHER:
            with self.showing():
                self.widgets["other_model"].value = ""
            set_class(self.widgets["other_model"], "dk-hidden", False)
        elif name := name.strip():
            with self.showing():  # the notebook saves this box, even while it is hidden
                self.widgets["other_model"].value = ""
            self.session.change(lambda request: request.with_model(self.session.source_named(name)))

    def _backend(self, backend: str) -> None:
        source = ModelSource(self.session.form.request.source.name, backend)
        self.session.change(lambda request: request.with_model(source))

    def _preset(self, preset: str) -> None:
        self.session.change(lambda request: request.with_preset(preset or None))

    def _tab(self, tab: str) -> None:
        in_beams = self.session.form.settings.has_beams
        self.session.change(lambda request: request.with_tab(tab, in_beams))
