"""Findings about a prompt's tokens: padding, a second BOS, a space at the end, lost text."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from decodekit.analysis.findings.base import Evidence, Finding
from decodekit.checks.wording import percent, plural, shortened

_UNK = (b"<unk>", b"[UNK]", b"<|unk|>")


def padding(facts: Evidence) -> Finding | None:
    return _masked_padding(facts) or _unmasked_padding(facts)


def _masked_padding(facts: Evidence) -> Finding | None:
    prompt, chat = facts.trace.prompt, facts.trace.conventions.chat
    masked, row = dict(prompt.masked), prompt.padded()
    if prompt.source or not masked or not prompt.ids:  # an encoder may be padded on either side
        return None
    if after := list(takewhile(masked.__contains__, reversed(range(len(row))))):
        message = (
            f"The prompt is padded on the right: its {plural(len(prompt.ids), 'token')} are "
            f"followed by {len(after)} × {facts.token(row[-1])}, and the model continues from the "
            'last of those. Set tokenizer.padding_side = "left".'
        )
        return facts.about_prompt("padding", message, after, prompt.given)
    start = _count_leading(range(len(row)), masked)
    inside = [position for position in masked if position > start]
    if not (chat and inside) or chat.end_id in prompt.ids or row[inside[0]] != chat.end_id:
        return None
    message = (
        f"The attention mask hides {len(inside)} × {facts.token(row[inside[0]])}, which is the pad "
        "token but also ends each turn of the chat. Pass the tokenizer's own attention_mask."
    )
    return facts.about_prompt("padding", message, inside, row[start:])


def _unmasked_padding(facts: Evidence) -> Finding | None:
    row, places = facts.trace.prompt.padded(), _read_padding(facts)
    if not places:
        return None
    message = (
        f"The model read {len(places)} × {facts.token(row[places[0]])} of padding as text, because "
        "no attention mask hides it. Pass the tokenizer's attention_mask with the ids"
        f"{'' if facts.trace.prompt.source else ', and pad on the left'}."
    )
    dropped = {*places, *dict(facts.trace.prompt.masked)}
    kept = [token_id for position, token_id in enumerate(row) if position not in dropped]
    return facts.about_prompt("padding", message, places, kept)


def _read_padding(facts: Evidence) -> list[int]:
    """The positions of pad tokens at either end that no mask hid."""
    prompt, known = facts.trace.prompt, facts.trace.conventions
    if prompt.unmasked or prompt.masked:
        return list(prompt.unmasked)
    ids, pad = facts.trace.prompt_ids, known.pad_id
    if pad not in facts.trace.vocabulary.special_ids or set(ids) <= {pad}:
        return []
    left, right = _count_leading(ids, {pad}), _count_leading(reversed(ids), {pad})
    # A pad token that is also BOS or EOS may come once, and a second BOS has its own kind.
    ends = pad in (*known.model_eos_ids, known.tokenizer_eos_id)
    left = 0 if left <= (2 if pad == known.bos_id else ends) else left
    right = 0 if right <= ends else right
    return [*range(left), *range(len(ids) - right, len(ids))]


def double_bos(facts: Evidence) -> Finding | None:
    ids, bos = facts.trace.prompt_ids, facts.trace.conventions.bos_id
    count = _count_leading(ids, {bos})
    if count < 2 or bos not in facts.trace.vocabulary.special_ids or _read_padding(facts):
        return None
    message = (
        f"The prompt's ids start {ids[: count + 1]}: the BOS token {facts.token(ids[0])} comes "
        f"{count} times, and the model was trained with one. Text from a chat template has its "
        "own, so tokenize it with add_special_tokens=False."
    )
    given, mark = facts.trace.prompt.given, facts.spelled(ids[:1])
    as_text = isinstance(given, str) and given.startswith(mark * count)
    repaired = given[len(mark) * (count - 1) :] if as_text else ids[count - 1 :]
    return facts.about_prompt("double_bos", message, facts.places[1:count], repaired)


def trailing_space(facts: Evidence) -> Finding | None:
    trace, known, ids = facts.trace, facts.trace.conventions, facts.trace.prompt_ids
    piece = trace.vocabulary.piece
    count = len(list(takewhile(lambda i: set(piece(i)) == set(b" "), reversed(ids))))
    if not count or trace.prompt.source or trace.unrepeatable:
        return None
    before = facts.spelled(ids[:-count])
    if not before or before[-1].isspace():  # an indent
        return None
    if known.chat and facts.spelled(ids).endswith(known.chat.opener or known.chat.user_end or "\0"):
        return None  # the model was trained on its template's own space
    joins = known.space_joins_words
    if not (
        any(piece(i)[:1] == b" " and piece(i).strip() for i in ids) if joins is None else joins
    ):
        return None
    message = (
        f"The prompt ends in a space, which became a token of its own (id {ids[-1]}). This "
        "tokenizer puts the space at the start of a word, so no ordinary word can come next."
    )
    if favourites := facts.favourites(0, 1):
        [(first, prob)] = favourites.items()
        message += f" The model's first choice there is {facts.token(first)}, with {percent(prob)}."
        if known.space_joins_digits is False and piece(first).isdigit():
            # Where digits stand alone, that is how any number starts, as after "2 + 2 =".
            if not before[-1].isalpha() and any(map(str.isdigit, before)):
                return None
            message += " Keep the space only if a number has to follow."
    return facts.about_prompt(
        "trailing_space", message, facts.places[-count:], _trimmed(facts, count)
    )


def unknown_tokens(facts: Evidence) -> Finding | None:
    prompt, vocabulary = facts.trace.prompt, facts.trace.vocabulary
    ids = prompt.input_ids
    unknown = {i for i in vocabulary.special_ids.intersection(ids) if vocabulary.piece(i) in _UNK}
    known = facts.trace.conventions
    unknown -= {known.pad_id, known.bos_id, *known.model_eos_ids}  # it can have a second job
    places = [at for at, token_id in enumerate(ids) if token_id in unknown]
    if not places:
        return None
    before = shortened(facts.spelled(ids[max(places[0] - 4, 0) : places[0]]).strip(), 40)
    message = (
        f"The vocabulary cannot spell {plural(len(places), 'place')} in the prompt, first after "
        f"“{before}”. The model reads {facts.token(ids[places[0]])} there, and never sees the text."
    )
    return Finding("unknown_tokens", message, (), {}, True, tuple(places))


def _trimmed(facts: Evidence, count: int) -> Any:
    """The prompt in the form that it was given, without its last `count` tokens of spaces."""
    given: Any = facts.trace.prompt.given
    if isinstance(given, str) and given.endswith(" "):
        return given.rstrip(" ")
    content = given[-1].get("content") if facts.trace.prompt.is_chat else None
    if isinstance(content, str) and content.endswith(" "):
        return [*given[:-1], given[-1] | {"content": content.rstrip(" ")}]
    return facts.trace.prompt_ids[:-count]


def _count_leading(items: Iterable[int], among: Any) -> int:
    """How many of the first items are among these."""
    return len(list(takewhile(among.__contains__, items)))
