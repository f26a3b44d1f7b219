"""What a model and its tokenizer expect of a prompt. A trace keeps it, for `diagnose`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ChatFormat:
    """The text that a chat template puts around messages."""

    user_header: str
    user_end: str
    reply_header: str
    reply_end: str
    opener: str  # what add_generation_prompt adds
    end_id: int | None  # the special token that ends a reply


@dataclass(frozen=True)
class Twins:
    """Tokens that differ only in case, and how many of them the model's embeddings pair up."""

    pairs: int
    matched: int


@dataclass(frozen=True)
class Conventions:
    """None, or an empty tuple, is unknown or absent."""

    model_eos_ids: tuple[int, ...] = ()
    bos_id: int | None = None
    pad_id: int | None = None
    # The rest is known only with a tokenizer.
    tokenizer_size: int | None = None
    tokenizer_eos_id: int | None = None
    space_joins_words: bool | None = None  # whether " word" starts with one token, or with " "
    space_joins_digits: bool | None = None
    has_template: bool | None = None
    chat: ChatFormat | None = None
    twins: Twins | None = None
