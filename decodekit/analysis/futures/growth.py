"""Best-first expansion of prefixes under the final probabilities."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, groupby

import numpy as np

from decodekit.analysis.futures.next_tokens import NextTokens, next_tokens
from decodekit.config.plan import Plan
from decodekit.loop import sufficient_row
from decodekit.models.base import Model
from decodekit.results.row import Row
from decodekit.search.base import Branch, Pick, Weight
from decodekit.stages.filters import Xtc
from decodekit.tokens.prefix import Prefix, Prompt

_BATCH = 16  # prefixes taken at a time
_BATCH_RATIO = 0.1  # the least probability, against the best one's, that joins a batch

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
class _Choice:
    """What is kept of the tokens that can follow a prefix. Masses are given the prefix."""

    ends: NextTokens
    others: NextTokens  # likeliest first
    dropped: float  # the most that any other token can have
    excluded: float  # the mass that the guide ruled out


class Growth:
    """The tree so far. Each expanded prefix queues only its best child that is not yet taken."""

    def __init__(
        self, model: Model, plan: Plan, prompt: Prompt, width: int, guide: Guide | None = None
    ) -> None:
        """`width` is the most children that a prefix keeps."""
        _check_enumerable(plan)
        model.cache.refresh()
        self.model, self.plan, self.width, self.guide = model, plan, width, guide
        self._root = Future(Branch.start(plan, prompt), 0.0)
        self._choices: dict[Prefix, _Choice] = {}
        self.restart()

    def restart(self) -> None:
        """Go back to the prompt. The stages will not run again on a prefix that they have seen."""
        self.nodes: list[Future] = []  # parents before their children
        self.finished: list[Future] = []
        self.expanded: set[Prefix] = set()
        self.excluded = 0.0  # the mass that the guide ruled out
        self._waiting: list[Future] = []  # taken, but not expanded
        self._queue: list[tuple[float, int, Future, NextTokens, int]] = []
        self._order = count()
        self._unlisted = -math.inf  # the best log-probability that a dropped child can have
        self._set_aside = -math.inf  # and one that `grow_below` has set aside
        # An interrupt can come while a node is in none of these lists. None is likelier than this.
        self._in_transit = -math.inf
        self._add(self._root)

    @property
    def bound(self) -> float:
        """No output outside `finished` has a higher log-probability."""
        return max(self._unlisted, self._set_aside, self._in_transit, self._best_open())

    @property
    def has_skipped(self) -> bool:
        """After `grow`: whether `only` has kept a prefix from being expanded."""
        return bool(self._waiting)

    def _best_open(self) -> float:
        queued = -self._queue[0][0] if self._queue else -math.inf
        return max([queued, *(node.logprob for node in self._waiting)])

    def grow(
        self, budget: int, done: Callable[[], bool], only: Callable[[Prefix], bool] | None = None
    ) -> Iterator[None]:
        """Expand until `done`, yielding after each model call. `only` limits the prefixes."""
        skipped: list[Future] = []
        try:
            while len(self.expanded) < budget and (self._waiting or self._queue) and not done():
                self._in_transit = self._best_open()
                self._take(min(_BATCH, budget - len(self.expanded)))
                wanted = [n for n in self._waiting if only is None or only(n.branch.prefix)]
                wanted.sort(key=_position)
                for _, group in groupby(wanted, lambda n: self.model.pads_rows or _position(n)):
                    batch = list(group)
                    self._compute_choices(batch)
                    for node in batch:
                        self._expand(node)
                        self._waiting.remove(node)
                    yield
                skipped, self._waiting = skipped + self._waiting, []
                self._in_transit = -math.inf
                if only is not None and len(skipped) > budget:
                    break
        finally:
            self._waiting += skipped

    def grow_below(self, start: tuple[int, ...], more: int) -> Iterator[None]:
        """Expand up to `more` further prefixes, among those that start with these tokens."""

        def inside(node: Future) -> bool:
            return node.branch.prefix.output()[: len(start)] == start

        waiting, queue = self._waiting, self._queue
        self._waiting = list(filter(inside, waiting))
        self._queue = sorted(entry for entry in queue if inside(entry[2]))  # and so a heap
        waiting = [node for node in waiting if not inside(node)]
        queue = [entry for entry in queue if not inside(entry[2])]
        # `bound` must still count what is set aside.
        self._set_aside = max([-math.inf, *(n.logprob for n in waiting), *(-e[0] for e in queue)])
        try:
            yield from self.grow(len(self.expanded) + more, lambda: False)
        finally:
            self._waiting, self._queue = self._waiting + waiting, sorted(self._queue + queue)
            self._set_aside = -math.inf

    def _take(self, most: int) -> None:
        """Move the likeliest queued children into the tree."""
        floor = self._best_open()
        for _ in range(most - len(self._waiting)):
            if not self._queue or -self._queue[0][0] < floor + math.log(_BATCH_RATIO):
                return
            _, _, parent, tokens, place = heapq.heappop(self._queue)
            self._enqueue(parent, tokens, place + 1)
            self._add(self._child(parent, tokens, place))

    def _child(self, parent: Future, tokens: NextTokens, place: int) -> Future:
        logprob = math.log(tokens.probs[place])
        final = logprob if tokens.forced is None else tokens.forced
        weight = Weight(math.nan, final, parent.branch.prefix.total + final)
        branch = parent.branch.extend(self.plan, Pick(0, int(tokens.ids[place])), weight)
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

    def _enqueue(self, parent: Future, tokens: NextTokens, place: int) -> None:
        if place < len(tokens.ids):
            logprob = parent.logprob + math.log(tokens.probs[place])
            heapq.heappush(self._queue, (-logprob, next(self._order), parent, tokens, place))

    def _expand(self, node: Future) -> None:
        choice = self._choices[node.branch.prefix]
        self.excluded += node.prob * choice.excluded
        # An ending needs no model call, so each is a result at once.
        for place in range(len(choice.ends.ids)):
            self._add(self._child(node, choice.ends, place))
        if choice.dropped:
            self._unlisted = max(self._unlisted, node.logprob + math.log(choice.dropped))
        self._enqueue(node, choice.others, 0)
        self.expanded.add(node.branch.prefix)

    def _compute_choices(self, batch: list[Future]) -> None:
        """Run the model and the stages for the prefixes that have not been seen before."""
        branches = [node.branch for node in batch if node.branch.prefix not in self._choices]
        prefixes = [branch.prefix for branch in branches]
        found = next_tokens(self.plan, prefixes, self._logits(prefixes))
        for branch, tokens in zip(branches, found, strict=True):
            self._choices[branch.prefix] = self._choice(branch, tokens)

    def _choice(self, branch: Branch, tokens: NextTokens) -> _Choice:
        unknown, excluded = 1 - tokens.probs.sum(), 0.0  # only a partial row leaves any unknown
        if isinstance(allowed := self.guide and self.guide(branch), list):
            kept = np.isin(tokens.ids, allowed)
            tokens, excluded = tokens.at(kept), tokens.probs[~kept].sum()
        ends = (tokens.ids[:, None] == self.plan.settings.eos_token_id).any(1)
        ids, probs, _ = others = tokens.at(~ends)
        best = np.arange(len(ids))
        if len(ids) > self.width:
            best = np.argpartition(-probs, self.width)[: self.width + 1]
        best = best[np.lexsort((ids[best], -probs[best]))]
        dropped = max([unknown * (unknown > 1e-6), *probs[best[self.width :]]])
        return _Choice(tokens.at(ends), others.at(best[: self.width]), dropped, excluded)

    def _logits(self, prefixes: list[Prefix]) -> list[Row]:
        if not self.model.precise:
            return [stepwise_logits(self.model, self.plan, prefix) for prefix in prefixes]
        rows = zip(prefixes, self.model.cache.rows(prefixes), strict=True)
        return [sufficient_row(self.model, self.plan, *pair) for pair in rows]


def stepwise_logits(model: Model, plan: Plan, prefix: Prefix) -> Row:
    """The logits after a prefix, as a run of one sequence would reach them."""
    return sufficient_row(model, plan, prefix, model.cache.rows([prefix])[0])


def _position(node: Future) -> int:
    return node.branch.prefix.position


def _check_enumerable(plan: Plan) -> None:
    if plan.settings.has_beams:
        raise ValueError(
            "num_beams cannot be enumerated: beam search compares whole sequences, so an output "
            "has no probability of its own. Set num_beams=1."
        )
    is_random = any(isinstance(s, Xtc) and s.xtc_probability < 1 for s in plan.stages)
    if plan.settings.mirostat and is_random:
        raise ValueError(
            "mirostat with xtc_probability cannot be enumerated: each toss leaves another state."
        )
