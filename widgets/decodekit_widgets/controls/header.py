"""The model, preset, prompt, seed and tabs."""

from typing import Any

import ipywidgets as w

from decodekit.loading import BACKENDS, DEFAULT_MODEL
from decodekit.options import OPTIONS
from decodekit.prefix import Prompt
from decodekit.presets import PRESETS
from decodekit.vocabulary import Vocabulary
from decodekit_widgets.controls.group import Emit, Group
from decodekit_widgets.panel import set_class, styled
from decodekit_widgets.request import BEAMS, COMPARE, SAMPLING, Request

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
    def __init__(self, emit: Emit, live: bool) -> None:
        super().__init__(emit)
        self._turns: list[dict[str, str]] = []  # a chat's messages between the first and the last
        self._role = "user"  # of the last message
        self._shown: Any = None

        def menu(name: str, options: Any, tooltip: str, handler: Any = None) -> w.Dropdown:
            return self.add(
                name, w.Dropdown(description=name, options=options, tooltip=tooltip), handler
            )

        def text(name: str, rows: int, tooltip: str) -> w.Textarea:
            area = w.Textarea(
                rows=rows, placeholder=tooltip, tooltip=tooltip, continuous_update=live
            )
            return styled(self.add(name, area, self._edit), "dk-grow dk-prompt-box")

        def button(name: str, label: str, tooltip: str) -> w.Button:
            return self.add(name, w.Button(description=label, tooltip=tooltip))

        other = w.Text(
            placeholder="hub name or folder, then Enter",
            tooltip="Any text generator on the Hugging Face Hub, or in a folder.",
            continuous_update=False,
        )
        chat = w.Checkbox(
            description="chat",
            indent=False,
            tooltip="Send the prompt as a user's message, through the model's chat template.",
        )
        tabs = w.ToggleButtons(
            options=[SAMPLING, BEAMS, COMPARE],
            tooltips=["Why this token?", "Why this beam?", "What would another setting do?"],
        )
        first = [
            menu("model", [*MODELS, _OTHER], "Downloaded on first use.", self._choose),
            styled(self.add("other_model", other, self._choose), "dk-grow dk-hidden"),
            menu("backend", BACKENDS, "What runs the model. ONNX is exported once, then faster."),
            menu("preset", PRESET_OPTIONS, "Take an engine's defaults, stage order and tie rules."),
        ]
        prompt = [
            text("prompt", 2, "The prompt"),
            styled(self.add("chat", chat, self._edit), "dk-top"),
        ]
        last = [
            styled(self.add("tab", tabs), "dk-tabs"),
            styled(
                self.add("seed", w.IntText(description="seed", tooltip=OPTIONS["seed"].help)),
                "dk-push",
            ),
            button("new_seed", "New seed", "Draw again with other noise."),
            button("stop", "Stop", "Keep the text so far, and stop generating."),
        ]
        system = [styled(text("system", 1, "A system message (optional)"), "dk-hidden")]
        rows = [styled(w.HBox(row), "dk-row") for row in (first, system, prompt, last)]
        styled(rows[-1], "dk-tab-row")
        self.box = w.VBox(rows)

    def show(self, request: Request, tab: str, vocabulary: Vocabulary | None) -> None:
        source, ui = request.source, self.widgets
        with self.showing():
            for name, value in (("model", source.name), ("backend", source.backend)):
                if value not in ui[name].options:
                    ui[name].options = (value, *ui[name].options)
                ui[name].value = value
            set_class(ui["other_model"], "dk-hidden", True)
            ui["preset"].value = request.settings.preset or ""
            ui["seed"].value = request.settings.seed
            ui["tab"].value = tab
            if request.prompt is not self._shown:
                self._show_prompt(request.prompt, vocabulary)

    def _show_prompt(self, prompt: Any, vocabulary: Vocabulary | None) -> None:
        given, ui = prompt.given if isinstance(prompt, Prompt) else prompt, self.widgets
        messages = [dict(m) for m in given if isinstance(m, dict)]
        system = messages.pop(0) if messages[1:] and messages[0]["role"] == "system" else {}
        if messages:
            *self._turns, last = messages
            text, self._role = str(last["content"]), last["role"]
        elif isinstance(given, str):
            text = given
        elif vocabulary:
            ids = (prompt.source or prompt.ids) if isinstance(prompt, Prompt) else given
            text = vocabulary.decode([i for i in ids if 0 <= i < vocabulary.size])
        else:
            return  # ids cannot be read until the model is there
        ui["prompt"].value, ui["system"].value = text, str(system.get("content", ""))
        ui["chat"].value, self._shown = bool(messages), prompt
        set_class(ui["system"], "dk-hidden", not messages)

    def _edit(self, _: Any) -> None:
        text, system, chat = (self.widgets[name].value for name in ("prompt", "system", "chat"))
        set_class(self.widgets["system"], "dk-hidden", not chat)
        opening = [{"role": "system", "content": system}] if system else []
        messages = [*opening, *self._turns, {"role": self._role, "content": text}]
        self._shown = messages if chat else text
        self.emit("prompt", self._shown)

    def _choose(self, name: str) -> None:
        if name == _OTHER:
            with self.showing():
                self.widgets["other_model"].value = ""
            set_class(self.widgets["other_model"], "dk-hidden", False)
        elif name.strip():
            self.emit("model", name.strip())
