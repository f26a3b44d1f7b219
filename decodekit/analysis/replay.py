"""Run other settings over the logits that a trace recorded."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from decodekit.config.plan import Plan, inherit, make_plan
from decodekit.config.settings import Settings
from decodekit.loop import Run
from decodekit.results.distributions import Distribution, check_scores
from decodekit.results.step import Step
from decodekit.results.trace_data import TraceData
from decodekit.search.base import Branch, Pick, Search, Weight
from decodekit.search.beams import BeamSearch
from decodekit.search.partial import Undecided, highest
from decodekit.search.sampling import draw
from decodekit.search.scores import token_weight
from decodekit.stages.base import REMOVED
from decodekit.stages.filters import Xtc
from decodekit.stages.own.custom import Custom
from decodekit.tokens.prefix import Prefix, Prompt

Place = tuple[Step, int]  # a step, and one of its rows


def replan(trace: TraceData, changes: Mapping[str, Any]) -> Plan:
    """The plan that `rerun(**changes)` would follow."""
    return plan_for(trace, Settings.merge(trace.settings, changes))


def plan_for(trace: TraceData, settings: Settings) -> Plan:
    if trace.model:
        settings = inherit(settings, trace.model.generation_config)
    return make_plan(settings, trace.vocabulary, len(trace.prompt.ids), context_of(trace))


def context_of(trace: TraceData) -> int | None:
    """The model's context length. Without the model it is known only if the run met it."""
    if trace.plan.limit_reason == "context":
        return len(trace.prompt.ids) + trace.plan.max_steps - 1
    return trace.model.context_length if trace.model else None


def places(trace: TraceData) -> dict[Prefix, Place]:
    """The step and row that hold the logits after each prefix."""
    return {p: (step, row) for step in trace.steps for row, p in enumerate(step.prefixes)}


def is_finished(trace: TraceData) -> bool:
    return trace.sequences[0].is_finished


def is_foreign_draw(trace: TraceData) -> bool:
    """Whether the tokens came from another engine's random numbers."""
    return trace.engine != "decodekit" and trace.settings.sampling and trace.settings.top_k != 1


def replay(trace: TraceData, plan: Plan) -> Search | None:
    """The search under another plan, or None if it asks for logits that were not recorded."""
    known = places(trace)
    if not plan.settings.has_beams:  # samples do not affect each other
        plan = replace(plan, settings=plan.settings.replace(num_return_sequences=1))
    run = Run(plan, trace.prompt, observer=lambda step, scores: None)
    while (prefixes := run.prefixes) and (
        is_finished(trace) or prefixes[0].position < len(trace.steps)
    ):
        if not all(prefix in known for prefix in prefixes):
            return None
        found = [known[prefix] for prefix in prefixes]
        if found[0][0].approximate and trace.logits_from == "model":
            return None
        held = [step.effects_under(plan, row) for step, row in found]
        # Another engine's scores for a built-in stage are not what running it again would give.
        custom = (place for place in held[0] if plan.stages[place].keeps_effect)
        effects = {place: [row[place] for row in held] for place in custom}
        try:
            run.advance([step.stored[row] for step, row in found], effects=effects)
        except Undecided:
            return None
    return run.search


def _rerank(trace: TraceData, plan: Plan) -> Search | None:
    """`replay` for a beam search that differs only in how finished beams are scored."""
    search = BeamSearch(plan, trace.prompt)
    for step in trace.steps:
        if step.line is None:  # no beam had a token left
            search.live = []
        elif search.live:
            weights = [Weight(c.prefix.raw_logprob, c.logprob, c.sum) for c in step.candidates]
            search.settle([Pick(c.parent, c.token_id) for c in step.candidates], weights)
    return None if search.live and is_finished(trace) else search


def choices(plan: Plan) -> tuple[Any, ...]:
    """Every number that decides a step's candidates. The length penalty only ranks them later."""
    settings = plan.settings
    random = settings.sampling or any(isinstance(stage, Xtc | Custom) for stage in plan.stages)
    seed = plan.seed if random else None
    return plan.stages, plan.max_steps, settings.num_beams, seed


def _only_reranks(trace: TraceData, plan: Plan) -> bool:
    ranked = plan.settings.ranks_beams
    return ranked and trace.engine == "decodekit" and choices(plan) == choices(trace.plan)


def same_text(trace: TraceData, plan: Plan) -> bool:
    """Whether the record shows that this plan gives the same first text."""
    try:
        search = (_rerank if _only_reranks(trace, plan) else replay)(trace, plan)
    except ValueError:
        if any(isinstance(stage, Custom) and not stage.function for stage in plan.stages):
            raise
        return False  # generating would fail too, with no token left
    if search is None:
        return False
    best = search.sequences()[0]
    # A loaded vocabulary can spell the same tokens with another leading space.
    return best.text == trace.text or best.token_ids == trace.token_ids


def checked(d: Distribution, step: int) -> Distribution:
    """Refuse NaN and +inf as a run would. Leaving no token is not an error here."""
    if not all(r.row.values.max() < torch.inf for r in (d.raw, d.final) if r.row.entries):
        stages = [result.stage for result in d.stages if result.stage]
        check_scores(stages, [result.row.scores(0.0)[None] for result in (d.raw, *d.stages)], step)
    return d


def pick(plan: Plan, position: int, scores: Tensor) -> int | None:
    """The first sample's token, from final scores [vocabulary]. None if no token is left."""
    if (forced := plan.forced_at(position)) is not None:
        return forced
    if not scores.max() > REMOVED:
        return None
    if not plan.settings.sampling:
        return int(scores.argmax())
    return draw(scores[None], plan.seed, (0,), position)[0]


def known_pick(plan: Plan, position: int, d: Distribution) -> tuple[int | None, bool]:
    """`pick`, and whether it is known: it must win even if unknown scores are at their bounds."""
    token_id = pick(plan, position, highest([d.final])[0])
    is_free = plan.forced_at(position) is None
    if token_id is not None and is_free and math.isnan(d.final.row.score(token_id)):
        return None, False
    return token_id, True


def extended(prefix: Prefix, token_id: int, d: Distribution) -> Prefix:
    """The prefix after a token, with the running sum that the loop keeps and Mirostat reads."""
    return prefix.extend(token_id, total=token_weight(prefix.total, d, token_id).total)


def walk(plan: Plan, ids: list[int]) -> Iterator[Branch]:
    """The branch after each of these tokens, up to the one with which the plan ends it."""
    branch = Branch.start(plan, Prompt(()))
    for token_id in ids:
        yield (branch := branch.extend(plan, Pick(0, token_id), Weight(0, 0, 0)))
        if branch.finish_reason:
            return


def ending(plan: Plan, ids: list[int]) -> tuple[int, str] | None:
    """If the plan ends a run before the last of these tokens: its length, and which setting."""
    for branch in walk(plan, ids[:-1]):
        if reason := branch.finish_reason:
            count = branch.prefix.position
            limit = "max_new_tokens" if plan.settings.max_new_tokens == count else "max_length"
            return count, {"eos": "eos_token_id", "stop": "stop_strings"}.get(reason, limit)
    return None
