"""What is on show, and which part of it the user is looking at."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import pandas as pd
from markupsafe import Markup

from decodekit.analysis.attribute import Effects
from decodekit.analysis.compare import Comparison
from decodekit.analysis.findings.base import Finding
from decodekit.analysis.findings.diagnose import diagnose
from decodekit.analysis.futures.tree import Futures
from decodekit.checks.values import expect
from decodekit.config.plan import Plan
from decodekit.loop import Run
from decodekit.results.step import Step
from decodekit.search.base import Pick
from decodekit.search.follow import Followed
from decodekit.tokens.prefix import Prefix
from decodekit.trace import Trace
from decodekit_widgets.views.chips import BY_PART

_memos: WeakKeyDictionary[Trace, Memo] = WeakKeyDictionary()
_steps: WeakKeyDictionary[Futures, dict[Prefix, Step]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Scene:
    trace: Trace
    previous: Sequence[Prefix] = ()  # each sample before the last change
    ended: bool = False  # whether the run is over, and so has findings
    notices: tuple[str, ...] = ()  # where it is not what the controls lead one to expect
    greedy: Trace | None = None
    followed: Followed | None = None
    unfollowed: str = ""  # why the wanted text could not be followed
    comparison: Comparison | None = None
    editable: bool = False  # whether forks and suggestions can be acted on
    has_sliders: bool = False  # in an exported page, whose script fills in the previous text
    tree: Futures | None = None
    # For a sequence's ids, how much each token changed the probability of an outcome.
    pivots: Mapping[tuple[int, ...], list[float]] = field(default_factory=dict)

    @classmethod
    def of_tree(cls, tree: Futures, **more: Any) -> Scene:
        """A tree has no one text, so its trace holds just the likeliest first token."""
        root, *others = tree.nodes
        run, start = Run(tree.plan, root.branch.prefix.prompt), root.branch.prefix
        best = [n.branch.prefix.output()[0] for n in sorted(others, key=lambda n: -n.logprob)[:1]]
        run.advance(tree.step(start).stored, [Pick(0, best[0])] if best else None)
        return cls(Trace.of(run, tree.model), tree=tree, **more)

    @property
    def beams(self) -> bool:
        return self.trace.settings.has_beams

    @property
    def lost(self) -> Selection | None:
        """The token at which the search let go of the followed text."""
        if not self.followed or (at := self.followed.pruned_at) is None:
            return None
        step, ids = self.trace.steps[at], self.followed.token_ids
        parent = Prefix.root(self.trace.prompt).extend_by(ids[:at])
        return Selection(step, step.prefixes.index(parent), ids[at])

    def cancelled(self) -> Scene:
        return replace(self, trace=self.trace.cancelled(), ended=True)

    def sample(self, focus: Focus) -> int:
        """The sequence that is being looked at. Beams and comparisons are about the first."""
        first = self.beams or self.comparison
        return 0 if first else min(focus.sample, len(self.trace.sequences) - 1)

    def findings(self, focus: Focus) -> list[Finding] | None:
        if not self.ended or self.tree:
            return None
        trace, sample = self.trace, self.sample(focus)
        known = memo_of(trace).findings
        if sample not in known:
            known[sample] = diagnose(trace, sample)
        return list(filter(is_worth_showing, known[sample]))

    def cures(self, focus: Focus) -> Mapping[str, str] | None:
        """By a finding's kind, the text that its suggestion gave. None until they are tried."""
        return memo_of(self.trace).cures.get(self.sample(focus))

    def shows_parts(self, focus: Focus) -> bool:
        is_one_text = not (self.beams or self.comparison or self.tree)
        return focus.shade in BY_PART and is_one_text and bool(self.trace.steps)

    def effects(self, focus: Focus) -> Effects | str | None:
        """What the text loses without each part of the prompt, or why that is not known."""
        return memo_of(self.trace).effects.get((self.sample(focus), focus.shade))

    def locate(self, focus: Focus, plan: Plan | None = None) -> Selection | None:
        if not self.trace.steps:
            return None
        if self.tree and (path := self.tree.path(focus.zoom)):
            chosen = path[-1].branch.prefix
            return Selection(_step(self.tree, chosen.parent), 0, chosen.token_id, plan)
        lost = self.lost
        if lost and lost.key == f"{focus.step}:{focus.sample}:{focus.token_id}":
            return replace(lost, plan=plan)
        return locate(self.trace, replace(focus, sample=0) if self.comparison else focus, plan)


@dataclass(frozen=True)
class Status:
    busy: bool = False
    message: str = ""  # while busy, it is about a model that is being loaded
    progress: float | None = None  # of that load, where it is known
    timing: str = ""
    stale: bool = False  # the scene is from before the last change
    stopped: bool = False
    error: str = ""  # why the last change has no result
    retry: bool = False  # whether the same state may work at another try
    refusal: str = ""  # why a click or a choice was not taken
    drafts: tuple[str, ...] = ()  # what is wrong with the text in each box that was refused

    @property
    def problems(self) -> list[str]:
        return list(filter(None, (self.refusal, self.error, *reversed(self.drafts))))


@dataclass(frozen=True)
class Focus:
    step: int = 0
    sample: int = 0  # for beams, the row of the step
    token_id: int | None = None  # tells apart the candidates of one beam
    shade: str = "raw_prob"
    find: str = ""
    draws: bool = False
    zoom: tuple[int, ...] = ()  # in a tree, the tokens up to the box that fills the chart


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


@dataclass
class Memo:
    """What has been worked out about a trace. It holds no logits."""

    findings: dict[int, list[Finding]] = field(default_factory=dict)  # by sample
    cures: dict[int, dict[str, str]] = field(default_factory=dict)
    effects: dict[tuple[int, str], Effects | str] = field(default_factory=dict)  # and by shade
    detail: tuple[Focus, Markup] | None = None  # the latest step drawn in an explorer


def is_worth_showing(finding: Finding) -> bool:
    """The status line already says that a run met its length limit."""
    return finding.alarm or finding.kind != "truncated"


def memo_of(trace: Trace, known: Memo | None = None) -> Memo:
    """`known` is that of an equal trace."""
    return _memos.setdefault(trace, known or Memo())


def checked(trace: Any) -> Trace:
    if not isinstance(trace, Trace):
        hint = " Pick one, such as traces[0]." if isinstance(trace, list | tuple) else ""
        raise ValueError(f"Expected a Trace, not {type(trace).__name__}.{hint}")
    if not trace.steps:
        if trace.failure:
            raise ValueError(f"The trace has no steps. {trace.failure} show(trace) says more.")
        raise ValueError("The trace has no steps, so there is nothing to show.")
    return trace


def scene_of(subject: Trace | Comparison | Futures, pivots: Any = None) -> Scene:
    """A finished result, to look at and not to change."""
    if pivots is not None:
        expect(pivots, pd.DataFrame, "the DataFrame from dk.pivots")
        ids, trace = list(pivots.get("token_id", ())), checked(subject)
        if "change" not in pivots or ids not in (s.token_ids for s in trace.sequences):
            raise ValueError("These pivots are not from dk.pivots on this trace.")
        return Scene(trace, ended=True, pivots={tuple(ids): list(pivots["change"])})
    if isinstance(subject, Futures):
        if subject.target is not None:
            raise ValueError("Spellings leave most outputs out, so they have no chart.")
        return Scene.of_tree(subject, ended=True)
    if isinstance(subject, Comparison):
        return Scene(checked(subject.a), ended=True, comparison=subject)
    if isinstance(subject, Trace) and subject.failure:  # even with no step, it has a finding
        return Scene(subject, ended=True)
    return Scene(checked(subject), ended=True)


def key_of(trace: Trace, node: Prefix) -> str:
    """Names a token of the trace in the page, as step:sample:token."""
    return Selection(trace.steps[node.position - 1], node.row, node.token_id).key


def locate(trace: Trace, focus: Focus, plan: Plan | None = None) -> Selection:
    beams = trace.settings.has_beams
    route = trace.route(0 if beams else min(focus.sample, len(trace.sequences) - 1))
    # While no beam is picked, the winner is followed as far as it goes.
    if not beams or (focus.token_id is None and not focus.sample and focus.step < len(route)):
        return Selection(*route[min(focus.step, len(route) - 1)], plan)
    step = trace.steps[min(focus.step, len(trace.steps) - 1)]
    best = max(
        step.candidates, key=lambda c: (c.parent == focus.sample, c.token_id == focus.token_id)
    )
    return Selection(step, best.parent, best.token_id, plan)


def _step(tree: Futures, prefix: Prefix | None) -> Step:
    """Kept, so that a redraw sees the same step and asks nothing of the model."""
    assert prefix
    if prefix not in (known := _steps.setdefault(tree, {})):
        known.clear()
        known[prefix] = tree.step(prefix)
    return known[prefix]
