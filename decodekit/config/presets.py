"""Engines as data: defaults, stage order, stage options and the settings that each one has."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from decodekit.checks import limits
from decodekit.checks.values import Number
from decodekit.config.options import OPTIONS

ENDLESS = 2**31  # a min_length that no run reaches, which is how EOS is banned without its id


@dataclass(frozen=True)
class BeamRules:
    length_counts_prompt: bool = False  # a finished beam's length has the prompt but not its EOS
    stop_bound_at_limit: bool = False  # running beams are judged at the longest length
    draws_per_beam: bool = False  # each beam draws its own candidates


@dataclass(frozen=True)
class Preset:
    order: tuple[str, ...]
    settings: frozenset[str]  # beyond those that are stages in `order`
    beam_order: tuple[str, ...] = ()
    mirostat_order: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    checks: Mapping[str, Number] = field(default_factory=dict)  # ranges that differ
    # Stage name -> constructor options. A callable option is given the settings.
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    new_tokens: int = 32  # when no length is set
    reads_model_config: bool = False
    config_keys: tuple[str, ...] = ()  # if it takes only these from generation_config.json
    only: Mapping[str, Any] = field(default_factory=dict)  # settings that it has at just one value
    stops_wait: bool = False  # stop strings, like EOS, count only after min_new_tokens
    filters_when_greedy: bool = False
    zero_temperature_is_greedy: bool = True
    beam_rules: BeamRules = field(default_factory=BeamRules)

    def has(self, name: str) -> bool:
        known = name in self.settings or name in self.order or name in _EVERYWHERE
        return known and name not in self.only

    def allows(self, name: str, value: Any) -> bool:
        return self.has(name) or value in (None, OPTIONS[name].default, self.only.get(name))

    def from_config(self, checkpoint: bool = True) -> list[str]:
        """The settings that a model's config fills in. A server's own defaults all apply."""
        if not self.reads_model_config:
            return ["eos_token_id"]
        if checkpoint and self.config_keys:
            return ["eos_token_id", *self.config_keys]
        return [
            name for name in OPTIONS if self.has(name) or (name in self.only and not checkpoint)
        ]


class SavedPreset(str):
    """The name of a preset that is not registered, with what a saved trace shows of it."""

    rules: Preset

    def __new__(cls, name: str, rules: Preset | None = None) -> Self:
        saved = super().__new__(cls, name)
        saved.rules = rules or PRESETS[None]  # pickle fills it in afterwards
        return saved


class _Presets(dict[str | None, Preset]):
    def __contains__(self, name: object) -> bool:
        return isinstance(name, SavedPreset) or super().__contains__(name)

    def __missing__(self, name: str) -> Preset:
        if isinstance(name, SavedPreset):
            return name.rules
        raise KeyError(name)


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# These describe the run or the debugging of it, whatever the engine.
_EVERYWHERE = _names(
    "do_sample seed num_return_sequences forced_token_ids max_new_tokens eos_token_id "
    "stop_strings max_input_length stages order max_trace_bytes chat_template_kwargs "
    "json_schema regex"
)
_PLAIN = _names(
    "logit_bias repetition_penalty frequency_penalty presence_penalty dry_multiplier "
    "no_repeat_ngram_size bad_words_ids min_length min_new_tokens allowed_token_ids "
    "forced_bos_token_id forced_eos_token_id suppress_tokens begin_suppress_tokens stages "
    "temperature top_n_sigma top_h top_k top_p min_p typical_p epsilon_cutoff eta_cutoff "
    "xtc_probability mirostat"
)
_NOT_IN_TRANSFORMERS = _names(
    "frequency_penalty presence_penalty dry_multiplier allowed_token_ids top_n_sigma "
    "xtc_probability mirostat"
)
_TRANSFORMERS = tuple(name for name in _PLAIN if name not in _NOT_IN_TRANSFORMERS)
_POSITIVE_MASS = Number(0, 1, above=True)
_EXACTLY_K = {"keep_ties": False, "min_keep": 1}
_DESCENDING = {"ties": "low"}
_EOS_IS_A_WORD: dict[str, Any] = {"eos_token_id": ()}  # only transformers exempts it from bad words
_LLAMA_CHECKS = {"temperature": Number(), "top_k": Number(whole=True)}
_LLAMA_OPTIONS: dict[str, Mapping[str, Any]] = {
    "top_k": _EXACTLY_K,
    "top_p": _DESCENDING,
    "typical_p": {"exceed": True},
}

PRESETS = _Presets()
PRESETS |= {
    None: Preset(order=_PLAIN, beam_order=("log_softmax", *_PLAIN), settings=frozenset(OPTIONS)),
    "transformers": Preset(
        order=_TRANSFORMERS,
        beam_order=("log_softmax", *_TRANSFORMERS),
        settings=frozenset(_names("num_beams length_penalty early_stopping max_length")),
        defaults={"do_sample": False, "top_k": 50},
        new_tokens=20,
        reads_model_config=True,
    ),
    "vllm": Preset(
        order=_names(
            "allowed_token_ids logit_bias min_new_tokens repetition_penalty frequency_penalty "
            "presence_penalty bad_words_ids stages temperature min_p top_k top_p"
        ),
        settings=frozenset(),
        checks={
            "temperature": Number(0, 2),
            "top_k": Number(-1, whole=True),
            "top_p": _POSITIVE_MASS,
            "frequency_penalty": Number(-2, 2),
            "presence_penalty": Number(-2, 2),
        },
        options={
            "temperature": {"floor": 0.01},
            "top_k": _EXACTLY_K,
            "bad_words_ids": _EOS_IS_A_WORD | {"penalize_prompt": False},
        },
        new_tokens=16,
        reads_model_config=True,
        config_keys=_names(
            "temperature top_k top_p min_p repetition_penalty frequency_penalty presence_penalty "
            "max_new_tokens"
        ),
        stops_wait=True,
    ),
    "llama.cpp": Preset(
        order=_names(
            "logit_bias min_length repetition_penalty frequency_penalty presence_penalty "
            "dry_multiplier stages top_n_sigma top_k typical_p top_p min_p xtc_probability "
            "temperature"
        ),
        mirostat_order=_names("logit_bias min_length stages temperature mirostat"),
        settings=frozenset(
            _names(
                "repeat_last_n penalize_prompt min_keep xtc_threshold dry_base dry_allowed_length "
                "dry_penalty_last_n dry_sequence_breakers mirostat mirostat_tau mirostat_eta"
            )
        ),
        defaults={
            "temperature": 0.8,
            "top_k": 40,
            "top_p": 0.95,
            "min_p": 0.05,
            "repeat_last_n": 64,
            "penalize_prompt": True,
        },
        checks=_LLAMA_CHECKS,
        options=_LLAMA_OPTIONS,
        new_tokens=limits.OPEN_ENDED_STEPS,
        reads_model_config=True,
        # What its converter copies into a GGUF. It does not know the name repetition_penalty.
        config_keys=_names(
            "temperature top_k top_p min_p xtc_probability xtc_threshold mirostat mirostat_tau "
            "mirostat_eta"
        ),
        only={"min_length": ENDLESS},  # its ignore_eos
        filters_when_greedy=True,
    ),
    # llama.cpp's samplers, of which it passes on only some. It sends a value for each.
    "ollama": Preset(
        order=_names(
            "repetition_penalty frequency_penalty presence_penalty stages top_k typical_p top_p "
            "min_p temperature"
        ),
        settings=frozenset({"repeat_last_n", "penalize_prompt"}),
        defaults={
            "temperature": 0.8,
            "top_k": 40,
            "top_p": 0.9,
            "repeat_last_n": 64,
            "penalize_prompt": True,
        },
        checks=_LLAMA_CHECKS,
        options=_LLAMA_OPTIONS,
        new_tokens=limits.OPEN_ENDED_STEPS,
        filters_when_greedy=True,
    ),
    "ctranslate2": Preset(
        order=_names(
            "min_new_tokens repetition_penalty no_repeat_ngram_size suppress_tokens bad_words_ids "
            "stages top_k temperature top_p"
        ),
        settings=frozenset({"penalize_prompt"}),
        defaults={"top_k": 1, "penalize_prompt": False},
        checks={"top_p": _POSITIVE_MASS},
        options={
            "top_k": _EXACTLY_K | {"clamp": False},
            "top_p": _DESCENDING,
            "repetition_penalty": {"skip": 1},
            "no_repeat_ngram_size": {"skip": 1},
            "bad_words_ids": _EOS_IS_A_WORD | {"skip": 1},
        },
        new_tokens=512,
    ),
    "internlm": Preset(
        order=_names(
            "ban_first_eos greedy_first_token repetition_penalty length_penalty stages "
            "temperature top_k top_p force_last_eos"
        ),
        beam_order=_names(
            "ban_first_eos repetition_penalty stages temperature top_k top_p log_softmax "
            "force_last_eos"
        ),
        settings=frozenset({"num_beams", "max_length"}),
        defaults={"do_sample": True, "top_k": 50, "max_length": 20},
        options={
            "repetition_penalty": {"from_step": 1},
            "length_penalty": {"from_step": 1},
            "temperature": {"from_step": 1},
            "top_k": {"from_step": 1, "min_keep": lambda settings: settings.num_beams + 1},
            "top_p": {
                "from_step": 1,
                "min_keep": lambda settings: settings.num_beams + 2,
                "ties": "low",
                "one_past": True,
            },
            "force_last_eos": {"from_step": 1},
        },
        zero_temperature_is_greedy=False,
        beam_rules=BeamRules(
            length_counts_prompt=True, stop_bound_at_limit=True, draws_per_beam=True
        ),
    ),
}
