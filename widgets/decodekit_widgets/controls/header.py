"""The model, the preset, undo and redo; and the tabs, with the seed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as w

from decodekit.backends.loading import BACKENDS, DEFAULT_MODEL
from decodekit.config.options import OPTIONS
from decodekit.config.presets import PRESETS
from decodekit_widgets.controls.exact import NumberBox
from decodekit_widgets.controls.group import Group
from decodekit_widgets.panel import hint, row, set_class, styled
from decodekit_widgets.session.form import Form
from decodekit_widgets.session.gestures import choose_model, take_back, type_into
from decodekit_widgets.session.knobs import SEED
from decodekit_widgets.session.session import Session
from decodekit_widgets.state.source import ModelSource
from decodekit_widgets.state.state import TABS

MODELS = (
    DEFAULT_MODEL,
    "openai-community/gpt2",
    "EleutherAI/gpt-neo-125m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-small",
)
_OTHER = "another model…"


def preset_options(chosen: str | None) -> tuple[tuple[str, str], ...]:
    """A saved trace can bring a preset that is not registered."""
    return tuple((name or "none", name or "") for name in dict.fromkeys([*PRESETS, chosen]))


class Header(Group):
    def __init__(self, session: Session, import_button: w.DOMWidget) -> None:
        super().__init__(session)

        def menu(name: str, tip: str, handler: Callable[[str], None]) -> w.Dropdown:
            return self.add(name, w.Dropdown(description=name, **hint(tip)), handler)

        other = w.Text(
            placeholder="hub name, folder or server address, then Enter",
            **hint("Any text generator on the Hugging Face Hub, in a folder or on a llama-server."),
            continuous_update=False,
        )
        tabs = w.ToggleButtons(options=list(TABS), tooltips=list(TABS.values()))
        seed = NumberBox(description=SEED, **hint(OPTIONS[SEED].help), continuous_update=False)
        undo = self.button(
            "undo", "↶ Undo", "Take back the last change.", partial(take_back, session)
        )
        redo = self.button("redo", "↷ Redo", "Make that change again.", partial(session.move, 1))
        self.top = row(
            menu("model", "Downloaded on first use.", self._model),
            styled(self.add("other_model", other, self._model), "dk-grow"),
            menu("backend", "ONNX is exported once, and then runs faster.", self._backend),
            menu("preset", "An engine's defaults, order and rules.", self._preset),
            import_button,
            row(undo, redo, classes="dk-push"),
        )
        self._seeding = row(
            self.add(SEED, seed, lambda value: type_into(session, SEED, str(value))),
            self.button("new_seed", "New seed", "Draw again.", lambda: self.set({SEED: None})),
            self.button("stop", "Stop", "Stop, and keep the text so far.", session.stop),
            classes="dk-push",
        )
        tabs = styled(self.add("tab", tabs, self._tab), "dk-tabs")
        self.tabs = row(tabs, self._seeding, classes="dk-tab-row")

    def draw(self, form: Form) -> None:
        source, preset, ui = form.state.source, form.state.choices.preset, self.widgets
        names = dict.fromkeys([*MODELS, *form.models, source.name, _OTHER])
        self.put("model", source.name, tuple(names))
        self.put("backend", source.backend, tuple(dict.fromkeys([*BACKENDS, source.backend])))
        ui["backend"].disabled = source.backend not in BACKENDS
        # A name that was typed and did not load stays in its box, to be mended.
        typo = form.failed.name if form.failed and form.failed.name not in names else ""
        self.put("other_model", typo)
        set_class(ui["other_model"], "dk-hidden", not (typo or ui["model"].value == _OTHER))
        self.put("preset", preset or "", preset_options(preset))
        self.put(SEED, form.text(SEED) if SEED in form.drafts else form.settings.seed)
        set_class(self._seeding, "dk-refused", SEED in form.drafts)
        self.put("tab", form.tab)
        history = self.session.history
        ui["undo"].disabled = not (history.can_undo or form.drafts)
        ui["redo"].disabled = not history.can_redo

    def _model(self, name: str) -> None:
        if name == _OTHER:
            set_class(self.widgets["other_model"], "dk-hidden", False)
        elif name.strip():
            choose_model(self.session, name.strip())

    def _backend(self, backend: str) -> None:
        self.session.change(lambda state: state.with_model(ModelSource(state.source.name, backend)))

    def _preset(self, preset: Any) -> None:
        self.session.change(lambda state: state.with_preset(preset or None))

    def _tab(self, tab: str) -> None:
        in_beams = self.session.form.settings.has_beams
        self.session.change(lambda state: state.with_tab(tab, in_beams))
