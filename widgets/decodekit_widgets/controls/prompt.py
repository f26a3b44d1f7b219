"""The prompt box, as plain text or as a chat."""

import ipywidgets as w

from decodekit_widgets.controls.group import Group
from decodekit_widgets.panel import hint, set_class, styled
from decodekit_widgets.session.prompt import PromptForm
from decodekit_widgets.session.session import Session


class PromptBox(Group):
    def __init__(self, session: Session, live: bool) -> None:
        super().__init__(session)
        self._drawn: PromptForm | None = None

        def area(rows: int, tip: str) -> w.Textarea:
            box = w.Textarea(rows=rows, placeholder=tip, **hint(tip), continuous_update=live)
            return styled(box, "dk-grow dk-prompt-box")

        system, prompt = area(1, "A system message (optional)"), area(2, "The prompt")
        chat = w.Checkbox(
            description="chat",
            indent=False,
            **hint("Send the prompt as a user's message, through the model's chat template."),
        )
        self.add("system", styled(system, "dk-hidden"), lambda v: session.edit_prompt(system=v))
        self.add("prompt", prompt, lambda value: session.edit_prompt(text=value))
        self.add("chat", styled(chat, "dk-top"), lambda value: session.edit_prompt(chat=value))
        self.rows = [styled(w.HBox([system]), "dk-row"), styled(w.HBox([prompt, chat]), "dk-row")]

    def show(self, form: PromptForm | None) -> None:
        if form is None or form == self._drawn:
            return  # writing to the box would disturb whoever is typing in it
        ui, self._drawn = self.widgets, form
        with self.showing():
            ui["prompt"].value, ui["system"].value = form.text, form.system
            ui["chat"].value = form.chat
        set_class(ui["system"], "dk-hidden", not form.chat)
