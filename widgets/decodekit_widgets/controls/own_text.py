"""Text that a person brings: an output to open, and words to fork to."""

import ipywidgets as w

from decodekit_widgets.controls.group import Group
from decodekit_widgets.panel import hint, row, set_class, styled
from decodekit_widgets.session.gestures import paste
from decodekit_widgets.session.session import Session
from decodekit_widgets.state.state import State


class OwnText(Group):
    def __init__(self, session: Session, live: bool) -> None:
        super().__init__(session)
        tip = "Open a text that some engine wrote after this prompt, with this model's figures."
        self.toggle = self.add(
            "paste", w.ToggleButton(description="Paste an output", tooltip=tip), self._unfold
        )
        placeholder = "Paste the output that followed the prompt above"
        area = w.Textarea(rows=2, placeholder=placeholder, continuous_update=live, **hint(tip))
        area.description = "output"
        self.add("pasted", styled(area, "dk-grow"), lambda text: paste(session, text))
        self.box = row(area, classes="dk-turn dk-hidden")
        self.words = w.Text(
            description="fork to",
            placeholder="your words, then Enter",
            **hint("Put these words at this step, and let the model go on from them."),
        )
        self.add("fork_words", self.words, lambda _: None)  # the page reports Enter, with the words
        self._pasted = ""

    def draw(self, state: State) -> None:
        self.put("pasted", state.pasted)
        if state.pasted and not self._pasted:
            self.toggle.value = True
            set_class(self.box, "dk-hidden", False)
        self._pasted = state.pasted

    def _unfold(self, is_open: bool) -> None:
        set_class(self.box, "dk-hidden", not is_open)
