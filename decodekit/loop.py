"""The one step loop. Batches, streams, beams, presets, recorders and widgets all use it.

`drive` asks the model for logits, and `Run.advance` makes a step of them: the stages score the
rows, the search picks tokens and extends its branches, and the step is recorded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

from torch import Tensor

from decodekit.config.plan import Plan, inherit, make_plan
from decodekit.config.settings import SearchKind, Settings
from decodekit.models.base import Model, ModelUnavailable, check_model
from decodekit.models.cache import BatchHistory
from decodekit.models.identity import Identity
from decodekit.models.prompts import encode_prompt
from decodekit.results.budget import TraceBudget
from decodekit.results.row import Row, WholeRow
from decodekit.results.step import Step
from decodekit.search.base import Outcome, Pick, Search
from decodekit.search.beams import BeamSearch
from decodekit.search.partial import AMPLE_ENTRIES, PartialScores
from decodekit.search.sampling import Sampling
from decodekit.search.scores import Effects, StepScores, WholeScores
from decodekit.search.stochastic import StochasticBeamSearch
from decodekit.tokens.prefix import Prefix, Prompt

BATCH_ROWS = 32  # runs are batched up to this many rows
SEARCHES: dict[SearchKind, type[Search]] = {
    SearchKind.SAMPLES: Sampling,
    SearchKind.RANKED_BEAMS: BeamSearch,
    SearchKind.STOCHASTIC_BEAMS: StochasticBeamSearch,
}
# Is given each step and its scores, and returns what to keep of the step.
Observer = Callable[[Step, StepScores], Step | None]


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
        """Without an observer, it keeps every step, within the settings' budget."""
        self.plan, self.prompt = plan, prompt
        self.search = (search or SEARCHES[plan.settings.search])(plan, prompt)
        self.steps: list[Step] = []
        self.identity: Identity | None = None  # of the model that drives it
        self.entries = 0  # how many of a server's top tokens the next step will probably need
        self._observer, self._budget = observer, TraceBudget(plan)

    @classmethod
    def start(cls, model: Model, prompt: Any, settings: Settings) -> Run:
        return cls(*prepare(model, prompt, settings))

    @property
    def prefixes(self) -> tuple[Prefix, ...]:
        """The rows whose logits the next step needs. There are none once the run is over."""
        return tuple(branch.prefix for branch in self.search.live)

    def advance(
        self,
        rows: Sequence[Row],
        picks: list[Pick] | None = None,
        effects: Effects = MappingProxyType({}),
        outputs: Mapping[int, Tensor] = MappingProxyType({}),
    ) -> Step:
        """Take one step. A recorder also passes its engine's picks, and stages' outputs by place.

        The step keeps `effects`, which a replay would not give. `outputs` only save work.
        """
        # The step works on a copy of the search, so that an interrupt leaves no half of it.
        search = copy(self.search)
        if rows[0].is_whole:
            return self._take(WholeScores(search, rows, effects, outputs), rows, picks, effects)
        return self._take(PartialScores(search, rows, effects), rows, picks, effects)

    def advance_on(self, model: Model, rows: Sequence[Row]) -> Step:
        """`advance`, after asking the model for more of any row that is too short."""
        if rows[0].is_whole:
            return self.advance(rows)
        scores = PartialScores.fetched(model, copy(self.search), rows)
        if self.plan.forced_at(self.search.position) is None:
            most = max(row.entries for row in scores.rows)
            self.entries = min(most, AMPLE_ENTRIES)  # one hard step should not slow later ones
        if whole := _as_whole(scores.rows):
            return self.advance(whole)
        return self._take(scores, scores.rows, None, {})

    def _take(
        self, scores: StepScores, rows: Sequence[Row], picks: list[Pick] | None, effects: Effects
    ) -> Step:
        search, samples = scores.search, scores.search.samples
        outcome = _decide(scores) if picks is None else search.settle(picks, scores.weigh(picks))
        kept = {place: tuple(held) for place, held in effects.items()}
        for place, stage in enumerate(self.plan.stages):
            if stage.keeps_effect:
                kept[place] = scores.after_stage(place)
        fields: dict[str, Any] = vars(outcome) | {"texts": MappingProxyType(outcome.texts)}
        step = Step(
            self.plan, scores.prefixes, samples, tuple(rows), MappingProxyType(kept), **fields
        )
        if self._observer:
            recorded = self._observer(step, scores)
        else:
            recorded = self._budget.fitted(step, scores.distribution)
        self.search = search
        self.steps += [recorded] if recorded else []
        return step


def _decide(scores: StepScores) -> Outcome:
    try:
        picks = scores.picks()
    except ValueError:
        lost = scores.lost_favourites()
        if lost and (outcome := scores.search.give_up(lost, scores.weigh(lost))):
            return outcome
        raise
    return scores.search.settle(picks, scores.weigh(picks))


def drive(model: Model, runs: Sequence[Run]) -> Iterator[tuple[Run, Step]]:
    """Step the runs to their ends. Nothing is computed until the next item is asked for."""
    identity = model.cache.refresh()
    for run in runs:
        run.identity = identity
    for batch in batched(runs, partial(_can_share_passes, model)):
        history = BatchHistory()
        while live := [(run, prefixes) for run in batch if (prefixes := run.prefixes)]:
            wanted, run = [prefix for _, prefixes in live for prefix in prefixes], live[0][0]
            try:
                entries = max(run.entries for run, _ in live)
                rows = iter(model.cache.rows(wanted, history, entries))
                for run, prefixes in live:
                    yield run, run.advance_on(model, [next(rows) for _ in prefixes])
            except ModelUnavailable as error:
                error.during = run, model
                raise


def sufficient_row(model: Model, plan: Plan, prefix: Prefix, row: Row) -> Row:
    """As much of the logits after a prefix as the plan needs to draw from them."""
    if row.is_whole:
        return row
    search = Sampling(plan, prefix.prompt)
    search.live = [replace(search.live[0], prefix=prefix)]
    rows = PartialScores.fetched(model, search, [row]).rows
    return (_as_whole(rows) or rows)[0]


def _as_whole(rows: Sequence[Row]) -> list[Row]:
    """Whole rows, if a server has given all their logits. A user's stage runs on nothing less."""
    if any(row.others or row.is_logprobs for row in rows):
        return []
    return [WholeRow(row.scores()) for row in rows]


def batched(runs: Iterable[Run], fits: Callable[[list[Run]], bool]) -> Iterator[list[Run]]:
    """The runs in order, in the longest batches that `fits` accepts. One run alone always does."""
    batch: list[Run] = []
    for run in runs:
        if batch and not fits([*batch, run]):
            yield batch
            batch = []
        batch.append(run)
    if batch:
        yield batch


def rows_of(runs: Iterable[Run]) -> int:
    """The most rows that one step of these runs can have."""
    return sum(run.plan.settings.max_rows for run in runs)


def _can_share_passes(model: Model, runs: list[Run]) -> bool:
    """A model that is not precise would round otherwise in a shared pass, so its runs go alone."""
    first, last = runs[0].prompt, runs[-1].prompt
    return (
        model.precise
        and rows_of(runs) <= BATCH_ROWS
        and (model.batches_prompts or last == first)
        and last.zero_token_types == first.zero_token_types
    )
