"""Where two engines' stages act differently on the same values."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from decodekit.config.presets import Preset
from decodekit.config.settings import Settings
from decodekit.stages.base import Stage

# These remove the same tokens whatever the scores are.
_BANS = {
    *("allowed_token_ids", "bad_words_ids", "no_repeat_ngram_size", "suppress_tokens"),
    *("begin_suppress_tokens", "min_length", "min_new_tokens", "json_schema", "regex"),
}
_SHIFTS = {"logit_bias", "frequency_penalty", "presence_penalty", "dry_multiplier"}
# Any two stages of one of these sets give the same result in either order.
_COMMUTING = (
    _BANS | _SHIFTS,
    _BANS | {"temperature", "repetition_penalty"},
    {"temperature", "top_k"},
    {"temperature", "top_n_sigma"},
    {"top_k", "min_p"},
)


def order_differences(own: Sequence[Stage], theirs: Sequence[Stage], engine: str) -> Iterator[str]:
    places = {stage.name: place for place, stage in enumerate(own)}
    shared = [stage.name for stage in theirs if stage.name in places]
    swapped = [
        f"{first} before {second}"
        for first, second in combinations(shared, 2)
        if places[first] > places[second] and not any({first, second} <= s for s in _COMMUTING)
    ]
    if swapped:
        yield f"{engine} runs the stages in another order: {', '.join(swapped)}."


def prompt_differences(own: Stage, theirs: Stage, engine: str) -> Iterator[str]:
    """Whether a penalty or a ban looks at the prompt's tokens too."""
    here, there = own.parameters, theirs.parameters
    if (sees := there.get("penalize_prompt")) != here.get("penalize_prompt"):
        yield f"in {engine}, {own.name} {'also sees' if sees else 'does not see'} the prompt."
    elif sees and (skips := there.get("skip", 0)) != here.get("skip", 0):
        how = "does not see" if skips else "also sees"
        yield f"in {engine}, {own.name} {how} the prompt's first token."


def stop_differences(values: Settings, own: Preset, theirs: Preset, engine: str) -> Iterator[str]:
    """Whether a stop string can end the text before `min_new_tokens`."""
    if values.stop_strings and values.min_new_tokens and own.stops_wait != theirs.stops_wait:
        when = "only after" if theirs.stops_wait else "even before"
        yield f"in {engine}, a stop string ends the text {when} min_new_tokens."
