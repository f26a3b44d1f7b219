"""Every setting, once: its neutral value, check, help line, needs and slider."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from re import Pattern
from typing import Any, Generic, Literal, NamedTuple, TypedDict, TypeVar

from decodekit.checks import limits, values
from decodekit.checks.values import COUNT, FRACTION, SEED, Number, check_ids, flag, token_ids
from decodekit.config.template_kwargs import template_kwargs
from decodekit.stages.own.custom import Custom, own_stages

T = TypeVar("T")
Ids = tuple[int, ...]


class Slider(NamedTuple):
    label: str
    low: float
    high: float
    step: float  # an int makes a slider of whole numbers


@dataclass
class Option(Generic[T]):
    default: T  # the value at which the setting does nothing
    check: Callable[[str, Any], Any]
    help: str
    slider: Slider | None = None
    _: KW_ONLY
    needs: tuple[str, ...] = ()  # it acts only if one of these is on
    off_at_zero: bool = False  # and below it, where an engine allows that

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, settings: Any, owner: type) -> T:
        if settings is None:
            return self.default
        # Settings are frozen, so the next read can find the value on the instance.
        value: T = vars(settings).setdefault(self.name, settings._lookup(self.name)[0])
        return value


_POSITIVE = Number(0, above=True)
_MASS = Number(0, 1, above=True)
_WINDOW = Number(-1, whole=True)
_LENGTH = Number(1, whole=True)
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_DRY, _EOS, _BEAMS = ("dry_multiplier",), ("eos_token_id",), ("num_beams",)


# fmt: off
class Options:
    """The typed attributes of `Settings`."""

    # Search
    do_sample = Option[bool | None](None, flag, "Draw at random. On with one beam, off with more.")
    seed = Option[int | None](None, SEED,
        "Fixes the random noise. One is picked and recorded if omitted.")
    num_return_sequences = Option(1, Number(1, limits.SAMPLES, whole=True),
        "How many samples, or best beams, to return.", Slider("samples", 1, 16, 1))
    num_beams = Option(1, Number(1, limits.BEAMS, whole=True),
        "How many sequences beam search keeps alive.", Slider("width", 2, 12, 1))
    length_penalty = Option(1.0, Number(-32, 32),
        "A finished beam scores its sum ÷ length^this. Higher favours longer.",
        Slider("length penalty", -2, 3, 0.1))
    early_stopping = Option[bool | Literal["never"]](False,
        values.one_of(False, True, "never"),
        "End once enough beams finish (True), or none is likely (False) or able (never) to win.",
        needs=_BEAMS)
    stochastic_beams = Option(False, flag, "Sample whole sequences without replacement.",
        needs=_BEAMS)
    forced_token_ids = Option[Ids]((), token_ids,
        "Tokens that the output starts with, as in a fork.")

    # Where a run ends
    max_new_tokens = Option[int | None](None, Number(1, limits.STEPS, whole=True),
        "The most tokens to generate.", Slider("new tokens", 1, 200, 1))
    max_length = Option[int | None](None, _LENGTH, "The most tokens, prompt included.")
    min_new_tokens = Option(0, COUNT, "Ban EOS until this many tokens are generated.",
        Slider("min new tokens", 0, 64, 1), needs=_EOS)
    min_length = Option(0, COUNT, "Ban EOS until there are this many tokens, prompt included.",
        needs=_EOS)
    eos_token_id = Option[Ids]((), token_ids, "The id or ids that end a sequence.")
    stop_strings = Option[tuple[str, ...]]((), values.strings,
        "End the text just before any of these.")
    max_input_length = Option[int | None](None, _LENGTH,
        "Keep only this many of the prompt's last tokens.")
    chat_template_kwargs = Option[Mapping[str, Any] | None](None, template_kwargs,
        "Arguments for the chat template, such as tools or enable_thinking.")

    # Temperature and filters
    temperature = Option(1.0, Number(0),
        "Divides the logits: below 1 sharpens, above 1 flattens, 0 is greedy.",
        Slider("temperature", 0, 2, 0.05), off_at_zero=True)
    top_k = Option(0, COUNT, "Keep the k most likely tokens. 0 is off.", Slider("top-k", 0, 100, 1),
        off_at_zero=True)
    top_p = Option(1.0, FRACTION, "Keep the fewest tokens whose probabilities add up to p.",
        Slider("top-p", 0.01, 1, 0.01))
    min_p = Option(0.0, FRACTION, "Keep tokens at least this fraction as likely as the best.",
        Slider("min-p", 0, 0.5, 0.01))
    typical_p = Option(1.0, _MASS,
        "Keep the tokens nearest to average surprise, until their probabilities add up to this.",
        Slider("typical", 0.02, 1, 0.02))
    epsilon_cutoff = Option(0.0, FRACTION, "Drop tokens less likely than this.",
        Slider("epsilon", 0, 0.02, 0.0005))
    eta_cutoff = Option(0.0, FRACTION, "Like epsilon, but the cut falls as entropy rises.",
        Slider("eta", 0, 0.02, 0.0005))
    top_h = Option[float | None](None, _MASS,
        "Keep the best tokens within this fraction of the entropy.", Slider("top-h", 0, 1, 0.02))
    top_n_sigma = Option(0.0, Number(-1),
        "Keep logits within n standard deviations of the best. 0 is off.",
        Slider("top-n-sigma", 0, 4, 0.1), off_at_zero=True)
    xtc_probability = Option(0.0, FRACTION, "How often XTC removes the top choices.",
        Slider("XTC probability", 0, 1, 0.05))
    xtc_threshold = Option(0.1, FRACTION,
        "XTC removes all but the weakest of the tokens at least this likely.",
        Slider("XTC threshold", 0, 0.5, 0.01), needs=("xtc_probability",))
    mirostat = Option(0, values.one_of(0, 2),
        "2 turns on Mirostat v2, which steers surprise to a target.")
    mirostat_tau = Option(5.0, Number(0), "Mirostat's target surprise, in bits.",
        Slider("Mirostat τ", 0, 10, 0.25), needs=("mirostat",))
    mirostat_eta = Option(0.1, Number(0), "How fast Mirostat corrects its cut.",
        Slider("Mirostat η", 0, 1, 0.02), needs=("mirostat",))
    min_keep = Option(0, Number(0, 2**62, whole=True), "The fewest tokens that a filter may leave.")

    # Penalties
    repetition_penalty = Option(1.0, _POSITIVE,
        "Weakens the logit of every token seen so far by this factor.",
        Slider("repetition penalty", 1, 2, 0.02))
    frequency_penalty = Option(0.0, Number(), "Subtracted once for each time a token was used.",
        Slider("frequency penalty", -1, 2, 0.05))
    presence_penalty = Option(0.0, Number(), "Subtracted once from every token that was used.",
        Slider("presence penalty", -1, 2, 0.05))
    repeat_last_n = Option(-1, _WINDOW, "How far back those three penalties look. -1 is all.",
        Slider("penalty window", -1, 128, 1), needs=_PENALTIES)
    penalize_prompt = Option[bool | None](None, flag,
        "Whether penalties and phrase bans see the prompt. Unset, each has its rule.",
        needs=(*_PENALTIES, *_DRY, "no_repeat_ngram_size", "bad_words_ids"))
    dry_multiplier = Option(0.0, Number(0), "DRY's penalty on extending a repeated phrase.",
        Slider("DRY multiplier", 0, 3, 0.1))
    dry_base = Option(1.75, Number(1), "How fast DRY's penalty grows with the phrase's length.",
        Slider("DRY base", 1, 4, 0.05), needs=_DRY)
    dry_allowed_length = Option(2, _LENGTH, "The shortest repeated phrase that DRY acts on.",
        Slider("DRY allowed length", 1, 10, 1), needs=_DRY)
    dry_penalty_last_n = Option(64, _WINDOW, "How far back DRY looks. -1 is all.",
        Slider("DRY window", -1, 128, 1), needs=_DRY)
    dry_sequence_breakers = Option[tuple[str, ...]](("\n", ":", '"', "*"), values.strings,
        "A token that contains one of these ends a phrase for DRY.", needs=_DRY)

    # Bans and biases
    no_repeat_ngram_size = Option(0, COUNT, "Never repeat a run of this many tokens. 0 is off.",
        Slider("no-repeat n-gram", 0, 8, 1))
    logit_bias = Option[tuple[tuple[int, float], ...]]((), values.biases,
        "A mapping from token id to a number added to its logit.")
    suppress_tokens = Option[Ids]((), token_ids, "Ids that are never generated.")
    begin_suppress_tokens = Option[Ids]((), token_ids, "Ids that are never generated first.")
    allowed_token_ids = Option[Ids]((), token_ids, "The only ids that may be generated.")
    bad_words_ids = Option[tuple[Ids, ...]]((), values.token_sequences,
        "Sequences of ids that are never completed.")
    forced_bos_token_id = Option[Ids]((), token_ids,
        "The id that follows a one-token decoder prompt.")
    forced_eos_token_id = Option[Ids]((), token_ids, "The id that is forced at the length limit.")

    # Constraints
    json_schema = Option[str | None](None, values.schema, "The text must be JSON of this schema.")
    regex = Option[str | None](None, values.pattern, "The whole text must match this pattern.")

    # The pipeline and the trace
    stages = Option[tuple[Custom, ...]]((), own_stages,
        "Your own stages, which run just before temperature.")
    order = Option[tuple[str, ...]]((), values.strings,
        "Stage names. Those stages swap places to run in this order.")
    max_trace_bytes = Option(2**29, COUNT, "Past this, a trace keeps only each step's top logits.")
# fmt: on


OPTIONS: dict[str, Option[Any]] = {n: o for n, o in vars(Options).items() if isinstance(o, Option)}


class _Keywords(TypedDict, total=False):
    """What may be passed for each option. A keyword cannot also be a function's own argument."""

    do_sample: bool | None
    num_return_sequences: int | None
    num_beams: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    stochastic_beams: bool | None
    forced_token_ids: int | Iterable[int] | None
    max_new_tokens: int | None
    max_length: int | None
    min_new_tokens: int | None
    min_length: int | None
    eos_token_id: int | Iterable[int] | None
    stop_strings: str | Iterable[str] | None
    max_input_length: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    epsilon_cutoff: float | None
    eta_cutoff: float | None
    top_h: float | None
    top_n_sigma: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    mirostat: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    min_keep: int | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repeat_last_n: int | None
    penalize_prompt: bool | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: str | Iterable[str] | None
    no_repeat_ngram_size: int | None
    logit_bias: Mapping[Any, float] | Iterable[tuple[int, float]] | None
    suppress_tokens: int | Iterable[int] | None
    begin_suppress_tokens: int | Iterable[int] | None
    allowed_token_ids: int | Iterable[int] | None
    bad_words_ids: Iterable[int | Iterable[int]] | None
    forced_bos_token_id: int | Iterable[int] | None
    forced_eos_token_id: int | Iterable[int] | None
    json_schema: Mapping[str, Any] | str | type | None
    regex: str | Pattern[str] | None
    stages: Callable[..., Any] | Iterable[Callable[..., Any]] | None
    order: str | Iterable[str] | None
    max_trace_bytes: int | None


class SweepKeywords(_Keywords, total=False):
    preset: str | None


class OptionKeywords(_Keywords, total=False):
    seed: int | None


class Keywords(OptionKeywords, SweepKeywords): ...


def setting_ids(given: Mapping[str, Any]) -> Iterator[tuple[str, Iterable[int]]]:
    """Each setting that names tokens, with their ids."""
    for name, value in given.items():
        if name == "logit_bias":
            yield name, dict(value)
        elif name == "bad_words_ids":
            yield name, (i for word in value for i in word)
        elif name in OPTIONS and OPTIONS[name].check is token_ids:
            yield name, value


def check_setting_ids(given: Mapping[str, Any], vocab_size: int) -> None:
    for name, ids in setting_ids(given):
        check_ids(name, ids, vocab_size)
