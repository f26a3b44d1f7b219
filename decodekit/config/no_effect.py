"""Find settings that cannot have any effect."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from decodekit.checks.wording import warn
from decodekit.config.options import OPTIONS
from decodekit.config.plan import Plan, switched_on
from decodekit.config.settings import ARGUMENT, IMPORTED, PRESET, Settings
from decodekit.stages import STAGES
from decodekit.stages.bans import BadWords
from decodekit.stages.filters import TopK

# Keys of generation_config.json that change transformers' output and have no stage here.
NOT_MODELLED = {  # key -> the value at which it does nothing
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "renormalize_logits": False,
    "sequence_bias": None,
    "watermarking_config": None,
}


class InertSettingWarning(UserWarning):
    """A setting was given that cannot change the result."""


def inert_settings(plan: Plan) -> dict[str, str]:
    """Setting -> why it does nothing. A preset's own defaults are not the user's concern."""
    settings = plan.settings
    chosen = (
        name
        for name, value in settings.effective().items()
        if settings.origin(name) not in (PRESET, IMPORTED)
        and switched_on(settings, name)
        and value != settings.engine.defaults.get(name)
    )
    return {name: reason for name in chosen if (reason := _reason(plan, name))}


def warn_inert(plan: Plan, among: Container[str] = OPTIONS) -> None:
    for name, reason in inert_settings(plan).items():
        if name in among and plan.settings.origin(name) == ARGUMENT:
            warn(f"{name} has no effect: {reason}.", InertSettingWarning)


def warn_unmodelled(runs: Iterable[Settings], config: Mapping[str, Any]) -> None:
    """Once for each key of a model's config that any of the runs would have to follow."""
    if any(run.engine.reads_model_config and not run.engine.config_keys for run in runs):
        for name in (n for n, off in NOT_MODELLED.items() if config.get(n) not in (None, off)):
            warn(f"The model's config sets {name}, which is not modelled. dk.record can show it.")


def _reason(plan: Plan, name: str) -> str | None:
    settings, names = plan.settings, [stage.name for stage in plan.stages]
    needs = OPTIONS[name].needs
    if needs and not any(switched_on(settings, other) for other in needs):
        return f"it needs {' or '.join(needs)}"
    if name in ("length_penalty", "early_stopping") and name not in names:
        if settings.stochastic_beams:
            return "stochastic beam search does not rank by score"
        return "it needs num_beams above 1" if not settings.has_beams else None
    if name == "max_length" and settings.given.get("max_new_tokens"):
        return "max_new_tokens overrides it"
    if name == "min_length" and settings.min_new_tokens:
        return "min_new_tokens overrides it"
    if name == "min_keep" and not any(hasattr(stage, name) for stage in plan.stages):
        return "no filter that uses it is on"
    if name in OPTIONS["repeat_last_n"].needs and settings.repeat_last_n == 0:
        return "repeat_last_n is 0"
    if name == "dry_multiplier" and settings.dry_penalty_last_n == 0:
        return "dry_penalty_last_n is 0"
    for ban in (stage for stage in plan.stages if isinstance(stage, BadWords)):
        if name == ban.name and set(ban.bad_words_ids) <= {(i,) for i in ban.eos_token_id}:
            return "as in transformers, it cannot ban EOS. Use suppress_tokens or min_new_tokens"
    if name not in STAGES:
        return None
    if name not in names:
        if settings.mirostat and settings.engine.mirostat_order:
            return "mirostat replaces this engine's other stages"
        return "nothing is sampled (do_sample is off, or temperature is 0)"
    if name == "top_k" and settings.top_k >= plan.vocabulary.size:
        return f"there are only {plan.vocabulary.size} tokens"
    if name == "xtc_probability" and settings.xtc_threshold > 0.5:
        return "no two tokens can pass an xtc_threshold above 0.5"
    single = any(isinstance(s, TopK) and max(s.top_k, s.min_keep) == 1 for s in plan.stages)
    if single and name != "top_k" and STAGES[name].value_acts_as == "cut":
        return f"top_k=1 ({settings.origin('top_k')}) leaves one token"
    return None
