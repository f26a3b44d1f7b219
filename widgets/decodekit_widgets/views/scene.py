"""What is on show, and which part of it the user is looking at."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from decodekit.analysis.compare import Comparison
from decodekit.analysis.findings.base import Finding
from decodekit.analysis.findings.diagnose import diagnose
from decodekit.config.plan import Plan
from decodekit.results.step import Step
from decodekit.search.follow import Followed
from decodekit.tokens.prefix import Prefix
from decodekit.trace import Trace


@dataclass(frozen=True, eq=False)
class Scene:
    trace: Trace
    previous: Sequence[Prefix] = ()  # each sample before the last change
    findings: tuple[Finding, ...] | None = None  # None until the run has ended
    greedy: Trace | None = None
    followed: Followed | None = None
    unfollowed: str = ""  # why the wanted text could not be followed
    comparison: Comparison | None = None
    branches: Mapping[tuple[int, ...], str] = field(default_factory=dict)  # forced ids -> text
    editable: bool = False  # whether forks and suggestions can be acted on

    @property
    def beams(self) -> bool:
        return self.trace.settings.has_beams


@dataclass(frozen=True)
class Focus:
    step: int = 0
    sample: int = 0  # for beams, the row of the step
    token_id: int | None = None  # tells apart the candidates of one beam
    shade: str = "raw_prob"
    find: str = ""
    draws: bool = False


@dataclass(frozen=True)
class Selection:
    """A focus, fitted to a trace."""

    step: Step
    row: int
    token_id: int
    plan: Plan | None = None  # newer settings to replay the step under

    @property
    def key(self) -> str:
        return f"{self.step.index}:{self.step.samples[self.row]}:{self.token_id}"


def checked(trace: Trace) -> Trace:
    if not isinstance(trace, Trace):
        hint = " Pick one, such as traces[0]." if isinstance(trace, list | tuple) else ""
        raise ValueError(f"Expected a Trace, not {type(trace).__name__}.{hint}")
    if not trace.steps:
        raise ValueError("The trace has no steps, so there is nothing to show.")
    return trace


def scene_of(subject: Trace | Comparison) -> Scene:
    """A finished result, to look at and not to change."""
    if isinstance(subject, Comparison):
        return Scene(checked(subject.a), comparison=subject)
    return Scene(checked(subject), findings=tuple(diagnose(subject)))


def key_of(trace: Trace, node: Prefix) -> str:
    """Names a token of the trace in the page, as step:sample:token."""
    return Selection(trace.steps[node.position - 1], node.row, node.token_id).key


def locate(trace: Trace, focus: Focus, plan: Plan | None = None) -> Selection:
    beams = trace.settings.has_beams
    if not beams or (focus.token_id is None and not focus.sample):  # unpicked, a winner is followed
        route = trace.route(min(focus.sample, len(trace.sequences) - 1))
        return Selection(*route[min(focus.step, len(route) - 1)], plan)
    step = trace.steps[min(focus.step, len(trace.steps) - 1)]
    best = max(
        step.candidates, key=lambda c: (c.parent == focus.sample, c.token_id == focus.token_id)
    )
    return Selection(step, best.parent, best.token_id, plan)
