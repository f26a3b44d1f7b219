"""The one step loop. Batches, streams, beams, presets, recorders and widgets all use it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from decodekit.config.plan import Plan, inherit, make_plan
from decodekit.config.settings import SearchKind, Settings
from decodekit.models.base import Model, check_model
from decodekit.models.cache import Passes
from decodekit.models.prompts import encode_prompt
from decodekit.results.budget import TraceBudget
from decodekit.results.distributions import check_scores, run_stages
from decodekit.results.step import Step
from decodekit.search.base import Outcome, Pick, Search
from decodekit.search.beams import BeamSearch
from decodekit.search.sampling import Sampling
from decodekit.search.stochastic import StochasticBeamSearch
from decodekit.stages.base import Custom
from decodekit.tokens.prefix import Prefix, Prompt

BATCH_ROWS = 32  # runs are batched up to this many rows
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
    encoded = encode_prompt(model, prompt, settings.max_input_length)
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
        self._custom = [i for i, stage in enumerate(plan.stages) if isinstance(stage, Custom)]

    @classmethod
    def start(cls, model: Model, prompt: Any, settings: Settings) -> Run:
        return cls(*prepare(model, prompt, settings))

    @property
    def prefixes(self) -> tuple[Prefix, ...]:
        """The rows whose logits the next step needs. There are none once the run is over."""
        return tuple(branch.prefix for branch in self.search.live)

    def advance(
        self,
        rows: Sequence[Tensor],
        picks: list[Pick] | None = None,
        effects: Mapping[int, Tensor] | None = None,
        outputs: Mapping[int, Tensor] | None = None,
    ) -> Step:
        """Take one step. A recorder also passes its engine's picks, and stages' outputs by place.

        The step keeps `effects`, which a replay would not give. `outputs` only save work.
        """
        # The step works on a copy of the search, so that an interrupt leaves no half of it.
        search, prefixes, effects = copy(self.search), self.prefixes, effects or {}
        stored, samples = tuple(rows), search.samples
        logits = torch.stack(stored)
        history = self.plan.history(prefixes, logits, samples)
        scores = run_stages(self.plan.stages, logits, history, {**(outputs or {}), **effects})
        if picks is None:
            outcome = self._decide(search, scores)
        else:
            outcome = search.settle(picks, scores[-1], logits)
        held = {i: tuple(scores[i + 1]) for i in {*self._custom, *effects}}
        fields: dict[str, Any] = vars(outcome) | {"texts": MappingProxyType(outcome.texts)}
        step = Step(self.plan, prefixes, samples, stored, MappingProxyType(held), **fields)
        kept = self._observer(step, scores)
        self.search = search
        self.steps += [kept] if kept else []
        return step

    def _decide(self, search: Search, scores: list[Tensor]) -> Outcome:
        logits, final = scores[0], scores[-1]
        try:
            check_scores(self.plan.stages, scores, search.position, search.needs_every_row)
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
            wanted = [prefix for _, prefixes in live for prefix in prefixes]
            rows = iter(model.logits(wanted, passes))
            for run, prefixes in live:
                yield run, run.advance([next(rows) for _ in prefixes])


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
