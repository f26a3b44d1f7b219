"""The prompt box, as plain text or as a chat."""

from typing import Any

import ipywidgets as w

from decodekit.tokens.prefix import Prompt
from decodekit.tokens.vocabulary import Vocabulary
from decodekit_widgets.controls.group import Emit, Group
from decodekit_widgets.panel import set_class, styled


class PromptBox(Group):
    def __init__(self, emit: Emit, live: bool) -> None:
        super().__init__(emit)
        self._turns: list[dict[str, str]] = []  # a chat's messages between the first and the last
        self._role = "user"  # of the last message
        self._shown: Any = None

        def text(name: str, rows: int, tip: str) -> w.Textarea:
            area = w.Textarea(rows=rows, placeholder=tip, tooltip=tip, continuous_update=live)
            return styled(self.add(name, area, self._edit), "dk-grow dk-prompt-box")

        chat = w.Checkbox(
            description="chat",
            indent=False,
            tooltip="Send the prompt as a user's message, through the model's chat template.",
        )
        system = styled(text("system", 1, "A system message (optional)"), "dk-hidden")
        row = [
            text("prompt", 2, "The prompt"),
            styled(self.add("chat", chat, self._edit), "dk-top"),
        ]
        self.rows = [styled(w.HBox([system]), "dk-row"), styled(w.HBox(row), "dk-row")]

    def show(self, prompt: Any, vocabulary: Vocabulary | None) -> None:
        given, ui = prompt.given if isinstance(prompt, Prompt) else prompt, self.widgets
        if prompt is self._shown or prompt == self._shown:
            return  # writing to the box would disturb whoever is typing in it
        messages = [dict(m) for m in given if isinstance(m, dict)]
        system = messages.pop(0) if messages[1:] and messages[0]["role"] == "system" else {}
        self._turns, self._role = messages[:-1], messages[-1]["role"] if messages else "user"
        if messages or isinstance(given, str):
            text = str(messages[-1]["content"] if messages else given)
        elif vocabulary:
            ids: Any = (prompt.source or prompt.ids) if isinstance(prompt, Prompt) else given
            text = vocabulary.decode([i for i in ids if 0 <= i < vocabulary.size])
        else:
            return  # ids cannot be read until the model is there
        with self.showing():
            ui["prompt"].value, ui["system"].value = text, str(system.get("content", ""))
            ui["chat"].value, self._shown = bool(messages), prompt
        set_class(ui["system"], "dk-hidden", not messages)

    def _edit(self, _: Any) -> None:
        text, system, chat = (self.widgets[name].value for name in ("prompt", "system", "chat"))
        set_class(self.widgets["system"], "dk-hidden", not chat)
        opening = [{"role": "system", "content": system}] if system else []
        messages = [*opening, *self._turns, {"role": self._role, "content": text}]
        self._shown = prompt = messages if chat else text
        self.emit(lambda request: request.with_prompt(prompt))
