"""Frozen, validated settings that remember where each value came from."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Unpack

from decodekit.checks.values import listed, unknown
from decodekit.config.options import OPTIONS, Keywords, OptionKeywords, Options
from decodekit.config.presets import PRESETS, Preset
from decodekit.stages.own.custom import number_names, with_numbers

if TYPE_CHECKING:
    import pandas as pd

ARGUMENT, MODEL_CONFIG = "argument", "model config"
PRESET, DEFAULT, RANDOM = "preset", "default", "random"
IMPORTED = "imported"  # came with a settings file, without being its author's choice
UNKNOWN = "unknown"  # of a text or a reply. The value is the neutral one, and says nothing.

# What other engines call a setting. The nearest spelling would often be a wrong suggestion.
_OTHER_NAMES = {
    "eos_token_id": ["stop_token_ids"],
    "frequency_penalty": ["freq_pen"],
    "max_new_tokens": ["max_completion_tokens", "max_tokens", "n_predict", "num_predict"],
    "min_new_tokens": ["min_tokens"],
    "mirostat": ["mirostat_mode"],
    "num_beams": ["beam_size", "beam_width"],
    "num_return_sequences": ["n"],
    "order": ["sampler_order", "sampler_priority", "samplers", "temperature_last"],
    "repeat_last_n": ["rep_pen_range", "repetition_penalty_range"],
    "repetition_penalty": ["rep_pen", "repeat_penalty"],
    "stages": ["logits_processor", "logits_processors"],
    "stop_strings": ["stop"],
    "temperature": ["temp"],
    "top_n_sigma": ["nsigma"],
}
_NOT_NEEDED = (
    *("attention_mask", "pad_token_id", "use_cache", "cache_prompt"),
    *("output_logits", "output_scores", "return_dict_in_generate", "logprobs", "n_probs"),
)
_NOT_BUILT_IN = (
    *("top_a", "tfs", "tfs_z", "smoothing_factor", "dynatemp", "dynatemp_range"),
    *("dynamic_temperature", "encoder_repetition_penalty", "penalty_alpha"),
)


class SearchKind(Enum):
    SAMPLES = "samples"  # greedy search is the case where the stages leave one token
    RANKED_BEAMS = "ranked beams"
    STOCHASTIC_BEAMS = "stochastic beams"


class Settings(Options):
    """What to decode with. Read any setting as an attribute; `None` turns one off.

    An argument beats the model's config, which beats the preset, which beats the default.
    """

    preset: str | None
    given: Mapping[str, Any]  # the arguments
    inherited: Mapping[str, tuple[Any, str]]  # name -> (value, origin), filled in by a run

    def __init__(self, preset: str | None = None, **values: Unpack[OptionKeywords]) -> None:
        if not isinstance(preset, str | None) or preset not in PRESETS:
            raise unknown("preset", preset, filter(None, PRESETS))
        vars(self).update(preset=preset, inherited={})
        numbers = {name: value for name, value in values.items() if "." in name}
        given = {n: self._checked(n, value) for n, value in values.items() if n not in numbers}
        if numbers:  # of the user's own stages, which are where they are kept
            known = number_names(given.get("stages", ()))
            for name in numbers.keys() - known.keys():
                hint = "" if known else " It would be a number of one of your stages=[...]."
                raise ValueError(f"{unknown('setting', name, known or OPTIONS)}{hint}")
            given["stages"] = with_numbers(given["stages"], numbers)
        vars(self)["given"] = MappingProxyType(given)

    @classmethod
    def merge(cls, base: Settings | None, changes: Mapping[str, Any]) -> Settings:
        if not isinstance(base, Settings | None):
            raise ValueError(f"settings must be a Settings, not {type(base).__name__}.")
        return (base or cls()).replace(**changes)

    def replace(self, **changes: Unpack[Keywords]) -> Settings:
        preset = changes.pop("preset", self.preset)
        given: dict[str, Any] = dict(self.given)
        if "max_length" in changes:
            given.pop("max_new_tokens", None)  # it would override the change
        kept = {
            name: (value, origin)
            for name, (value, origin) in self.inherited.items()
            if preset == self.preset or name in ("seed", "eos_token_id")
        }
        if "seed" in changes:
            kept.pop("seed", None)  # so that seed=None asks for a new one
        given.update(changes)
        return Settings(preset, **given).inherit(kept)

    def inherit(self, values: Mapping[str, tuple[Any, str]]) -> Settings:
        """A copy whose inherited values are these (value, origin) pairs."""
        copy = Settings(self.preset, **self.given)
        checked = {name: (self._checked(name, v), origin) for name, (v, origin) in values.items()}
        vars(copy)["inherited"] = MappingProxyType(checked)
        return copy

    @property
    def engine(self) -> Preset:
        return PRESETS[self.preset]

    @property
    def search(self) -> SearchKind:
        if self.num_beams == 1:
            return SearchKind.SAMPLES
        return SearchKind.STOCHASTIC_BEAMS if self.stochastic_beams else SearchKind.RANKED_BEAMS

    @property
    def has_beams(self) -> bool:
        return self.search is not SearchKind.SAMPLES

    @property
    def ranks_beams(self) -> bool:
        return self.search is SearchKind.RANKED_BEAMS

    @property
    def max_rows(self) -> int:
        """The most sequences that one step extends."""
        return max(self.num_beams, self.num_return_sequences)

    @property
    def sampling(self) -> bool:
        if self.temperature <= 0 and self.engine.zero_temperature_is_greedy:
            return False
        if self.do_sample is None:
            return not self.ranks_beams
        return self.do_sample

    @property
    def own_numbers(self) -> dict[str, float]:
        """Those of your stages, by names such as "Recency.alpha"."""
        places = number_names(self.stages).items()
        return {name: dict(self.stages[at].numbers)[attribute] for name, (at, attribute) in places}

    def origin(self, name: str) -> str:
        if name in OPTIONS:
            return self._lookup(name)[1]
        if name not in self.own_numbers:
            raise _unknown_setting(name)
        return ARGUMENT

    def effective(self) -> dict[str, Any]:
        """Every value that is known, and does not come from the neutral defaults."""
        known = (name for name in OPTIONS if self.origin(name) not in (DEFAULT, UNKNOWN))
        return {name: getattr(self, name) for name in known}

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        values = self.effective() | self.own_numbers
        rows = [(name, value, self.origin(name)) for name, value in values.items()]
        frame = pd.DataFrame(rows, columns=["setting", "value", "origin"], dtype=object)
        return frame.set_index("setting")

    def _lookup(self, name: str) -> tuple[Any, str]:
        # None switches a setting off, except these two, which it leaves to be decided.
        undecided = name in ("seed", "do_sample") and self.given.get(name) is None
        if name in self.given and not undecided:
            return self.given[name], ARGUMENT
        if name in self.inherited:
            return self.inherited[name]
        if name in self.engine.defaults:
            return self.engine.defaults[name], PRESET
        return OPTIONS[name].default, DEFAULT

    def _checked(self, name: str, value: Any) -> Any:
        if name not in OPTIONS:
            raise _unknown_setting(name)
        option = OPTIONS[name]
        if name == "dry_sequence_breakers":
            value = listed(name, value)
        if value is not None and name in self.engine.checks:
            value = self.engine.checks[name](f"Under the {self.preset} preset, {name}", value)
        elif value is not None:
            value = option.check(name, value)
        if value is None or value == option.default:
            return option.default
        if not self.engine.allows(name, value):
            raise ValueError(f"The {self.preset} preset has no {name}. Drop one or the other.")
        return value

    if not TYPE_CHECKING:  # which would then take any name for a setting

        def __getattr__(self, name: str) -> float:
            if "." not in name or name not in self.own_numbers:
                raise AttributeError(f"There is no setting called {name!r}.")
            return self.own_numbers[name]

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("Settings are frozen. Use settings.replace(...).")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        return (self.preset, self._held_back(), *(getattr(self, name) for name in OPTIONS))

    def _held_back(self) -> frozenset[str]:
        """The arguments that read as if unset, and yet keep a model's config from applying."""
        engine = self.engine
        return frozenset(
            name
            for name in engine.from_config(checkpoint=False)
            if self._lookup(name) == (engine.defaults.get(name, OPTIONS[name].default), ARGUMENT)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.preset, dict(self.given), dict(self.inherited))

    def __repr__(self) -> str:
        values = ({"preset": self.preset} if self.preset else {}) | self.effective()
        return f"Settings({', '.join(f'{name}={value!r}' for name, value in values.items())})"


def _unknown_setting(name: str) -> ValueError:
    if name in _NOT_NEEDED:
        reason = "Padding, caching and recording need no setting, so drop it."
        return ValueError(f"Unknown setting {name!r}. {reason}")
    if name in _NOT_BUILT_IN:
        reason = "decodekit has no such stage. You can pass your own in stages=[...]."
        return ValueError(f"Unknown setting {name!r}. {reason}")
    if ours := next((ours for ours, theirs in _OTHER_NAMES.items() if name in theirs), None):
        return ValueError(f"Unknown setting {name!r}. Did you mean {ours!r}?")
    return unknown("setting", name, OPTIONS)


def _restore(preset: str | None, given: dict[str, Any], inherited: dict[str, Any]) -> Settings:
    return Settings(preset, **given).inherit(inherited)
