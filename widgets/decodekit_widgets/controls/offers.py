"""Keeps the present state in the notebook, and offers to restore those of the cell's last runs."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from decodekit_widgets.panel import Board, Panel
from decodekit_widgets.session.saved_work import KEPT, entry_of, read_entries
from decodekit_widgets.session.session import Session
from decodekit_widgets.state.saving import as_data
from decodekit_widgets.state.state import State
from decodekit_widgets.views.offers import offers


class Offers:
    def __init__(self, session: Session, board: Board, tag: str, entries: Any) -> None:
        self._session, self._board, self._tag = session, board, tag
        self.panel = Panel(board, "offers")
        self._drawn: State | None = None
        found, opening = read_entries(entries, session.state), as_data(session.state)
        news = [work for work in found if not work.state or as_data(work.state) != opening]
        self._works = {work.tag: work for work in news[:KEPT]}
        # As they came, so that one which a later version wrote is not harmed.
        self._entries = {w.tag: entries[w.tag] if w.tag in self._works else None for w in found}

    def entries(self) -> Mapping[str, Any]:
        """What the cell's metadata should hold, by tag. None takes an entry out."""
        state, first = self._session.state, self._session.history.first
        kept = {tag: None if tag in state.dismissed else e for tag, e in self._entries.items()}
        is_work = replace(state, dismissed=first.dismissed) != first
        return kept | {self._tag: entry_of(state) if is_work else None}

    def draw(self) -> None:
        if (state := self._session.state) is not self._drawn:
            self._drawn, self._board.saved_work = state, json.dumps(self.entries())
            waiting = [work for tag, work in self._works.items() if tag not in state.dismissed]
            self.panel.html = offers(
                [work.described(self._session.history.first, state) for work in waiting]
            )

    def click(self, action: str, tag: str) -> None:
        work = self._works[tag]
        if action == "discard":
            self._session.change(lambda state: replace(state, dismissed=state.dismissed | {tag}))
        else:
            self._session.change(lambda state: work.restored(state, action == "restore_all"))
