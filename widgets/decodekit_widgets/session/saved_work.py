"""Work that outlives the kernel. A cell's metadata keeps the states of its explorers, by tag."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from decodekit.backends.loading import BACKENDS
from decodekit.backends.server.connecting import is_url
from decodekit.checks import limits
from decodekit.checks.wording import listing, plural, shortened
from decodekit_widgets.state.conversation import text_of
from decodekit_widgets.state.keywords import write_keywords
from decodekit_widgets.state.saving import as_data, from_data
from decodekit_widgets.state.source import ModelSource
from decodekit_widgets.state.state import LOW_PRECISION, SAME, State
from decodekit_widgets.views.offers import Offer

KEPT = 10  # earlier runs of one cell


@dataclass(frozen=True)
class SavedWork:
    tag: str
    time: str
    state: State | None
    problem: str = ""  # why there is no state

    def described(self, opening: State, present: State) -> Offer:
        """Its settings are listed where they differ from those that the cell opened with."""
        if not (state := self.state):
            return Offer(self.tag, self.time, self.problem)
        turns, forks = state.conversation.turns, len(state.here.forks)
        facts = [plural(len(turns), "turn") * (len(turns) > 1), plural(forks, "fork") * bool(forks)]
        facts.append(write_keywords(_differences(state, opening)))
        others = [state.source] * (state.source != present.source)
        others += [ModelSource.named(state.side_b.model)] * _needs_side_b(state, present)
        verbs = {True: "connect to", False: "load"}
        return Offer(
            *(self.tag, self.time, ""),
            prompt=next((text for turn in reversed(turns) if (text := text_of(turn))), ""),
            facts=shortened(", ".join(filter(None, facts)), 120),
            needs=listing([f"{verbs[is_url(source.name)]} {source.name}" for source in others]),
            # A user's own kind of model has no name to load it by.
            can_load=all(s.backend in BACKENDS or is_url(s.name) for s in others),
        )

    def restored(self, present: State, with_models: bool) -> State:
        """Without `with_models`, no model is loaded that the present state does not name."""
        if not self.state:
            raise ValueError(self.problem)
        state = replace(self.state, dismissed=present.dismissed | {self.tag})
        if with_models:
            return state
        state = state.with_side_b(model=SAME) if _needs_side_b(state, present) else state
        return state.with_model(present.source)


def _needs_side_b(state: State, present: State) -> bool:
    return state.side_b.model not in (SAME, LOW_PRECISION, present.side_b.model)


def _differences(state: State, opening: State) -> dict[str, Any]:
    own, other = state.choices, opening.choices
    values = {**own.given, **own.own_numbers}
    return {n: v for n, v in values.items() if v != getattr(other, n, None) and n != "stages"}


def entry_of(state: State) -> dict[str, str]:
    """The state is JSON inside a string: a page would round big seeds, and a file sorts keys."""
    data = json.dumps(as_data(state), default=_plain)
    return {"time": datetime.now().isoformat(" ", "milliseconds"), "state": data}


def read_entries(metadata: Any, base: State) -> list[SavedWork]:
    """Newest first. Reading loads nothing and contacts nobody."""
    entries = metadata.items() if isinstance(metadata, Mapping) else ()
    found = []
    for tag, entry in entries:
        if isinstance(entry, Mapping) and str(tag).isalnum():
            found.append((str(entry.get("time")), str(tag), str(entry.get("state"))))
    found.sort(reverse=True)
    return [_read(tag, time[:16], text, base) for time, tag, text in found[: 2 * KEPT]]


def _read(tag: str, time: str, text: str, base: State) -> SavedWork:
    try:
        limits.check("Its length", len(text), 4 * limits.PROMPT_CHARACTERS)
        return SavedWork(tag, time, from_data(json.loads(text), base))
    except (ValueError, RecursionError) as error:
        return SavedWork(tag, time, None, shortened(str(error), 300))


def _plain(value: Any) -> Any:
    """A message may hold anything that its template can print."""
    return dict(value) if isinstance(value, Mapping) else str(value)
