"""What an explorer remembers: the last result, a recorded run, and each prompt's branches."""

from dataclasses import dataclass, replace

from decodekit.analysis.replay import is_foreign_draw
from decodekit.tokens.prefix import Prompt
from decodekit.trace import Trace
from decodekit_widgets.session.ready import Ready
from decodekit_widgets.session.request import Request
from decodekit_widgets.views.scene import Scene

_BRANCHES = 12
_TREES = 16

Branches = dict[tuple[int, ...], str]  # forced ids -> text


@dataclass(frozen=True)
class Result:
    request: Request
    scene: Scene
    timing: str = ""
    whole: bool = True  # False while it runs, and once it has been stopped


class Results:
    def __init__(self, recorded: Result | None = None) -> None:
        self.recorded = recorded
        self.last: Result | None = None
        self.ready = Ready()
        self._trees: dict[tuple[str, Prompt, bool], Branches] = {}

    def known(self, request: Request) -> Result | None:
        """A recorded or stopped run keeps its tokens, and a change of view needs no new ones."""
        for result in filter(None, (self.last, self.recorded)):
            if result.request.same_run(request):
                scene = result.scene
                plain = replace(scene, comparison=None, followed=None, unfollowed="")
                branches = {} if scene.tree else self._branches(request, scene.trace)
                scene = replace(
                    plain, branches=branches, editable=True, restorable=bool(request.before_try)
                )
                return replace(result, request=request, scene=scene)
        return None

    def keep(self, result: Result) -> None:
        self.last, key = result, _tree(result.request, result.scene.trace)
        if len(result.scene.branches) > 1:
            self._trees.pop(key, None)
            self._trees[key] = dict(result.scene.branches)
            self._trees = dict(list(self._trees.items())[-_TREES:])

    def scene(self, request: Request, trace: Trace) -> Scene:
        """A new trace, beside the text and the branches that came before it."""
        last, previous = self.last, []
        same_model = last and last.request.source.name == request.source.name
        if (
            last
            and same_model
            and not last.scene.tree
            and last.scene.beams == trace.settings.has_beams
        ):
            previous = [sequence.prefix for sequence in last.scene.trace.sequences]
        return Scene(
            trace,
            previous,
            branches=self._branches(request, trace),
            notices=self._notices(request, trace),
            editable=True,
            restorable=bool(request.before_try),
        )

    def _branches(self, request: Request, trace: Trace) -> Branches:
        branches: Branches = {(): ""}
        branches |= self._trees.get(_tree(request, trace), {})
        branches[trace.settings.forced_token_ids] = trace.text
        if len(branches) > _BRANCHES:
            del branches[list(branches)[1]]
        return branches

    def _notices(self, request: Request, trace: Trace) -> tuple[str, ...]:
        """Where the run is not quite what its controls would lead one to expect."""
        notices, settings, recorded = [], trace.settings, self.recorded
        if trace.prompt.given == "":
            notices.append("The prompt is empty, so the model starts from its special token alone.")
        elif request.form and request.form.chat and not request.form.text:
            notices.append("The message is empty, so the model sees only its chat template.")
        asked = request.settings.num_return_sequences
        if asked > settings.num_return_sequences and not settings.has_beams:
            notices.append(f"Greedy search has one outcome, so it stands for all {asked} samples.")
        if recorded and settings.sampling and recorded.request.same_start(request):
            original = recorded.scene.trace
            if is_foreign_draw(original):
                notices.append(
                    f"The recorded text was drawn with the random numbers of {original.engine}, "
                    "and this one with decodekit's, so the two differ whatever you change. "
                    "From one change to the next, the noise now stays the same."
                )
        return tuple(notices)


def _tree(request: Request, trace: Trace) -> tuple[str, Prompt, bool]:
    return request.source.name, trace.prompt, trace.settings.has_beams
