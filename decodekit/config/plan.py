"""Fit settings to a model and a prompt, and compile them to an ordered tuple of stages."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from torch import Tensor

from decodekit.checks import limits
from decodekit.checks.values import token_ids, unknown
from decodekit.config.options import OPTIONS, check_setting_ids
from decodekit.config.settings import IMPORTED, MODEL_CONFIG, RANDOM, UNKNOWN, Settings
from decodekit.draw.noise import new_seed
from decodekit.stages import STAGES
from decodekit.stages.base import History, Stage
from decodekit.stages.temperature import Greedy
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import Vocabulary


@dataclass(frozen=True)
class Plan:
    """Everything that decides a run, apart from the logits."""

    settings: Settings
    vocabulary: Vocabulary
    stages: tuple[Stage, ...]
    max_steps: int
    limit_reason: str  # why a sequence that reaches `max_steps` ends

    @property
    def seed(self) -> int:
        assert self.settings.seed is not None  # `inherit` picks one
        return self.settings.seed

    def history(
        self, prefixes: tuple[Prefix, ...], logits: Tensor, samples: tuple[int, ...] = (0,)
    ) -> History:
        """What the stages may know of the rows of `logits`."""
        return History(prefixes, samples, self.seed, logits.device)

    def forced_at(self, position: int) -> int | None:
        """The token that every sequence must take at this step, whatever the stages say."""
        forced = self.settings.forced_token_ids
        return forced[position] if position < len(forced) else None


def inherit(settings: Settings, generation_config: Mapping[str, Any]) -> Settings:
    """Fill in what comes from outside the call: the model's config and, if needed, a seed."""
    names = settings.engine.from_config(checkpoint="transformers_version" in generation_config)
    values = {
        name: (generation_config[name], MODEL_CONFIG)
        for name in names
        if generation_config.get(name) is not None
    }
    values |= {n: p for n, p in settings.inherited.items() if p[1] not in (MODEL_CONFIG, UNKNOWN)}
    if settings.origin("eos_token_id") == IMPORTED:  # a request's stop ids add to the model's
        eos = generation_config.get("eos_token_id")
        own = token_ids("eos_token_id", () if eos is None else eos)
        values["eos_token_id"] = tuple(dict.fromkeys(own + settings.eos_token_id)), IMPORTED
    if settings.seed is None:
        values["seed"] = (new_seed(), RANDOM)
    return settings.inherit(values)


def make_plan(
    settings: Settings, vocabulary: Vocabulary, prompt_length: int, context: int | None = None
) -> Plan:
    wanted = wanted_steps(settings, prompt_length)
    room = wanted if context is None else context - prompt_length + 1
    steps = min(wanted, room)
    _check(settings, vocabulary.size, wanted, steps)
    stages = _stages(settings, vocabulary, last_step=wanted - 1)
    return Plan(settings, vocabulary, stages, steps, "length" if wanted <= room else "context")


def stage_order(settings: Settings) -> tuple[str, ...]:
    """The engine's order for this kind of search, before any reordering."""
    engine = settings.engine
    if settings.ranks_beams:
        return engine.beam_order
    return engine.mirostat_order if settings.mirostat and engine.mirostat_order else engine.order


def switched_on(settings: Settings, name: str) -> bool:
    """Whether a setting differs from the value at which it does nothing."""
    value = getattr(settings, name)
    return bool(value != OPTIONS[name].default and not (OPTIONS[name].off_at_zero and value <= 0))


def waits(settings: Settings, name: str) -> bool:
    """Whether a setting only tunes others, all of which are off."""
    needs = OPTIONS[name].needs
    if needs == ("eos_token_id",):  # a model may still bring one
        return False
    return bool(needs) and not any(switched_on(settings, other) for other in needs)


def wanted_steps(settings: Settings, prompt_length: int) -> int:
    """The length limit in effect, whichever setting it comes from."""
    total, new, given = settings.max_length, settings.max_new_tokens, settings.given
    total_wins = "max_length" in given and "max_new_tokens" not in given
    # A limit that nobody chose does not cut off tokens that somebody forced.
    is_chosen = given.get("max_length") or given.get("max_new_tokens")
    least = 0 if is_chosen else len(settings.forced_token_ids)
    if total is None or (new is not None and not total_wins):
        return max(new or settings.engine.new_tokens, least)
    if total <= prompt_length:
        raise ValueError(
            f"max_length is {total} ({settings.origin('max_length')}) and counts the prompt, which "
            f"has {prompt_length} tokens. Raise it, or set max_new_tokens."
        )
    return max(total - prompt_length, least)


def _check(settings: Settings, vocab_size: int, wanted: int, steps: int) -> None:
    beams, returned = settings.num_beams, settings.num_return_sequences
    if beams > vocab_size:
        raise ValueError(f"num_beams is {beams}, but there are only {vocab_size} tokens.")
    if 1 < beams < returned:
        raise ValueError(f"num_return_sequences ({returned}) cannot exceed num_beams ({beams}).")
    if not settings.has_beams and returned > 1 and not settings.sampling:
        raise ValueError(
            f"num_return_sequences is {returned}, but greedy search (do_sample=False or "
            "temperature=0) has one outcome. Sample, or raise num_beams."
        )
    if settings.stochastic_beams and not settings.sampling:
        raise ValueError(
            "stochastic_beams samples, which do_sample=False or temperature=0 forbids."
        )
    if settings.json_schema and settings.regex:
        raise ValueError("json_schema and regex each describe the whole text. Give only one.")
    if settings.mirostat and settings.has_beams:
        raise ValueError("mirostat steers one sequence, so it cannot be used with num_beams.")
    if settings.min_new_tokens > wanted:
        raise ValueError(
            f"min_new_tokens ({settings.min_new_tokens}) exceeds max_new_tokens ({wanted})."
        )
    rows = settings.max_rows
    limits.check("The number of steps", steps, limits.STEPS)
    limits.check("Samples or beams × vocabulary size", rows * vocab_size, limits.STEP_LOGITS)
    limits.check("Samples or beams × max_new_tokens", rows * steps, limits.RUN_TOKENS)
    check_setting_ids(settings.effective(), vocab_size)


def _stages(settings: Settings, vocabulary: Vocabulary, last_step: int) -> tuple[Stage, ...]:
    filtering = settings.sampling or settings.engine.filters_when_greedy
    facts = {name: getattr(settings, name) for name in OPTIONS}
    facts |= {"last_step": last_step, "min_keep": _min_keep(settings), "vocabulary": vocabulary}
    if settings.dry_multiplier:
        found = map(vocabulary.containing, settings.dry_sequence_breakers)
        facts["breaker_ids"] = frozenset().union(*found)

    stages: list[Stage] = []
    order = stage_order(settings)
    # Constraints come first under every preset, so that filters choose among what they allow.
    first = order[:1] == ("log_softmax",)
    for name in dict.fromkeys((*order[:first], "json_schema", "regex", *order[first:])):
        if name == "stages":
            stages += map(replace, settings.stages)  # a copy has none of another run's states
            continue
        if name == "min_length" and settings.min_new_tokens:
            continue  # as in transformers, the count of new tokens wins
        kind = STAGES[name]
        if (name in OPTIONS and not switched_on(settings, name)) or (
            kind.sampling_only and not filtering
        ):
            continue
        arguments = {f.name: facts[f.name] for f in fields(kind) if facts.get(f.name) is not None}
        for option, value in settings.engine.options.get(name, {}).items():
            arguments[option] = value(settings) if callable(value) else value
        stages.append(kind(**arguments))
    stages = _reorder(stages, settings.order)
    if not settings.has_beams and not settings.sampling:
        stages.append(Greedy())
    return tuple(stages)


def _min_keep(settings: Settings) -> int:
    # A beam needs a token to continue with even when every EOS id survives.
    return max(settings.min_keep, 1 + settings.ranks_beams * max(len(settings.eos_token_id), 1))


def _reorder(stages: list[Stage], order: tuple[str, ...]) -> list[Stage]:
    """The named stages trade places; the others stay where they are."""
    known = {*STAGES, *(stage.name for stage in stages)}
    for name in order:
        if name not in known:
            raise unknown("stage in order:", name, known)
    named = [stage for stage in stages if stage.name in order]
    moved = iter(sorted(named, key=lambda stage: order.index(stage.name)))
    return [next(moved) if stage.name in order else stage for stage in stages]
