"""Every setting: its neutral value, its check and a one-line explanation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from decodekit.checks import limits
from decodekit.checks.values import (
    COUNT,
    FRACTION,
    SEED,
    Number,
    biases,
    callables,
    check_ids,
    flag,
    one_of,
    strings,
    token_ids,
    token_sequences,
)


@dataclass(frozen=True)
class Option:
    default: Any  # the value at which the setting does nothing
    check: Callable[[str, Any], Any]
    help: str


_POSITIVE = Number(0, above=True)
_MASS = Number(0, 1, above=True)
_WINDOW = Number(-1, whole=True)
_LENGTH = Number(1, whole=True)

OPTIONS: dict[str, Option] = {
    # Search
    "do_sample": Option(None, flag, "Draw at random. On with one beam, off with more."),
    "seed": Option(None, SEED, "Fixes the random noise. One is picked and recorded if omitted."),
    "num_return_sequences": Option(
        1, Number(1, limits.SAMPLES, whole=True), "How many samples, or best beams, to return."
    ),
    "num_beams": Option(
        1, Number(1, limits.BEAMS, whole=True), "How many sequences beam search keeps alive."
    ),
    "length_penalty": Option(
        1.0, Number(-32, 32), "A finished beam scores its sum ÷ length^this. Higher favours longer."
    ),
    "early_stopping": Option(
        False,
        one_of(False, True, "never"),
        "End once enough beams finish (True), or none is likely (False) or able (never) to win.",
    ),
    "stochastic_beams": Option(False, flag, "Sample whole sequences without replacement."),
    "forced_token_ids": Option((), token_ids, "Tokens that the output starts with, as in a fork."),
    # Where a run ends
    "max_new_tokens": Option(
        None, Number(1, limits.STEPS, whole=True), "The most tokens to generate."
    ),
    "max_length": Option(None, _LENGTH, "The most tokens, prompt included."),
    "min_new_tokens": Option(0, COUNT, "Ban EOS until this many tokens are generated."),
    "min_length": Option(0, COUNT, "Ban EOS until there are this many tokens, prompt included."),
    "eos_token_id": Option((), token_ids, "The id or ids that end a sequence."),
    "stop_strings": Option((), strings, "End the text just before any of these."),
    "max_input_length": Option(None, _LENGTH, "Keep only this many of the prompt's last tokens."),
    # Temperature and filters
    "temperature": Option(
        1.0, Number(0), "Divides the logits: below 1 sharpens, above 1 flattens, 0 is greedy."
    ),
    "top_k": Option(0, COUNT, "Keep the k most likely tokens. 0 is off."),
    "top_p": Option(1.0, FRACTION, "Keep the fewest tokens whose probabilities add up to p."),
    "min_p": Option(0.0, FRACTION, "Keep tokens at least this fraction as likely as the best."),
    "typical_p": Option(
        1.0, _MASS, "Keep this mass of the tokens whose surprise is nearest the entropy."
    ),
    "epsilon_cutoff": Option(0.0, FRACTION, "Drop tokens less likely than this."),
    "eta_cutoff": Option(0.0, FRACTION, "Like epsilon, but the cut falls as entropy rises."),
    "top_h": Option(None, _MASS, "Keep the best tokens within this fraction of the entropy."),
    "top_n_sigma": Option(
        0.0, Number(-1), "Keep logits within n standard deviations of the best. 0 is off."
    ),
    "xtc_probability": Option(0.0, FRACTION, "How often XTC removes the top choices."),
    "xtc_threshold": Option(
        0.1, FRACTION, "XTC removes all but the weakest of the tokens at least this likely."
    ),
    "mirostat": Option(
        0, one_of(0, 2), "2 turns on Mirostat v2, which steers surprise to a target."
    ),
    "mirostat_tau": Option(5.0, Number(0), "Mirostat's target surprise, in bits."),
    "mirostat_eta": Option(0.1, Number(0), "How fast Mirostat corrects its cut."),
    "min_keep": Option(0, COUNT, "The fewest tokens that a filter may leave."),
    # Penalties
    "repetition_penalty": Option(
        1.0, _POSITIVE, "Weakens the logit of every token seen so far by this factor."
    ),
    "frequency_penalty": Option(0.0, Number(), "Subtracted once for each time a token was used."),
    "presence_penalty": Option(0.0, Number(), "Subtracted once from every token that was used."),
    "repeat_last_n": Option(-1, _WINDOW, "How far back those three penalties look. -1 is all."),
    "penalize_prompt": Option(
        None, flag, "Whether penalties and phrase bans see the prompt. Unset, each has its rule."
    ),
    "dry_multiplier": Option(0.0, Number(0), "DRY's penalty on extending a repeated phrase."),
    "dry_base": Option(1.75, Number(1), "How fast DRY's penalty grows with the phrase's length."),
    "dry_allowed_length": Option(2, _LENGTH, "The shortest repeated phrase that DRY acts on."),
    "dry_penalty_last_n": Option(64, _WINDOW, "How far back DRY looks. -1 is all."),
    "dry_sequence_breakers": Option(
        ("\n", ":", '"', "*"), strings, "A token that contains one of these ends a phrase for DRY."
    ),
    # Bans and biases
    "no_repeat_ngram_size": Option(0, COUNT, "Never repeat a run of this many tokens. 0 is off."),
    "logit_bias": Option((), biases, "A mapping from token id to a number added to its logit."),
    "suppress_tokens": Option((), token_ids, "Ids that are never generated."),
    "begin_suppress_tokens": Option((), token_ids, "Ids that are never generated first."),
    "allowed_token_ids": Option((), token_ids, "The only ids that may be generated."),
    "bad_words_ids": Option((), token_sequences, "Sequences of ids that are never completed."),
    "forced_bos_token_id": Option((), token_ids, "The id that follows a one-token decoder prompt."),
    "forced_eos_token_id": Option((), token_ids, "The id that is forced at the length limit."),
    # The pipeline and the trace
    "stages": Option((), callables, "Your own stages, which run just before temperature."),
    "order": Option((), strings, "Stage names. Those stages swap places to run in this order."),
    "max_trace_bytes": Option(
        2**29, COUNT, "Past this, a trace keeps only each step's top logits."
    ),
}


def check_setting_ids(values: Mapping[str, Any], vocab_size: int) -> None:
    for name, value in values.items():
        if name == "logit_bias":
            check_ids(name, dict(value), vocab_size)
        elif name == "bad_words_ids":
            check_ids(name, (i for word in value for i in word), vocab_size)
        elif name in OPTIONS and OPTIONS[name].check is token_ids:
            check_ids(name, value, vocab_size)
