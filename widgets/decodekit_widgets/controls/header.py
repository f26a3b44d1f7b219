"""The model, preset, prompt, seed and tabs."""

from collections.abc import Callable
from typing import Any

import ipywidgets as w

from decodekit.config.options import OPTIONS
from decodekit.config.presets import PRESETS
from decodekit.draw.noise import new_seed
from decodekit.models.loading import BACKENDS, DEFAULT_MODEL
from decodekit.tokens.vocabulary import Vocabulary
from decodekit_widgets.controls.group import Emit, Group
from decodekit_widgets.controls.prompt import PromptBox
from decodekit_widgets.panel import set_class, styled
from decodekit_widgets.session.models import ModelSource
from decodekit_widgets.session.request import BEAMS, COMPARE, SAMPLING, Request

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
    def __init__(self, emit: Emit, stop: Callable[[], None], live: bool) -> None:
        super().__init__(emit)
        self._prompt, self._in_beams = PromptBox(emit, live), False
        self._backends: dict[str, str] = {}  # of the models that have been shown
        self.widgets |= self._prompt.widgets

        def menu(name: str, options: Any, tip: str, handler: Callable[[str], None]) -> w.Dropdown:
            return self.add(
                name, w.Dropdown(description=name, options=options, tooltip=tip), handler
            )

        def button(name: str, label: str, tip: str, handler: Callable[[], None]) -> w.Button:
            return self.add(name, w.Button(description=label, tooltip=tip), lambda _: handler())

        other = w.Text(
            placeholder="hub name or folder, then Enter",
            tooltip="Any text generator on the Hugging Face Hub, or in a folder.",
            continuous_update=False,
        )
        tabs = w.ToggleButtons(
            options=[SAMPLING, BEAMS, COMPARE],
            tooltips=["Why this token?", "Why this beam?", "What would another setting do?"],
        )
        seed = w.IntText(description="seed", tooltip=OPTIONS["seed"].help)
        seeding = [
            self.add("seed", seed, lambda value: self.set(seed=value)),
            button("new_seed", "New seed", "Draw again.", lambda: self.set(seed=new_seed())),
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
            styled(w.HBox(seeding), "dk-row dk-push"),
        ]
        last = [
            styled(self.add("tab", tabs, self._tab), "dk-tabs"),
            styled(button("stop", "Stop", "Stop, and keep the text so far.", stop), "dk-push"),
        ]
        top, bottom = styled(w.HBox(first), "dk-row"), styled(w.HBox(last), "dk-row dk-tab-row")
        self.box = w.VBox([top, *self._prompt.rows, bottom])

    def show(self, request: Request, in_beams: bool, vocabulary: Vocabulary | None) -> None:
        source, ui = request.source, self.widgets
        self._in_beams, self._backends[source.name] = in_beams, source.backend
        self._prompt.show(request.prompt, vocabulary)
        with self.showing():
            for name, value in (("model", source.name), ("backend", source.backend)):
                if value not in ui[name].options:
                    ui[name].options = (value, *ui[name].options)
                ui[name].value = value
            set_class(ui["other_model"], "dk-hidden", True)
            ui["preset"].value = request.settings.preset or ""
            ui["seed"].value = request.settings.seed
            ui["tab"].value = COMPARE if request.comparing else BEAMS if in_beams else SAMPLING

    def _model(self, name: str) -> None:
        if name == _OTHER:
            with self.showing():
                self.widgets["other_model"].value = ""
            set_class(self.widgets["other_model"], "dk-hidden", False)
        elif name := name.strip():
            source = ModelSource(name, self._backends.get(name, "torch"))
            self.emit(lambda request: request.with_model(source))

    def _backend(self, backend: str) -> None:
        self.emit(lambda request: request.with_model(ModelSource(request.source.name, backend)))

    def _preset(self, preset: str) -> None:
        self.emit(lambda request: request.with_preset(preset or None))

    def _tab(self, tab: str) -> None:
        self.emit(lambda request: request.with_tab(tab, self._in_beams))
