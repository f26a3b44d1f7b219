"""The results that an explorer holds: the last one, a recorded one, and those worked out ahead."""

from dataclasses import dataclass, replace

from decodekit.analysis.replay import is_foreign_draw
from decodekit.checks.wording import listing
from decodekit.trace import Trace
from decodekit_widgets.session.ready import Ready
from decodekit_widgets.state.conversation import text_of
from decodekit_widgets.state.state import LACKING, State
from decodekit_widgets.views.scene import Scene


@dataclass(frozen=True)
class Result:
    state: State
    scene: Scene
    timing: str = ""
    whole: bool = True  # False while it runs, and once it has been stopped


class Results:
    def __init__(self, recorded: Result | None = None) -> None:
        self.recorded = recorded
        self.last: Result | None = None
        self.ready = Ready()

    def known(self, state: State) -> Result | None:
        """A recorded or stopped run keeps its tokens, and a change of view needs no new ones."""
        for result in filter(None, (self.last, self.recorded)):
            if result.state.same_run(state):
                plain = replace(result.scene, comparison=None, followed=None, unfollowed="")
                return replace(result, state=state, scene=replace(plain, editable=True))
        return None

    def scene(self, state: State, trace: Trace) -> Scene:
        """A new trace, beside the text that came before it."""
        last, previous = self.last, []
        if (
            last
            and not last.scene.tree
            and _kind(last.state, last.scene.trace) == _kind(state, trace)
        ):
            previous = [sequence.prefix for sequence in last.scene.trace.sequences]
        return Scene(trace, previous, notices=self._notices(state, trace), editable=True)

    def _notices(self, state: State, trace: Trace) -> tuple[str, ...]:
        """Where the run is not quite what its controls would lead one to expect."""
        notices, settings, recorded = [], trace.settings, self.recorded
        last = state.conversation.turns[-1]
        if trace.prompt.given == "":
            notices.append("The prompt is empty, so the model starts from its special token alone.")
        elif state.conversation.chat and last["role"] == "user" and not text_of(last):
            notices.append("The last message is empty. Type it above; this is a reply to nothing.")
        asked = state.settings.num_return_sequences
        if asked > settings.num_return_sequences and not settings.has_beams:
            notices.append(f"Greedy search has one outcome, so it stands for all {asked} samples.")
        if lacking := list(state.aside.get(LACKING, ())):
            notices.append(
                f"The {settings.preset} preset has no {listing(lacking)}. It is set aside until "
                "you choose a preset that has."
            )
        if recorded and settings.sampling and recorded.state.same_start(state):
            original = recorded.scene.trace
            if is_foreign_draw(original):
                notices.append(
                    f"The recorded text was drawn with the random numbers of {original.engine}, "
                    "and this one with decodekit's, so the two differ whatever you change. "
                    "From one change to the next, the noise now stays the same."
                )
        return tuple(notices)


def _kind(state: State, trace: Trace) -> tuple[str, bool, int]:
    """A text is set against the one before it only if these are the same."""
    return state.source.name, trace.settings.has_beams, len(state.conversation.turns)
