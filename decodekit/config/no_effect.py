"""Find settings that cannot have any effect."""

import inspect
import warnings
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

from decodekit.config.options import OPTIONS
from decodekit.config.plan import Plan, switched_on
from decodekit.config.settings import ARGUMENT, PRESET, Settings
from decodekit.stages import STAGES
from decodekit.stages.filters import TopK

_NEEDS = {
    "xtc_threshold": ["xtc_probability"],
    "mirostat_tau": ["mirostat"],
    "mirostat_eta": ["mirostat"],
    "dry_base": ["dry_multiplier"],
    "dry_allowed_length": ["dry_multiplier"],
    "dry_penalty_last_n": ["dry_multiplier"],
    "dry_sequence_breakers": ["dry_multiplier"],
    "repeat_last_n": ["repetition_penalty", "frequency_penalty", "presence_penalty"],
    "penalize_prompt": [
        "repetition_penalty",
        "frequency_penalty",
        "presence_penalty",
        "dry_multiplier",
        "no_repeat_ngram_size",
        "bad_words_ids",
    ],
    "min_new_tokens": ["eos_token_id"],
    "min_length": ["eos_token_id"],
    "early_stopping": ["num_beams"],
    "stochastic_beams": ["num_beams"],
}

# Keys of generation_config.json that change transformers' output and have no stage here.
_NOT_MODELLED = {  # key -> the value at which it does nothing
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
        if settings.origin(name) != PRESET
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
    if any(settings.engine.reads_model_config for settings in runs):
        for name in (n for n, off in _NOT_MODELLED.items() if config.get(n) not in (None, off)):
            warn(f"The model's config sets {name}, which is not modelled. dk.record can show it.")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep in the library this is called."""
    package, level, frame = str(Path(__file__).parents[1]), 1, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def _reason(plan: Plan, name: str) -> str | None:
    settings, names = plan.settings, [stage.name for stage in plan.stages]
    if name in _NEEDS and not any(switched_on(settings, other) for other in _NEEDS[name]):
        return f"it needs {' or '.join(_NEEDS[name])}"
    if name in ("length_penalty", "early_stopping") and name not in names:
        if settings.stochastic_beams:
            return "stochastic beam search does not rank by score"
        return "it needs num_beams above 1" if settings.num_beams == 1 else None
    if name == "max_length" and settings.given.get("max_new_tokens"):
        return "max_new_tokens overrides it"
    if name == "min_length" and settings.min_new_tokens:
        return "min_new_tokens overrides it"
    if name == "min_keep" and not any(hasattr(stage, name) for stage in plan.stages):
        return "no filter that uses it is on"
    if name in _NEEDS["repeat_last_n"] and settings.repeat_last_n == 0:
        return "repeat_last_n is 0"
    if name == "dry_multiplier" and settings.dry_penalty_last_n == 0:
        return "dry_penalty_last_n is 0"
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
    if single and name in ("temperature", "top_p", "min_p", "top_h", "top_n_sigma"):
        return f"top_k=1 ({settings.origin('top_k')}) leaves one token"
    return None
