"""The other side of a comparison: its plan, and its logits along the first side's tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

from decodekit.analysis.replay import places, plan_for
from decodekit.analysis.vocabularies import resized, size_difference, vocabulary_difference
from decodekit.config.options import check_setting_ids
from decodekit.config.plan import Plan
from decodekit.config.settings import MODEL_CONFIG, Settings
from decodekit.loop import prepare, sufficient_row
from decodekit.models.base import Model
from decodekit.models.identity import Identity
from decodekit.results.mismatch import rounding
from decodekit.results.row import Row
from decodekit.results.trace_data import TraceData
from decodekit.stages.constraints import Constraint
from decodekit.stages.own.custom import Custom
from decodekit.tokens.prefix import Prefix, Prompt
from decodekit.tokens.vocabulary import Vocabulary
from decodekit.trace import Trace


@dataclass
class OtherSide:
    plan: Plan
    prompt: Prompt
    name: str
    identity: Identity
    logits_from: str  # as on a trace
    model: Model | None
    size: int  # of b's own rows, which `rows_along` and `plan` fit to a's size
    shares_logits: bool  # whether a's logits are b's too
    trace: Trace | None = None
    source: Trace | None = None  # the trace that `model` came with
    notes: list[str] = field(default_factory=list)

    @cached_property
    def usable_model(self) -> Model | None:
        """The model, unless it is no longer the one that made its trace."""
        return None if self.model and self.source and self.source.model_mismatch() else self.model

    def completed(self, prefix: Prefix, row: Row) -> Row:
        """A server's row, with more entries if this side's plan needs them."""
        if self.logits_from != "server" or self.plan.settings.has_beams or not self.usable_model:
            return row
        if self.size != row.size:  # the server's answer would not fit the plan
            return row
        return sufficient_row(self.usable_model, self.plan, prefix, row)


def _source_model(trace: TraceData) -> Model | None:
    """The model that computed the logits. That of a logged reply only lends its tokenizer."""
    return None if trace.logits_from == "reply" else trace.model


def _side_of(trace: Trace, plan: Plan, shares_logits: bool) -> OtherSide:
    facts = trace.prompt, trace.model_name, trace.identity, trace.logits_from
    return OtherSide(
        plan, *facts, _source_model(trace), trace.vocabulary.size, shares_logits, source=trace
    )


def other_side(a: Trace, b: Any) -> OtherSide:
    if isinstance(b, Trace):
        _check_vocabulary(a, b, b.model_name)
        plan = replace(b.plan, settings=_with_noise_of(a, b.settings))
        side = replace(_side_of(b, plan, _same_logits(a, b)), trace=b)
        if a.prompt.ids and b.prompt.ids and Prefix.root(a.prompt) != Prefix.root(b.prompt):
            side.notes.append("The prompts differ. Each side reads a's tokens after its own.")
        if b.settings.sampling and b.settings.seed != a.settings.seed:
            side.notes.append("b's picks are drawn with a's seed, so they are not b's own text.")
    elif isinstance(b, Model):
        _check_vocabulary(a, b, b.name)
        if not a.prompt.ids:
            raise ValueError("a's prompt is unknown. Give from_response the request and the model.")
        identity, origin = b.cache.refresh(), "model" if b.served_name is None else "server"
        same = b is _source_model(a) and not a.model_mismatch()
        plan, prompt = prepare(b, a.prompt, a.settings)
        side = OtherSide(plan, prompt, b.name, identity, origin, b, b.vocab_size, same)
    elif isinstance(b, Settings | Mapping | str):
        notes: list[str] = []
        plan = plan_for(a, _settings(a, b, notes))
        side = replace(_side_of(a, plan, True), notes=notes)
        if plan.settings.max_input_length != a.settings.max_input_length:
            notes.append("Both sides read a's prompt, whatever b's max_input_length.")
        inherits = plan.settings.engine.reads_model_config
        if inherits and not a.model and plan.settings.preset != a.settings.preset:
            notes.append("Without the model, b lacks what it would take from the model's config.")
    else:
        raise ValueError(
            "Compare a trace with a Trace, Settings, a dict of changes, a preset's name or a "
            f"model, not {type(b).__name__}."
        )
    if side.size != a.vocabulary.size:
        side.plan = _with_vocabulary(side.plan, a.vocabulary)
        side.notes.append("The models pad their logits to different sizes. b's padding is ignored.")
    return side


def _with_vocabulary(plan: Plan, vocabulary: Vocabulary) -> Plan:
    """The plan for rows that are padded to another size."""
    check_setting_ids(plan.settings.effective(), vocabulary.size)
    stages = tuple(
        replace(stage, vocabulary=vocabulary) if isinstance(stage, Constraint) else stage
        for stage in plan.stages
    )
    return replace(plan, vocabulary=vocabulary, stages=stages)


def _settings(a: TraceData, b: Settings | Mapping[str, Any] | str, notes: list[str]) -> Settings:
    own = a.settings
    if isinstance(b, Settings):
        settings = _with_noise_of(a, b)
        if not a.model and own.origin("eos_token_id") == MODEL_CONFIG:
            eos = {"eos_token_id": own.inherited["eos_token_id"]}
            settings = settings.inherit({**settings.inherited, **eos})
    else:
        changes = {"preset": b} if isinstance(b, str) else {str(k): v for k, v in b.items()}
        preset = changes.get("preset", own.preset)
        if preset == own.preset:
            return own.replace(**changes)
        engine = Settings(preset).engine
        if lacking := [name for name in own.given if not engine.has(name)]:
            notes.append(f"The {preset} preset has no {', '.join(lacking)}, so b goes without.")
        settings = own.replace(**dict.fromkeys(lacking) | changes)
    if any(settings.given.get(name) for name in ("max_new_tokens", "max_length")):
        return settings
    return settings.replace(max_new_tokens=max(a.plan.max_steps, settings.min_new_tokens))


def _with_noise_of(a: TraceData, settings: Settings) -> Settings:
    return settings if settings.seed == a.settings.seed else settings.replace(seed=a.settings.seed)


def _check_vocabulary(a: Trace, b: Trace | Model, name: str) -> None:
    own, other = a.vocabulary, b.vocabulary
    rows = (row for step in a.steps for row in step.stored if a.logits_from == "reply")
    ids = a.prompt_ids + a.token_ids + [i for row in rows for i in row.ids.tolist()]
    if isinstance(b, Trace):
        ids += [i for i in b.prompt_ids + b.token_ids if i >= own.size]
    # A reply that was read without a model has made-up ids, so no part of it is padding.
    lacks_ids = not all(side.has_vocabulary for side in (a, b) if isinstance(side, Trace))
    difference = size_difference(own, other) if lacks_ids else None
    if difference := difference or vocabulary_difference(own, other, dict.fromkeys(ids)):
        hint = " Pass the model to from_response, so that a reply has its ids." * lacks_ids
        raise ValueError(
            f"{a.model_name} and {name} cannot be compared, because their vocabularies differ: "
            f"{difference}.{hint}"
        )


def _same_logits(a: TraceData, b: TraceData) -> bool:
    if Prefix.root(a.prompt) != Prefix.root(b.prompt) or "reply" in (a.logits_from, b.logits_from):
        return False
    if a.model and b.model and not (a.model is b.model and a.identity.matches(b.identity)):
        return False
    if len({a.identity.weights, b.identity.weights} - {None}) > 1:
        return False
    if a.model_name != b.model_name or a.vocabulary.size != b.vocabulary.size:
        return False
    if not (a.steps and b.steps):
        return False
    # A saved trace has only part of its model's identity, so the first logits must agree too.
    own, other = (trace.steps[0].stored[0].scores().cpu() for trace in (a, b))
    return not ((own - other).abs() > rounding(0.0)).any()


def rows_along(a: TraceData, side: OtherSide) -> Iterator[tuple[Row, dict[int, Row]]]:
    """At each of a's steps, b's logits and the recorded effects that hold for them."""
    known = places(a) if side.shares_logits else {}
    known |= places(side.trace) if side.trace else {}
    root, computed, why = Prefix.root(side.prompt), None, None
    path = [root, *root.extend_by(a.token_ids).path()]
    recorded = [s for s in side.plan.stages if isinstance(s, Custom) and not s.function]
    for t, prefix in enumerate(path[:-1]):
        logits: Row | None
        if prefix in known and computed is None:
            step, row = known[prefix]
            logits, effects = step.stored[row], step.effects_under(side.plan, row)
        else:
            if computed is None:
                computed, why = _computed(side, path, t)
            logits, effects = next(computed, None), {}
        lacking = (s for s in recorded if side.plan.stages.index(s) not in effects)
        if logits is not None and side.trace and (stage := next(lacking, None)):
            why = f"b's stage {stage.name!r} is known only by its record"
        elif logits is not None:
            size = a.vocabulary.size
            yield resized(logits, size), {at: resized(row, size) for at, row in effects.items()}
            continue
        side.notes.append(f"Only {t} of {len(path) - 1} steps are compared: {why}.")
        return


def _computed(side: OtherSide, path: list[Prefix], start: int) -> tuple[Iterator[Row], str]:
    """The logits from b's model, and why they may end too soon."""
    if not side.model:
        return iter(()), "b has no model, and its record holds no logits for a's later tokens"
    if side.trace and not side.usable_model:
        return iter(()), "b's model is not the one that made its trace"
    context = side.model.context_length
    last = path[: None if context is None else context - path[0].length + 2][-1]
    return islice(side.model.cache.rows_along(last), start, None), "b's context is full"
