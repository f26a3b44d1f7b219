"""The one step loop. Batches, streams, beams, presets, recorders and widgets all use it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from decodekit.config.plan import Plan, inherit, make_plan
from decodekit.config.settings import SearchKind, Settings
from decodekit.models.base import Model, ModelUnavailable, check_model
from decodekit.models.cache import Passes
from decodekit.models.prompts import encode_prompt
from decodekit.results.bounds import offset_reader
from decodekit.results.budget import TraceBudget
from decodekit.results.distributions import check_scores, run_stages
from decodekit.results.logits import PartialRow, Row, dense
from decodekit.results.step import Step, TokenSummary
from decodekit.search.base import Outcome, Pick, Search
from decodekit.search.beams import BeamSearch
from decodekit.search.partial import PartialStep
from decodekit.search.sampling import Sampling
from decodekit.search.stochastic import StochasticBeamSearch
from decodekit.tokens.prefix import Prefix, Prompt

BATCH_ROWS = 32  # runs are batched up to this many rows
_AMPLE_ENTRIES = 2048  # of a partial row: a server gives this many almost as fast as a few
SEARCHES: dict[SearchKind, type[Search]] = {
    SearchKind.SAMPLES: Sampling,
    SearchKind.RANKED_BEAMS: BeamSearch,
    SearchKind.STOCHASTIC_BEAMS: StochasticBeamSearch,
}
# Is given each step and its scores (raw, then after each stage), and returns what to keep of it.
Observer = Callable[[Step, list[Tensor]], Step | None]


def prepare(model: Model, prompt: Any, settings: Settings) -> tuple[Plan, Prompt]:
    check_model(model)
    settings = inherit(settings, model.generation_config)
    encoded = encode_prompt(model, prompt, settings.max_input_length, settings.chat_template_kwargs)
    return make_plan(settings, model.vocabulary, len(encoded.ids), model.context_length), encoded


class Run:
    """One prompt being decoded. It is fed logits, and knows nothing of where they come from."""

    def __init__(
        self,
        plan: Plan,
        prompt: Prompt,
        search: type[Search] | None = None,
        observer: Observer | None = None,
    ) -> None:
        self.plan, self.prompt = plan, prompt
        self.search = (search or SEARCHES[plan.settings.search])(plan, prompt)
        self.steps: list[Step] = []
        self.weights: tuple[str | None, str | None] | None = None  # dtype and fingerprint
        self._observer = observer or TraceBudget(plan)
        self._custom = [i for i, stage in enumerate(plan.stages) if stage.keeps_effect]
        self._partial: PartialStep | None = None  # the next step, as `complete` left it
        self.entries = 0  # how many a partial row will probably need

    @classmethod
    def start(cls, model: Model, prompt: Any, settings: Settings) -> Run:
        return cls(*prepare(model, prompt, settings))

    @property
    def prefixes(self) -> tuple[Prefix, ...]:
        """The rows whose logits the next step needs. There are none once the run is over."""
        return tuple(branch.prefix for branch in self.search.live)

    def complete(self, model: Model, rows: Sequence[Row]) -> Sequence[Row]:
        """Ask the model for more of any partial row, until the next step is known in full."""
        if not isinstance(rows[0], PartialRow):
            return rows
        self._partial = completed(model, self.search, rows)
        rows = self._partial.rows
        most = max(row.entries for row in rows if isinstance(row, PartialRow))
        if self.search.position >= len(self.plan.settings.forced_token_ids):
            self.entries = min(most, _AMPLE_ENTRIES)  # one hard step should not slow later ones
        return whole_if_possible(rows)

    def advance(
        self,
        rows: Sequence[Row],
        picks: list[Pick] | None = None,
        effects: Mapping[int, Sequence[Row] | Tensor] | None = None,
        outputs: Mapping[int, Tensor] | None = None,
    ) -> Step:
        """Take one step. A recorder also passes its engine's picks, and stages' outputs by place.

        The step keeps `effects`, which a replay would not give. `outputs` only save work.
        """
        # The step works on a copy of the search, so that an interrupt leaves no half of it.
        search, prefixes, effects = copy(self.search), self.prefixes, effects or {}
        stored, samples, ready, self._partial = tuple(rows), search.samples, self._partial, None
        held: dict[int, tuple[Row, ...]] = {i: tuple(given) for i, given in effects.items()}
        if isinstance(stored[0], PartialRow):
            if not (ready and ready.rows is rows):
                each = [{i: given[row] for i, given in held.items()} for row in range(len(rows))]
                ready = PartialStep(search, stored, each)
            (search, outcome), scores = ready.settle(picks), ready.scores
            held |= {i: tuple(d.stages[i].row for d in ready.known) for i in self._custom}
        else:
            logits = torch.stack(list(map(dense, stored)))
            history = self.plan.history(prefixes, logits, samples)
            given = {i: torch.stack(list(map(dense, rows))) for i, rows in held.items()}
            scores = run_stages(self.plan.stages, logits, history, {**(outputs or {}), **given})
            if picks is None:
                outcome = self._decide(search, scores)
            else:
                outcome = search.settle(picks, scores[-1], logits)
            held |= {i: tuple(scores[i + 1]) for i in self._custom}
        fields: dict[str, Any] = vars(outcome) | {"texts": MappingProxyType(outcome.texts)}
        step = Step(self.plan, prefixes, samples, stored, MappingProxyType(held), **fields)
        if picks and step.approximate and ready:  # a long reply would be worked through twice
            step.summaries.update(
                ((row, i), TokenSummary.of(ready.known[row], i)) for row, i, *_ in picks
            )
        kept = self._observer(step, scores)
        self.search = search
        self.steps += [kept] if kept else []
        return step

    def _decide(self, search: Search, scores: list[Tensor]) -> Outcome:
        logits, final = scores[0], scores[-1]
        try:
            check_scores(
                self.plan.stages, scores, search.position, search.needs_every_row, self.prefixes
            )
        except ValueError:
            if outcome := search.give_up(final, logits):
                return outcome
            raise
        return search.settle(search.pick(final), final, logits)


def drive(model: Model, runs: Sequence[Run], exact: bool = False) -> Iterator[tuple[Run, Step]]:
    """Step the runs to their ends. Nothing is computed until the next item is asked for.

    With `exact`, runs share no pass in which a 16-bit model would round otherwise than alone.
    """
    model.refresh()
    for run in runs:
        run.weights = model.dtype, model.fingerprint
    for batch in ([run] for run in runs) if exact and not model.precise else _batches(model, runs):
        passes = Passes()
        while live := [(run, prefixes) for run in batch if (prefixes := run.prefixes)]:
            wanted, run = [prefix for _, prefixes in live for prefix in prefixes], live[0][0]
            try:
                rows = iter(model.rows(wanted, passes, max(run.entries for run, _ in live)))
                for run, prefixes in live:
                    yield run, run.advance(run.complete(model, [next(rows) for _ in prefixes]))
            except ModelUnavailable as error:
                error.during = run, model
                raise


def completed(model: Model, search: Search, rows: Sequence[Row]) -> PartialStep:
    """The search's next step, on partial rows that suffice for it or are all the model gives."""
    offset = offset_reader(search.plan.stages) is not None

    def fuller(place: int, entries: int) -> Row:
        row = rows[place]
        assert isinstance(row, PartialRow)
        return model.fuller(search.live[place].prefix, row, entries, offset)

    rows = [fuller(place, 0) for place in range(len(rows))]
    while True:
        step = PartialStep(search, rows)
        for place in step.wanting():
            rows[place] = fuller(place, step.entries_to_try(place, _AMPLE_ENTRIES))
        if all(old is new for old, new in zip(step.rows, rows, strict=True)):
            return step


def sufficient_row(model: Model, plan: Plan, prefix: Prefix, row: Row) -> Row:
    """As much of the logits after a prefix as the plan needs to draw from them."""
    if not isinstance(row, PartialRow):
        return row
    search = Sampling(plan, prefix.prompt)
    search.live = [replace(search.live[0], prefix=prefix)]
    return whole_if_possible(completed(model, search, [row]).rows)[0]


def whole_if_possible(rows: Sequence[Row]) -> Sequence[Row]:
    """Tensors, if every row has all its true logits. A user's stage runs on nothing less."""
    lacking = (isinstance(row, PartialRow) and (row.others or row.lacks_offset) for row in rows)
    return rows if any(lacking) else list(map(dense, rows))


def _batches(model: Model, runs: Sequence[Run]) -> Iterator[list[Run]]:
    batch: list[Run] = []
    for run in runs:
        rows = sum(other.plan.settings.max_rows for other in (*batch, run))
        if batch and (
            rows > BATCH_ROWS or not (model.batches_prompts or run.prompt == batch[0].prompt)
        ):
            yield batch
            batch = []
        batch.append(run)
    yield batch
