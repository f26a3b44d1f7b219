"""Best-first expansion of prefixes under the final probabilities."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from itertools import count, groupby

import numpy as np
from torch import Tensor

from decodekit.analysis.score import tosses
from decodekit.config.plan import Plan
from decodekit.loop import sufficient_row
from decodekit.models.base import Model
from decodekit.models.cache import Passes
from decodekit.results.distributions import Distribution, check_scores
from decodekit.results.logits import Row
from decodekit.results.step import evaluate
from decodekit.search.base import Branch, Pick
from decodekit.search.sampling import Sampling
from decodekit.stages.base import REMOVED, Custom
from decodekit.stages.filters import Xtc
from decodekit.tokens.prefix import Prefix, Prompt

_BATCH = 16  # prefixes taken at a time
_COMPANY = 0.1  # the least probability, against the best one's, that joins a batch

# The tokens worth following after a branch (None for all), or True if it is a result as it is.
Guide = Callable[[Branch], list[int] | bool | None]


@dataclass(frozen=True)
class Future:
    """An output so far, with the share of seeds whose output starts with its tokens."""

    branch: Branch
    logprob: float

    @property
    def prob(self) -> float:
        return math.exp(self.logprob)


@dataclass(frozen=True)
class _Children:
    parent: Future
    ids: np.ndarray  # likeliest first
    probs: np.ndarray  # given the parent
    forced: float | None  # what a forced token adds to the sum that Mirostat reads


class Growth:
    """The tree so far. Each expanded prefix queues only its best child that is not yet taken."""

    def __init__(
        self, model: Model, plan: Plan, prompt: Prompt, width: int, guide: Guide | None = None
    ) -> None:
        """`width` is the most children that a prefix keeps."""
        _check_enumerable(plan)
        model.refresh()
        self.model, self.plan, self.width, self.guide = model, plan, width, guide
        self._search = Sampling(plan, prompt)
        self.nodes: list[Future] = []  # parents before their children
        self.finished: list[Future] = []
        self.expanded: set[Prefix] = set()
        self.excluded = 0.0  # the mass that the guide ruled out
        self._waiting: list[Future] = []  # taken, but not expanded
        self._queue: list[tuple[float, int, _Children, int]] = []
        self._order = count()
        self._unlisted = -math.inf  # the best log-probability that a dropped child can have
        self._add(Future(self._search.live[0], 0.0))

    @property
    def bound(self) -> float:
        """No output outside `finished` has a higher log-probability."""
        queued = [-self._queue[0][0]] if self._queue else []
        return max([self._unlisted, *queued, *(node.logprob for node in self._waiting)])

    def grow(
        self, budget: int, done: Callable[[], bool], only: Container[Prefix] | None = None
    ) -> Iterator[None]:
        """Expand until `done`, yielding after each model call. `only` limits the prefixes."""
        skipped: list[Future] = []
        try:
            while len(self.expanded) < budget and (self._waiting or self._queue) and not done():
                self._take(min(_BATCH, budget - len(self.expanded)))
                wanted = [n for n in self._waiting if only is None or n.branch.prefix in only]
                # Rows of one length share their prompt's KV state, and need no padding.
                wanted.sort(key=_position)
                for _, group in groupby(wanted, _position):
                    batch = list(group)
                    for node, row in zip(batch, self._logits(batch), strict=True):
                        self._expand(node, row)
                        self._waiting.remove(node)
                    yield
                skipped, self._waiting = skipped + self._waiting, []
                if only is not None and len(skipped) > budget:
                    break
        finally:
            self._waiting += skipped

    def _take(self, most: int) -> None:
        """Move the likeliest queued children into the tree."""
        floor = self.bound if self._waiting else -self._queue[0][0]
        for _ in range(most - len(self._waiting)):
            if not self._queue or -self._queue[0][0] < floor + math.log(_COMPANY):
                return
            _, _, children, place = heapq.heappop(self._queue)
            self._enqueue(children, place + 1)
            self._add(self._child(children, place))

    def _child(self, children: _Children, place: int) -> Future:
        """The search's own rules say where a text ends."""
        parent, logprob = children.parent, math.log(children.probs[place])
        total = parent.branch.prefix.total + (
            logprob if children.forced is None else children.forced
        )
        self._search.live = [parent.branch]
        branch = self._search.extend(Pick(0, int(children.ids[place])), math.nan, total)
        return Future(branch, parent.logprob + logprob)

    def _add(self, node: Future) -> None:
        verdict = self.guide(node.branch) if self.guide else bool(node.branch.finish_reason)
        self.nodes.append(node)
        if verdict is True:
            self.finished.append(node)
        elif node.branch.finish_reason or verdict == []:
            self.excluded += node.prob
        else:
            self._waiting.append(node)

    def _enqueue(self, children: _Children, place: int) -> None:
        if place < len(children.ids):
            logprob = children.parent.logprob + math.log(children.probs[place])
            heapq.heappush(self._queue, (-logprob, next(self._order), children, place))

    def _expand(self, node: Future, logits: Row) -> None:
        ids, probs, forced = self._probs(node.branch.prefix, logits)
        unknown = 1 - probs.sum()  # only a partial row leaves any
        if isinstance(allowed := self.guide and self.guide(node.branch), list):
            kept = np.isin(ids, allowed)
            self.excluded += node.prob * probs[~kept].sum()
            ids, probs = ids[kept], probs[kept]
        # An ending needs no model call, so each is a result at once.
        ends = np.isin(ids, self.plan.settings.eos_token_id)
        for place in np.flatnonzero(ends):
            self._add(self._child(_Children(node, ids, probs, forced), int(place)))
        ids, probs = ids[~ends], probs[~ends]
        best = np.arange(len(ids))
        if len(ids) > self.width:
            best = np.argpartition(-probs, self.width)[: self.width + 1]
        best = best[np.lexsort((ids[best], -probs[best]))]
        if dropped := max([unknown * (unknown > 1e-6), *probs[best[self.width :]]]):
            self._unlisted = max(self._unlisted, node.logprob + math.log(dropped))
        best = best[: self.width]
        self._enqueue(_Children(node, ids[best], probs[best], forced), 0)
        self.expanded.add(node.branch.prefix)

    def _probs(self, prefix: Prefix, logits: Row) -> tuple[np.ndarray, np.ndarray, float | None]:
        """The ids that can follow, and their probabilities over both sides of XTC's coin."""
        sides = []
        for tossed, chance in tosses(self.plan):
            d = evaluate(tossed, prefix, logits, {})
            if whole := isinstance(logits, Tensor):
                scores = [result.scores[None] for result in (d.raw, *d.stages)]
                check_scores(tossed.stages, scores, prefix.position)
                _check_repeatable(tossed, prefix, logits, d)
            ids = np.flatnonzero(d.final.scores.cpu().numpy() > REMOVED)
            own = d.final.scores[ids].cpu().double().softmax(0) if whole else d.probs[ids].double()
            sides.append((ids, chance * own.nan_to_num(0.0).numpy()))
        if forced := self.plan.settings.forced_token_ids[prefix.position : prefix.position + 1]:
            cost = float((d.final if d.final.keep[forced[0]] else d.raw).probs[forced[0]])
            return np.array(forced), np.ones(1), math.log(cost or 1)
        ids, probs = map(np.concatenate, zip(*sides, strict=True))
        if len(sides) > 1:
            ids, places = np.unique(ids, return_inverse=True)
            probs = np.bincount(places, probs)
        return ids[probs > 0], probs[probs > 0], None

    def _logits(self, batch: list[Future]) -> list[Row]:
        prefixes = [node.branch.prefix for node in batch]
        if not self.model.precise:
            return [stepwise_logits(self.model, self.plan, prefix) for prefix in prefixes]
        rows = zip(prefixes, self.model.rows(prefixes), strict=True)
        return [sufficient_row(self.model, self.plan, *pair) for pair in rows]


def stepwise_logits(model: Model, plan: Plan, prefix: Prefix) -> Row:
    """The logits after a prefix, as a run of one sequence would reach them."""
    passes = Passes()
    for earlier in [Prefix.root(prefix.prompt), *prefix.path()][:-1]:
        passes.add([earlier])
    return sufficient_row(model, plan, prefix, model.rows([prefix], passes)[0])


def _position(node: Future) -> int:
    return node.branch.prefix.position


def _check_enumerable(plan: Plan) -> None:
    if plan.settings.has_beams:
        raise ValueError(
            "num_beams cannot be enumerated: beam search compares whole sequences, so an output "
            "has no probability of its own. Set num_beams=1."
        )
    coins = (s for s in plan.stages if isinstance(s, Xtc) and s.xtc_probability < 1)
    if plan.settings.mirostat and next(coins, None):
        raise ValueError(
            "mirostat with xtc_probability cannot be enumerated: each toss leaves another state."
        )


def _check_repeatable(plan: Plan, prefix: Prefix, logits: Row, first: Distribution) -> None:
    if not any(isinstance(stage, Custom) for stage in plan.stages):
        return
    for once, again in zip(first.stages, evaluate(plan, prefix, logits, {}).stages, strict=True):
        if not once.scores.equal(again.scores):
            raise ValueError(
                f"The stage {once.name!r} cannot be enumerated: it is random or keeps a state, and "
                "gave other scores for the same input."
            )
