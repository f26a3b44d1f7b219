"""The other side of a comparison: its plan, and its logits along the first side's tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

from decodekit.analysis.replay import places, plan_for
from decodekit.config.plan import Plan
from decodekit.config.settings import MODEL_CONFIG, Settings
from decodekit.loop import prepare, sufficient_row
from decodekit.models.base import Model
from decodekit.models.identity import Identity
from decodekit.results.mismatch import rounding
from decodekit.results.row import Row
from decodekit.results.trace_data import TraceData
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
        return sufficient_row(self.usable_model, self.plan, prefix, row)


def _maker(trace: TraceData) -> Model | None:
    """The model that comes with a logged reply only spells it."""
    return None if trace.logits_from == "reply" else trace.model


def _side_of(trace: Trace, plan: Plan, shares_logits: bool) -> OtherSide:
    facts = trace.prompt, trace.model_name, trace.identity, trace.logits_from
    return OtherSide(plan, *facts, _maker(trace), shares_logits, source=trace)


def other_side(a: Trace, b: Any) -> OtherSide:
    if isinstance(b, Trace):
        _check_vocabulary(a, b.vocabulary, b.model_name, b.has_vocabulary)
        plan = replace(b.plan, settings=_with_noise_of(a, b.settings))
        side = replace(_side_of(b, plan, _same_logits(a, b)), trace=b)
        if a.prompt.ids and b.prompt.ids and Prefix.root(a.prompt) != Prefix.root(b.prompt):
            side.notes.append("The prompts differ. Each side reads a's tokens after its own.")
        if b.settings.sampling and b.settings.seed != a.settings.seed:
            side.notes.append("b's picks are drawn with a's seed, so they are not b's own text.")
    elif isinstance(b, Model):
        _check_vocabulary(a, b.vocabulary, b.name)
        if not a.prompt.ids:
            raise ValueError("a's prompt is unknown. Give from_response the request and the model.")
        identity, origin = b.cache.refresh(), "model" if b.served_name is None else "server"
        same = b is _maker(a) and not a.model_mismatch()
        side = OtherSide(*prepare(b, a.prompt, a.settings), b.name, identity, origin, b, same)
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
    return side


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


def _check_vocabulary(a: TraceData, other: Vocabulary, name: str, is_real: bool = True) -> None:
    own, unnamed = a.vocabulary, Vocabulary(a.vocabulary.size)
    start = f"{a.model_name} and {name} cannot be compared, because their vocabularies differ"
    logged = not (a.has_vocabulary and is_real)
    hint = " Pass the model to from_response, so that a reply has its ids." * logged
    if own.size != other.size:
        raise ValueError(f"{start}: {own.size:,} tokens against {other.size:,}.{hint}")
    rows = (row for step in a.steps for row in step.stored if a.logits_from == "reply")
    listed = [i for row in rows for i in row.ids.tolist()]
    for i in dict.fromkeys(a.prompt_ids + a.token_ids + listed):
        pieces = {own.piece(i), other.piece(i)} - {unnamed.piece(i), b""}
        if len(pieces) > 1:
            raise ValueError(
                f"{start}: id {i} is “{own.label(i)}” against “{other.label(i)}”.{hint}"
            )


def _same_logits(a: TraceData, b: TraceData) -> bool:
    if Prefix.root(a.prompt) != Prefix.root(b.prompt) or "reply" in (a.logits_from, b.logits_from):
        return False
    if a.model and b.model and not (a.model is b.model and a.identity.matches(b.identity)):
        return False
    if len({a.identity.weights, b.identity.weights} - {None}) > 1:
        return False
    if a.model_name != b.model_name or not (a.steps and b.steps):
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
            yield logits, effects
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
