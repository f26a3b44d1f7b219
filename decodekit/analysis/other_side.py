"""The other side of a comparison: its plan, and its logits along the first side's tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from decodekit.analysis.replay import places, plan_for
from decodekit.config.plan import Plan
from decodekit.config.settings import MODEL_CONFIG, Settings
from decodekit.loop import Run
from decodekit.models.base import Model
from decodekit.results.trace_data import TraceData
from decodekit.stages.base import Custom
from decodekit.tokens.prefix import Prefix, Prompt
from decodekit.tokens.vocabulary import Vocabulary

_FLOAT_NOISE = 1e-3  # between the logits of one model, batched differently


@dataclass
class OtherSide:
    plan: Plan
    prompt: Prompt
    name: str
    model: Model | None
    shares_logits: bool  # whether a's logits are b's too
    trace: TraceData | None = None
    notes: list[str] = field(default_factory=list)
    # At each step: the logits [1, vocabulary], and the recorded effects that hold for them.
    rows: list[tuple[Tensor, dict[int, Tensor]]] = field(default_factory=list)


def other_side(a: TraceData, b: Any) -> OtherSide:
    if isinstance(b, TraceData):
        _check_vocabulary(a, b.vocabulary, b.model_name)
        plan = replace(b.plan, settings=_with_noise_of(a, b.settings))
        side = OtherSide(plan, b.prompt, b.model_name, b.model, _same_logits(a, b), b)
        if Prefix.root(a.prompt) != Prefix.root(b.prompt):
            side.notes.append("The prompts differ. Each side reads a's tokens after its own.")
        if b.settings.sampling and b.settings.seed != a.settings.seed:
            side.notes.append("b's picks are drawn with a's seed, so they are not b's own text.")
    elif isinstance(b, Model):
        _check_vocabulary(a, b.vocabulary, b.name)
        run = Run.start(b, a.prompt, a.settings)
        side = OtherSide(run.plan, run.prompt, b.name, b, b is a.model)
    elif isinstance(b, Settings | Mapping | str):
        notes: list[str] = []
        plan = plan_for(a, _settings(a, b, notes))
        side = OtherSide(plan, a.prompt, a.model_name, a.model, True, notes=notes)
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
    _gather(a, side)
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


def _check_vocabulary(a: TraceData, other: Vocabulary, name: str) -> None:
    own, unnamed = a.vocabulary, Vocabulary(a.vocabulary.size)
    start = f"{a.model_name} and {name} cannot be compared, because their vocabularies differ"
    if own.size != other.size:
        raise ValueError(f"{start}: {own.size:,} tokens against {other.size:,}.")
    for i in dict.fromkeys(a.prompt_ids + a.token_ids):
        pieces = {own.piece(i), other.piece(i)} - {unnamed.piece(i)}
        if len(pieces) > 1:
            raise ValueError(f"{start}: id {i} is “{own.label(i)}” against “{other.label(i)}”.")


def _same_logits(a: TraceData, b: TraceData) -> bool:
    if Prefix.root(a.prompt) != Prefix.root(b.prompt):
        return False
    if a.model and b.model:
        return a.model is b.model
    if a.model_name != b.model_name or not (a.steps and b.steps):
        return False
    # One name can stand for two precisions, so the first step's logits must agree too.
    own, other = (trace.steps[0].stored.dense(0).cpu() for trace in (a, b))
    return torch.allclose(own, other, rtol=0, atol=_FLOAT_NOISE)


def _gather(a: TraceData, side: OtherSide) -> None:
    ids, plan = a.token_ids, side.plan
    known = places(a) if side.shares_logits else {}
    known |= places(side.trace) if side.trace else {}
    root = Prefix.root(side.prompt)
    path = [root, *root.extend_by(ids).path()]
    found = [known[prefix] for prefix in path[:-1] if prefix in known]
    rows = [(step.stored.dense(row), step.effects_under(plan, row)) for step, row in found]
    why = "b has no model, and its record holds no logits for a's later tokens"
    if len(rows) < len(ids) and side.model:
        context = side.model.context_length
        room = len(ids) if context is None else min(len(ids), context - root.length + 1)
        rows += [(row[None], {}) for row in side.model.logits_along(path[room])[len(rows) :]]
        why = "b's context is full"
    for place, stage in enumerate(plan.stages):
        if side.trace and isinstance(stage, Custom) and stage.function is None:
            count = next((t for t, (_, held) in enumerate(rows) if place not in held), len(rows))
            if count < len(rows):
                rows, why = rows[:count], f"b's stage {stage.name!r} is known only by its record"
    if len(rows) < len(ids):
        side.notes.append(f"Only {len(rows)} of {len(ids)} steps are compared: {why}.")
    if a.approximate_steps or any(step.approximate for step, _ in found):
        side.notes.append("Some steps are approximate: only their top logits were kept.")
    device = a.steps[0].stored.dense(0).device if a.steps else None
    side.rows = [
        (logits.to(device), {place: scores.to(device) for place, scores in held.items()})
        for logits, held in rows
    ]
