"""What `futures` and `spellings` return."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial

import pandas as pd

from decodekit.analysis.futures.growth import Future, Growth, stepwise_logits
from decodekit.analysis.futures.samples import answer, sample
from decodekit.analysis.intervals import wilson
from decodekit.checks import limits
from decodekit.checks.values import Number
from decodekit.checks.wording import percent, plural
from decodekit.config.plan import Plan
from decodekit.config.settings import Settings
from decodekit.models.base import Model
from decodekit.results.step import Step
from decodekit.tokens.prefix import Prefix

_TOO_WIDE = 0.1  # unexplored mass from which bounds say too little
_SAMPLES = 64


@dataclass(frozen=True, eq=False, repr=False)
class Futures:
    """Outputs with their exact probabilities, and the mass that is in none of them."""

    plan: Plan
    nodes: tuple[Future, ...]  # every prefix that was reached, the empty one first
    rows: tuple[Future, ...]  # the finished ones, likeliest first
    expanded: frozenset[Prefix]
    bound: float  # no other output has a higher log-probability
    excluded: float  # in `spellings`, the mass of outputs that start otherwise
    model: Model = field(repr=False)
    target: str | None = None  # in `spellings`, the text

    @classmethod
    def of(cls, growth: Growth, target: str | None = None) -> Futures:
        rows = tuple(sorted(growth.finished, key=lambda node: -node.logprob))
        tree = tuple(growth.nodes), rows, frozenset(growth.expanded)
        return cls(growth.plan, *tree, growth.bound, growth.excluded, growth.model, target)

    @property
    def settings(self) -> Settings:
        return self.plan.settings

    @property
    def prob(self) -> float:
        """The mass of all rows."""
        return min(math.fsum(row.prob for row in self.rows), 1.0)

    @property
    def unexplored(self) -> float:
        return max(1 - self.prob - self.excluded, 0.0) if self.bound > -math.inf else 0.0

    @property
    def proven(self) -> int:
        """How many of the first rows are sure to be the likeliest outputs."""
        return sum(row.logprob >= self.bound for row in self.rows)

    def path(self, token_ids: Iterable[int]) -> list[Future]:
        """The nodes along some tokens, as far as the tree has them."""
        known = {node.branch.prefix: node for node in self.nodes}
        wanted = self.nodes[0].branch.prefix.extend_by(token_ids).path()
        return [known[prefix] for prefix in wanted if prefix in known]

    def step(self, prefix: Prefix) -> Step:
        """The choice after a prefix, from logits that are usually still cached."""
        logits = stepwise_logits(self.model, self.plan, prefix)
        return Step(self.plan, (prefix,), (0,), (logits,), {}, (), {})

    def to_frame(self) -> pd.DataFrame:
        records = [
            (text_of(r), list(r.branch.prefix.output()), r.prob, r.branch.finish_reason, r.logprob)
            for r in self.rows
        ]
        frame = pd.DataFrame(
            records, columns=["text", "token_ids", "prob", "finish_reason", "logprob"]
        )
        return frame.assign(proven=frame["logprob"] >= self.bound)

    def group(self, key: Callable[[str], Hashable], samples: int | None = None) -> pd.DataFrame:
        """The mass of each answer, likeliest first. It lies between `low` and `high` for sure.

        `samples` draws add an estimate. By default there are some if over 10% is unexplored.
        """
        if not callable(key):
            raise ValueError(f"key must be a function of the text, not {type(key).__name__}.")
        if samples is None:
            samples = _SAMPLES * (self.unexplored > _TOO_WIDE and self.target is None)
        if (samples := Number(0, limits.SAMPLES, whole=True)("samples", samples)) and self.target:
            raise ValueError("Spellings are not whole outputs, so samples cannot estimate them.")
        masses: dict[Hashable, float] = {}
        key = partial(answer, "key", key)
        for row in self.rows:
            value = key(text_of(row))
            masses[value] = masses.get(value, 0.0) + row.prob
        hits, rest = self._outside_rows(key, samples), self.unexplored
        records = []
        for value in dict.fromkeys([*masses, *hits]):
            low = masses.get(value, 0.0)
            record = {"prob": low, "low": low, "high": min(low + rest, 1.0)}
            if samples:
                share = hits[value] / hits.total() if hits else math.nan
                shares = share, *wilson(hits[value], hits.total())
                names = "estimate", "estimate_low", "estimate_high"
                record |= {name: low + rest * s for name, s in zip(names, shares, strict=True)}
            records.append(record)
        index = pd.Index([*{**masses, **hits}], name="answer", tupleize_cols=False)
        frame = pd.DataFrame(records, index, None if records else ["prob", "low", "high"])
        order = ["estimate", "low"] if samples and records else ["low"]
        return frame.sort_values(order, ascending=False, kind="stable")

    def _outside_rows(self, key: Callable[[str], Hashable], samples: int) -> Counter[Hashable]:
        """The answers of the draws that fall in the unexplored part."""
        known, prompt = {row.branch.prefix for row in self.rows}, self.nodes[0].branch.prefix.prompt
        draws = sample(self.model, prompt, self.settings, samples) if samples else []
        return Counter(key(draw.text) for draw in draws if draw.prefix not in known)

    def __repr__(self) -> str:
        unexplored = percent(self.unexplored) if self.unexplored else "nothing"
        head = f"{plural(len(self.rows), 'output')}, {self.proven:,} proven likeliest"
        if self.target is not None:
            head = f"{self.target!r} starts {self.prob:.3g} of outputs, in "
            head += plural(len(self.rows), "spelling")
        lines = [f"{row.prob:9.3g}  {text_of(row)!r:.80}" for row in self.rows[:5]]
        title = f"Futures: {head}; {unexplored} unexplored after {len(self.expanded):,} prefixes"
        return "\n".join([title, *lines])


def text_of(node: Future) -> str:
    return node.branch.text.flush().released
