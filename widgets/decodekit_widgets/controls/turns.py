"""The prompt: one box of plain text, or a row for each turn of a chat."""

import json
from collections.abc import Callable
from dataclasses import replace

import ipywidgets as w

from decodekit.checks.wording import plural
from decodekit_widgets.controls.group import Group
from decodekit_widgets.panel import hint, row, set_class, styled, walk
from decodekit_widgets.session.gestures import keep_reply
from decodekit_widgets.session.session import Session
from decodekit_widgets.state.conversation import Conversation, Turn, text_of

_ROLES = ("user", "assistant", "system", "tool")
_LAST = "prompt"  # the name of the last turn's box. Those before it are turn0, turn1 and so on.


class TurnRows(Group):
    def __init__(self, session: Session, beside: list[w.DOMWidget], live: bool) -> None:
        """`beside` go into the row of its buttons."""
        super().__init__(session)
        self._live, self._layout, self._style = live, w.Layout(), w.Text.style.klass()
        self._system = self._labelled("system", "Instructions (optional)", Conversation.with_system)
        self._template = self._labelled(
            "template",
            "A Modelfile's chat template. Empty the box to use the model's own.",
            lambda conversation, text: replace(conversation, template=text),
        )
        self._middle = styled(w.VBox(), "dk-turns")
        self._last = self._turn_row(_LAST, lambda conversation: -1)
        chat = w.Checkbox(
            description="chat",
            indent=False,
            **hint("Send the turns through the model's chat template. Otherwise, plain text."),
        )
        actions = row(
            self.add("chat", chat, lambda on: session.edit(lambda c: replace(c, chat=on))),
            self.button(
                "add_turn",
                "Add a turn",
                "Add an empty turn at the end.",
                lambda: session.edit(Conversation.with_new_turn),
            ),
            self.button(
                "keep_reply",
                "Keep the reply, and go on",
                "Make the text below a part of the prompt.",
                lambda: keep_reply(session),
            ),
            *beside,
        )
        self.box = w.VBox([self._template, self._system, self._middle, self._last, actions])

    def draw(self, conversation: Conversation) -> None:
        is_chat, ui = conversation.chat, self.widgets
        *middle, last = conversation.turns[bool(conversation.system) :]
        self._resize(len(middle))
        for place, turn in enumerate(middle):
            self._draw_turn(f"turn{place}", turn, True)
        self._draw_turn(_LAST, last, is_chat)
        self.put("system", text_of(conversation.system))
        self.put("template", conversation.template)
        self.put("chat", is_chat)
        waiting = 0 if is_chat else len(conversation.turns) - 1
        ui["chat"].description = "chat" + f" ({plural(waiting, 'turn')} kept)" * bool(waiting)
        set_class(self._last, "dk-plain", not is_chat)
        set_class(self._template, "dk-hidden", not conversation.own_template)
        for widget in (self._system, self._middle, ui["add_turn"]):
            set_class(widget, "dk-hidden", not is_chat)

    def _draw_turn(self, name: str, turn: Turn, is_chat: bool) -> None:
        role, calls = str(turn["role"]), turn.get("tool_calls")
        self.put(f"{name}_role", role, tuple(dict.fromkeys([*_ROLES, role])))
        self.put(name, text_of(turn))
        empty = f"Calls {json.dumps(calls, default=str)}" if calls else f"The {role}'s message"
        self.widgets[name].placeholder = empty if is_chat else "The prompt"

    def _resize(self, count: int) -> None:
        rows = list(self._middle.children)
        for place in range(len(rows), count):
            rows.append(self._turn_row(f"turn{place}", lambda c, at=place: at + bool(c.system)))
        self._middle.children = rows[:count]
        gone = {widget for spare in rows[count:] for widget in walk(spare)}
        for widget in gone - {self._layout, self._style}:
            widget.close()
        for name in [name for name, widget in self.widgets.items() if widget in gone]:
            del self.widgets[name]
            self._drawn.pop(name, None)

    def _turn_row(self, name: str, place: Callable[..., int]) -> w.HBox:
        """`place` finds its turn in a conversation."""
        edit = self.session.edit
        role = w.Dropdown(**hint("Who speaks. A last turn of the assistant's is continued."))
        return row(
            self.add(f"{name}_role", role, lambda r: edit(lambda c: c.with_role(place(c), r))),
            self._area(name, "What is said.", lambda c, text: c.with_text(place(c), text)),
            self.button(
                f"{name}_remove",
                "✕",
                "Remove this turn.",
                lambda: edit(lambda c: c.without(place(c))),
            ),
            classes="dk-turn",
        )

    def _labelled(
        self, name: str, tip: str, edit: Callable[[Conversation, str], Conversation]
    ) -> w.HBox:
        area = self._area(name, tip, edit)
        area.description = name
        return row(area, classes="dk-turn")

    def _area(
        self, name: str, tip: str, edit: Callable[[Conversation, str], Conversation]
    ) -> w.Textarea:
        shared = {"layout": self._layout, "style": self._style, "continuous_update": self._live}
        area = styled(w.Textarea(rows=2, placeholder=tip, **hint(tip), **shared), "dk-grow")
        return self.add(name, area, lambda text: self.session.edit(lambda c: edit(c, text), name))
