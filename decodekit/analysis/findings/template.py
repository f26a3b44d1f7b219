"""A chat template that is missing, unfinished, another model's, or put on a base model."""

import re
from itertools import accumulate

from decodekit.analysis.findings import markup
from decodekit.analysis.findings.base import Evidence, Finding
from decodekit.analysis.findings.endings import TURN_ENDS
from decodekit.analysis.findings.loops import longest_loop
from decodekit.checks.wording import listing, percent, plural
from decodekit.tokens.conventions import ChatFormat

_KIND = "chat_template"
_FINISHED = 0.02  # the chance of a sentence's end, from which a text is taken to be a request
_LONG_PROMPT = 256  # tokens; under that, another template can explain a shorter one
_MID_SENTENCE = re.compile(r"[\w,] *\Z")
_USE_TEMPLATE = "tokenizer.apply_chat_template(messages, add_generation_prompt=True)"


def prompt_cut(facts: Evidence) -> Finding | None:
    """No rerun can bring back what was cut, and closing the turn would only hide the loss."""
    trace, count = facts.trace, len(facts.trace.prompt_ids)
    if (read := trace.prompt_count) and _LONG_PROMPT <= read < 0.8 * count:
        message = f"The server read {read:,} of the prompt's {count:,} tokens. Raise its context."
        return Finding("prompt_cut", message, (), {})
    if dropped := trace.prompt.dropped:
        message = f"max_input_length dropped the prompt's first {plural(dropped, 'token')}."
        fits = count + dropped < ((trace.model and trace.model.context_length) or 0)
        changes = {"max_input_length": None} if fits else {}
        return Finding("prompt_cut", message, (), changes, trace.prompt.is_chat, (0,))
    if not (where := _cut_end(facts)):
        return None
    message = (
        f"The prompt of {count:,} tokens {where}, so part of it was cut off. Look for "
        "truncation=True, a max_length or a model_max_length where it is tokenized."
    )
    place = facts.places[-1 if where.startswith("ends") else 0]
    return Finding("prompt_cut", message, (), {}, True, (place,))


def _cut_end(facts: Evidence) -> str | None:
    """A phrase for the end at which a written-out chat was cut off, if it was."""
    trace, chat = facts.trace, facts.trace.conventions.chat
    if not chat or trace.prompt.is_chat or trace.prompt.source or trace.unrepeatable:
        return None
    text, count = facts.spelled(trace.prompt_ids), len(trace.prompt_ids)
    turns, end = markup.turns_in(text, chat), chat.user_end.strip()
    if not (turns and end):
        return None
    role, start, stop = turns[-1]
    # A turn that someone wrote by hand and left open ends with its sentence, at any length.
    is_round = count >= 32 and not (count % 16 and count % 50)
    if (
        role != "assistant"
        and stop == len(text)
        and (is_round or _MID_SENTENCE.search(text[start:]))
    ):
        return f"ends inside the {role}'s turn, which is never closed"
    opening = text[: turns[0][1]]
    starts_marked = markup.markers(opening.partition(end)[0].removeprefix(_bos(facts)))
    if end in opening and end != chat.reply_header and not starts_marked:
        return "starts inside a turn, whose beginning is missing"
    return None


def chat_template(facts: Evidence) -> Finding | None:
    trace, known = facts.trace, facts.trace.conventions
    if known.has_template is None or trace.unrepeatable or trace.prompt.source or not facts.places:
        return None
    text, chat = facts.spelled(trace.prompt_ids), known.chat
    if _cut_end(facts):
        return None
    if chat is None:
        return None if known.has_template else _without_template(facts, text)
    opened, asked = (_last(text, header) for header in (chat.reply_header, chat.user_header))
    # Base models are often published with their chat model's template, but end on another token.
    tuned = chat.end_id in (None, *known.model_eos_ids, *facts.ids) or not known.model_eos_ids
    if max(opened, asked) < 0:
        if trace.prompt.is_chat or trace.prompt.dropped or not chat.reply_header:
            return None
        return _not_used(facts, text, chat) if tuned else _without_template(facts, text)
    if not tuned and (finding := _untrained_template(facts, text, chat)):
        return finding
    closed = any(end.strip() and _ends(text, end) for end in (chat.user_end, chat.reply_end))
    if chat.opener and (closed or asked > opened) and not _ends(text, chat.opener):
        return _not_opened(facts, text, chat, closed)
    return _wrapped_twice(facts, text, chat, asked, opened) or _replaced(facts, text, chat)


def _replaced(facts: Evidence, text: str, chat: ChatFormat) -> Finding | None:
    """The template is not the one that the model learnt, so it writes on past its turn."""
    ends = [facts.spelled([i]) for i in facts.trace.conventions.model_eos_ids]
    own = next((end for end in ends if end.encode() in TURN_ENDS), None)
    header = chat.user_header.strip()
    if not (own and header) or own in text or header not in facts.sequence.text:
        return None
    message = (
        f"The model ends a turn with “{own}”, which this template never writes, and it went on to "
        f"a turn of its own after “{markup.shown(header)}”. Use the template that came with it."
    )
    return Finding(_KIND, message, (), {}, True, tuple(facts.places))


def _not_used(facts: Evidence, text: str, chat: ChatFormat) -> Finding:
    own = f"“{markup.shown(chat.reply_header)}”"
    spans = markup.chat_markers(text)
    if spans:
        message = (
            f"The prompt is marked up with {_named(text, spans)}, which is another model's "
            f"template. This model's replies start after {own}, and the prompt has none."
        )
    else:
        message = (
            f"This is a chat model, whose replies start after {own}, but none of the prompt's "
            f"{len(facts.places)} tokens comes from its template."
        )
    favourites, eos = facts.favourites(0, 20), facts.trace.conventions.model_eos_ids
    if ending := sum(prob for i, prob in favourites.items() if i in eos):
        message += f" The model gives EOS {percent(ending)} at the first step."
    breaks = (p for i, p in favourites.items() if facts.spelled([i])[:1] in tuple(".?!\n"))
    # A chat model can still be asked to carry on a sentence.
    request = spans or not _MID_SENTENCE.search(text) or ending + sum(breaks) >= _FINISHED
    messages = markup.messages(text, spans) if spans else markup.messages(_plain(facts), [])
    return facts.about_prompt(
        _KIND,
        f"{message} Use {_USE_TEMPLATE}.",
        _positions(facts, spans) or facts.places,
        messages,
        alarm=bool(request),
    )


def _not_opened(facts: Evidence, text: str, chat: ChatFormat, closed: bool) -> Finding:
    message = (
        f"The prompt does not open the assistant's turn: it lacks “{markup.shown(chat.opener)}” at "
        "its end, so the model has to write that itself."
    )
    for first, prob in facts.favourites(0, 1).items():
        message += f" Its first choice is {facts.token(first)}, with {percent(prob)}."
    given = facts.trace.prompt.given
    start = given if isinstance(given, str) else text
    end = chat.user_end if not closed or _ends(text, chat.user_end) else chat.reply_end
    last = facts.trace.prompt_ids[-1]
    # Some templates add a token, such as EOS, when no reply is to come.
    if last in facts.trace.vocabulary.special_ids and facts.spelled([last]) not in end:
        start = start.rstrip().removesuffix(facts.spelled([last]))
    start = start.rstrip().removesuffix(end.strip())
    cure = "Pass add_generation_prompt=True, and check that the template acts on it."
    return facts.about_prompt(
        _KIND,
        f"{message} {cure}",
        facts.places[-1:],
        start + end + chat.opener,
    )


def _wrapped_twice(
    facts: Evidence, text: str, chat: ChatFormat, asked: int, opened: int
) -> Finding | None:
    """The right template, around a message that is itself marked up as a chat."""
    header = chat.user_header.strip()
    if not 0 <= asked < opened or not text.startswith(header, asked):
        return None
    start = asked + len(header)
    content = text[start:opened].rstrip().removesuffix(chat.user_end.strip())
    spans = markup.chat_markers(content)
    if not spans or content[: spans[0][0]].strip():
        return None
    message = (
        f"Inside this model's template, the last message has another one: {_named(content, spans)}."
        " Give apply_chat_template the bare message."
    )
    bare = "\n\n".join(turn["content"] for turn in markup.messages(content, spans))
    repaired = text[:start] + text[start:].replace(content.strip(), bare, 1)
    positions = _positions(facts, [(start + a, start + b) for a, b in spans])
    return facts.about_prompt(_KIND, message, positions, repaired)


def _without_template(facts: Evidence, text: str) -> Finding | None:
    spans, known = markup.chat_markers(text), facts.trace.conventions
    # A model that stops on one of these markers was trained on them, whatever its tokenizer says.
    if not spans or not set(known.model_eos_ids).isdisjoint(facts.trace.prompt_ids[1:]):
        return None
    reason = (
        "it does not end on any of them" if known.has_template else "its tokenizer has no template"
    )
    return _on_base_model(facts, text, spans, reason)


def _untrained_template(facts: Evidence, text: str, chat: ChatFormat) -> Finding | None:
    """A chat model's config can merely lack its end token, so more evidence is needed."""
    known = facts.trace.conventions
    borrowed = known.tokenizer_eos_id not in known.model_eos_ids
    ended = not set(known.model_eos_ids).isdisjoint(facts.ids)
    spans = markup.markers(text)
    if not spans or not (borrowed or ended or longest_loop(facts.ids, True)):
        return None
    reason = (
        f"the template ends a turn with id {chat.end_id}, and the model ends on "
        f"{listing([str(i) for i in known.model_eos_ids])}"
    )
    return _on_base_model(facts, text, spans, reason)


def _on_base_model(facts: Evidence, text: str, spans: list[markup.Span], reason: str) -> Finding:
    positions = _positions(facts, spans)
    message = (
        f"The prompt has chat markers ({_named(text, spans)}, in {len(positions)} of its "
        f"{len(facts.places)} tokens), but this is a base model: {reason}. Load its chat version, "
        "or give it plain text to continue."
    )
    return facts.about_prompt(
        _KIND, message, positions, markup.transcript(markup.messages(text, spans))
    )


def _bos(facts: Evidence) -> str:
    """The BOS that a tokenizer adds in front of a cut prompt, unless it also opens each turn."""
    bos, chat = facts.trace.conventions.bos_id, facts.trace.conventions.chat
    mark = "" if bos is None else facts.spelled([bos])
    return "" if chat and mark in chat.user_header else mark


def _plain(facts: Evidence) -> str:
    special = facts.trace.vocabulary.special_ids
    return facts.spelled(i for i in facts.trace.prompt_ids if i not in special)


def _named(text: str, spans: list[markup.Span]) -> str:
    return listing([f"“{name}”" for name in dict.fromkeys(text[a:b] for a, b in spans)][:3])


def _last(text: str, marker: str) -> int:
    """Where the marker last starts, or -1. Tokenizers differ in the spaces around one."""
    pattern = r"\s*".join(map(re.escape, "".join(marker.split())))
    return max((found.start() for found in re.finditer(pattern, text) if pattern), default=-1)


def _ends(text: str, marker: str) -> bool:
    return "".join(text.split()).endswith("".join(marker.split()))


def _positions(facts: Evidence, spans: list[markup.Span]) -> list[int]:
    """The prompt tokens that overlap these spans of its text."""
    ids, piece = facts.trace.prompt_ids, facts.trace.vocabulary.piece
    # A character is counted at its first byte.
    ends = list(accumulate(sum(byte & 0xC0 != 0x80 for byte in piece(i)) for i in ids))
    marked = {index for start, stop in spans for index in range(start, stop)}
    tokens = zip(facts.places, [0, *ends], ends, strict=False)
    return [place for place, start, end in tokens if not marked.isdisjoint(range(start, end))]
