"""What an explorer remembers: the last good result, its forks, and a recorded run."""

from dataclasses import dataclass, replace

from decodekit.trace import Trace
from decodekit_widgets.session.request import Request
from decodekit_widgets.views.scene import Scene

_BRANCHES = 12


@dataclass(frozen=True)
class Result:
    request: Request
    scene: Scene
    timing: str = ""


@dataclass(frozen=True)
class Results:
    recorded: Result | None = None
    last: Result | None = None

    def known(self, request: Request) -> Result | None:
        """A recorded run keeps its own tokens, and a change of view needs no new ones."""
        results = filter(None, (self.last, self.recorded))
        return next((result for result in results if result.request.same_run(request)), None)

    def scene(self, request: Request, trace: Trace) -> Scene:
        """A new trace, beside the text and the branches that came before it."""
        previous = []
        branches: dict[tuple[int, ...], str] = {(): ""}
        if self.last and self.last.request.source.name == request.source.name:
            old = self.last.scene
            if trace is old.trace:
                return replace(old, comparison=None, followed=None, unfollowed="")
            if old.beams == trace.settings.has_beams:
                previous = [sequence.prefix for sequence in old.trace.sequences]
                branches |= old.branches if old.trace.prompt == trace.prompt else {}
        branches[trace.settings.forced_token_ids] = trace.text
        if len(branches) > _BRANCHES:
            del branches[list(branches)[1]]
        return Scene(trace, previous, branches=branches, editable=True)
