"""Findings about the settings: they allow one text, do nothing, or were never asked for."""

import math
from dataclasses import replace

import numpy as np

from decodekit.analysis.findings.base import Changes, Evidence, Finding
from decodekit.analysis.replay import replan
from decodekit.checks.wording import listing, percent, plural
from decodekit.config.no_effect import inert_settings
from decodekit.config.options import OPTIONS
from decodekit.config.plan import Plan
from decodekit.config.settings import ARGUMENT, MODEL_CONFIG, PRESET
from decodekit.results.stage_result import total_variation
from decodekit.stages import STAGES
from decodekit.stages.base import Stage
from decodekit.stages.own.custom import Custom

_CERTAIN = 0.99  # the share of seeds that give one text, from which it "never varies"
_VARIED = 0.5  # the share that a suggestion aims to get below
_IMPLAUSIBLE = 1e-3  # for a text this unlikely under the model, `_VARIED` is already too many
_NOTICEABLE = 0.01  # total variation
_BEYOND_ROUNDING = 0.3  # between two logits
_PROBES = 8  # steps that are replayed to find a cause
_USUAL_TOP_K, _USUAL_TOP_P = 50, 0.95


def no_variation(facts: Evidence) -> Finding | None:
    settings, steps = facts.settings, facts.free
    if settings.has_beams or not steps:
        return None
    final = math.prod(facts.summaries[t].prob for t in steps)
    raw = math.prod(facts.summaries[t].raw_prob for t in steps)
    if raw >= _CERTAIN or not final >= (_VARIED if raw < _IMPLAUSIBLE else _CERTAIN):
        return None

    def culprit(plan: Plan) -> Stage | None:
        return _narrowest(facts, plan, max(_VARIED, (raw + _CERTAIN) / 2))

    def gentler(stage: Stage) -> list[Changes]:
        if stage.name == "greedy":
            return [facts.sampling_on()]
        if stage.name == "top_k" and settings.top_k < _USUAL_TOP_K < facts.trace.vocabulary.size:
            return [{"top_k": _USUAL_TOP_K}]
        if stage.name == "top_p" and settings.top_p < _USUAL_TOP_P:
            return [{"top_p": _USUAL_TOP_P}]
        return []

    inert = inert_settings(facts.trace.plan)
    # Whoever passes a setting of sampling wants it.
    alarm = any(
        STAGES.get(n, Stage).sampling_only and settings.origin(n) == ARGUMENT for n in inert
    )
    if settings.sampling:
        stage = culprit(facts.trace.plan)
        if stage is None:
            return None
        single = all(facts.summaries[t].survivors == 1 for t in steps) and all(
            _last_cut(facts, t) is stage for t in steps[:_PROBES]
        )
        effect = "only one token at every step" if single else "other tokens hardly a chance"
        cause = f"Sampling is on, but {facts.cause(stage)} leaves {effect}"
        # A filter that trims a confident model down to its one answer is doing its job.
        narrow = raw < _VARIED or settings.top_k == 1
        by_default = stage.name == "top_k" and settings.origin("top_k") == PRESET
        alarm = alarm or (narrow and not by_default)
    else:
        switch = "temperature" if settings.temperature <= 0 else "do_sample"
        # Greedy search is no surprise, unless it came unasked to someone who set a seed.
        if not alarm and (
            settings.origin(switch) == ARGUMENT or settings.origin("seed") != ARGUMENT
        ):
            return None
        cause = f"Decoding is greedy because of {facts.setting(switch)}"
    seeds = "every seed gives" if final > 0.995 else f"{percent(final)} of seeds give"
    message = (
        f"{cause}, so {seeds} this text. The model alone would give it {percent(raw)} of the time."
    )
    return Finding("no_variation", message, tuple(steps), facts.repair(culprit, gentler), alarm)


def _last_cut(facts: Evidence, t: int) -> Stage | None:
    """The stage after which one token is left."""
    return next((r.stage for r in facts.distribution(t).stages if r.survivors == 1), None)


def _narrowest(facts: Evidence, plan: Plan, enough: float) -> Stage | None:
    """The stage that adds most to the best tokens' probability, unless that is below `enough`."""
    if not plan.settings.sampling:
        return plan.stages[-1]
    gains, chance = [0.0] * len(plan.stages), 1.0
    # The model's least certain steps settle the question soonest.
    steps = sorted(facts.free, key=lambda t: facts.summaries[t].raw_prob)
    for t in steps[:_PROBES] if plan is facts.trace.plan else steps:
        d = facts.distribution(t, plan)
        # A changed plan can be just as sure of another token.
        favourite = d.final.best(1)
        probs = [float(result.probs[favourite].sum()) for result in (d.raw, *d.stages)]
        chance *= probs[-1]
        if not chance >= enough:  # nothing is blamed on an unknown figure
            return None
        for place in range(len(gains)):
            gains[place] += np.nan_to_num(probs[place + 1] - probs[place])
    names = [stage.name for stage in plan.stages]
    if plan.settings.top_k == 1 and "top_k" in names:
        return plan.stages[names.index("top_k")]
    return plan.stages[gains.index(max(gains))] if gains else None


def inert_setting(facts: Evidence) -> Finding | None:
    inert = inert_settings(facts.trace.plan)
    if not inert:
        return None
    sentences = []
    for reason in dict.fromkeys(inert.values()):
        names = [facts.setting(name) for name in inert if inert[name] == reason]
        sentences.append(
            f"{listing(names)} {'has' if len(names) == 1 else 'have'} no effect: {reason}."
        )
    alarm = any(facts.settings.origin(name) == ARGUMENT for name in inert)
    changes: Changes = {}
    while inert:  # dropping one setting can leave another, which needs it, with no effect
        changes |= {name: OPTIONS[name].default for name in inert}
        if "max_length" in changes:  # changing it alone would drop the limit that does act
            changes["max_new_tokens"] = facts.settings.max_new_tokens
        inert = {
            name: reason
            for name, reason in inert_settings(replan(facts.trace, changes)).items()
            if name not in changes
        }
    return Finding("inert_setting", " ".join(sentences), (), changes, alarm)


def ignored_setting(facts: Evidence) -> Finding | None:
    """A token of a text or a reply that its stated settings rule out, by more than rounding."""
    if not facts.trace.is_secondhand or not facts.trace.stages:
        return None
    cuts = {t: facts.summaries[t].removed_by for t in facts.free}
    steps = [t for t, name in cuts.items() if name in OPTIONS or name == "greedy"]
    if not (steps := [t for t in steps if _is_well_outside(facts, t)]):
        return None
    t, name = steps[0], cuts[steps[0]] or ""
    rule = (
        "greedy search" if name == "greedy" or not facts.settings.sampling else facts.setting(name)
    )
    other = ", or another model or prompt wrote it" * (facts.trace.logits_from != "reply")
    more = f", like {plural(len(steps) - 1, 'other token')}" if len(steps) > 1 else ""
    message = (
        f"{rule} rules out {facts.token(facts.ids[t])} at step {t}, yet it is in the text{more}. "
        f"The engine ran with other settings{other}."
    )
    return Finding("ignored_setting", message, tuple(steps), {})


def _is_well_outside(facts: Evidence, t: int) -> bool:
    d, token_id = facts.distribution(t), facts.ids[t]
    before, kept = d.unfiltered.row, d.final.row.ids[d.final.row.values.cpu() > -math.inf]
    weakest = min((before.score(i) for i in kept.tolist()[:4096]), default=math.nan)
    return before.score(token_id) < weakest - _BEYOND_ROUNDING


def hidden_default(facts: Evidence) -> Finding | None:
    settings, plan = facts.settings, facts.trace.plan
    hidden = [
        stage
        for stage in plan.stages
        if stage.name in OPTIONS
        and not isinstance(stage, Custom)
        and settings.origin(stage.name) in (PRESET, MODEL_CONFIG)
        and (settings.sampling or not stage.sampling_only)
    ]
    if not hidden or not facts.free:
        return None
    without = replace(plan, stages=tuple(stage for stage in plan.stages if stage not in hidden))
    # Filters show most where the model is unsure, and penalties where a favourite lost.
    probes = {facts.free[0], facts.free[-1]} | {
        max(facts.free, key=lambda t: getattr(facts.summaries[t], measure) or 0)
        for measure in ("removed_mass", "entropy", "rank")
    }
    changes = {stage.name: OPTIONS[stage.name].default for stage in hidden}
    sources = {
        PRESET: f"The defaults of {settings.preset} add",
        MODEL_CONFIG: "The model's config adds",
    }
    start = " ".join(
        f"{source} {listing(names)}."
        for origin, source in sources.items()
        if (
            names := [facts.assignment(name) for name in changes if settings.origin(name) == origin]
        )
    )
    try:
        shifts = [
            (total_variation(facts.distribution(t).final, facts.distribution(t, without).final), t)
            for t in probes
        ]
        shift, t = max((round(shift, 4), t) for shift, t in shifts if not math.isnan(shift))
    except ValueError:  # a recorded stage cannot run on other input, or no shift is known
        return Finding("hidden_default", start, (), changes, False)
    if shift < _NOTICEABLE:
        return None
    message = f"{start} That moves {percent(shift)} of the probability at step {t}."
    return Finding("hidden_default", message, (t,), changes, False)
