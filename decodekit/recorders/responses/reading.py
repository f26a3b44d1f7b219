"""`from_response`: a logged reply becomes a `Trace`, through the one loop."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

from decodekit.backends.server.model import LOGGED
from decodekit.checks import limits
from decodekit.checks.wording import plural, warn
from decodekit.config.plan import inherit, make_plan, wanted_steps
from decodekit.config.settings import Settings
from decodekit.engines.vllm import with_extra_body
from decodekit.models.base import Model, check_model
from decodekit.models.identity import UNKNOWN_IDENTITY
from decodekit.recorders.given import follow, with_seed, with_unknown, with_values
from decodekit.recorders.responses.exchanges import Exchange, exchanges, request_in
from decodekit.recorders.responses.formats import field_errors
from decodekit.recorders.responses.outputs import Outputs, from_entries, from_split, without_echo
from decodekit.recorders.responses.prompt import read_prompt
from decodekit.recorders.responses.reply import Choice
from decodekit.recorders.responses.scanning import Found, Skipped
from decodekit.recorders.responses.sources import values_in
from decodekit.recorders.responses.stated import read_stated, row_mapper
from decodekit.recorders.text.reading import output_of
from decodekit.tokens.prefix import Prompt
from decodekit.trace import Trace

REPLY = "reply"  # the origin of a setting that only the reply shows
_MAX_CHUNKS = 4 * limits.OPEN_ENDED_STEPS
_ENDINGS = {
    "error": "The server ended the reply with an error",
    "content_filter": "A content filter ended the reply",
}


def from_response(response: Any, request: Any = None, model: Model | None = None) -> Trace:
    """Open one reply that has log-probabilities, of a server or a hosted API. Nothing is run.

    Both it and its `request` can be a file, JSON, a dict or the client's object. A stream is its
    chunks, or its events as text. `model` gives the tokens their ids, so that they can be compared.
    """
    if model is not None:
        check_model(model)
    exchange, notes = _only_reply(response)
    if request is not None:
        exchange = exchange._replace(request=_only_request(request), is_whole_request=True)
    choices = exchange.reply.choices.values()
    with _reply_errors():
        has_entries = any(choice.positions() for choice in choices)
    if not has_entries:
        endings = "".join(f"{ending} " for ending in map(_ending_note, choices) if ending)
        raise ValueError(
            f"{endings}The reply has no log-probabilities. Set {exchange.reply.logprobs_fields} in "
            "the request, or open its text with dk.read_log([reply])[0]."
        )
    trace, lost = trace_of(exchange, model)
    for message in lost:
        warn(message)
    return replace(trace, notes=(*trace.notes, *notes))


def trace_of(
    exchange: Exchange, model: Model | None, uses_entries: bool = True
) -> tuple[Trace, list[str]]:
    """The trace, and what was left out of its settings. Without entries, it reads the text."""
    settings, has_settings, notes, lost = read_stated(exchange)
    settings = inherit(with_seed(settings), model.generation_config if model else {})
    settings = settings if has_settings else with_unknown(settings)
    reply, request = exchange.reply, with_extra_body(exchange.request)
    with _reply_errors():
        choices = reply.sorted_choices
        with_logprobs = [choice for choice in choices if uses_entries and choice.positions()]
        if with_logprobs and (lacking := len(choices) - len(with_logprobs)):
            notes.append(f"The trace leaves out {plural(lacking, 'choice')} with no entries.")
        choices = with_logprobs or choices
        if choices[1:] and not settings.sampling:
            choices = choices[:1]
            notes.append("The request is greedy, so only the first choice is kept.")
        vocabulary = model.vocabulary if model else None
        found = (
            from_entries(reply, request, choices, settings, vocabulary) if with_logprobs else None
        )
        size = model.vocab_size if model else found and found.has_ids and found.vocabulary.size
        prompt, count, caveats = read_prompt(reply, request, model, size or None)
        tokens_from = "engine"
        if not found:
            found, tokens_from = _from_texts(exchange, choices, settings, model, prompt)
    settings = _with_reply_values(settings, found, is_exact=tokens_from == "engine")
    plan = make_plan(settings, found.vocabulary, len(prompt.ids))
    if tokens_from == "model":
        run, sequences = follow(plan, prompt, found.outputs)
    else:
        engine = reply.engine if with_logprobs else ""
        plan, map_rows, remarks = row_mapper(plan, engine, has_settings, found.has_ids)
        (run, sequences), notes = follow(plan, prompt, found.outputs, map_rows), notes + remarks
    trace = replace(
        Trace.of(run, model) if model else Trace(plan, prompt, tuple(run.steps), (), ""),
        sequences=sequences,
        engine=reply.engine,
        notes=(*filter(None, map(_ending_note, choices)), *caveats, *notes, *lost, *found.notes),
        tokens_from=tokens_from,  # type: ignore[arg-type]
        has_settings=has_settings,
        has_vocabulary=model is not None,
        prompt_count=count,
        model=model if prompt.ids else None,
    )
    if tokens_from == "model":
        return trace, lost
    name = reply.model_name or "An unnamed model"
    # The model that is given need not be the one that answered.
    facts: dict[str, Any] = {"identity": UNKNOWN_IDENTITY, "logits_from": "reply"}
    return replace(trace, model_name=name + LOGGED, served_name=name, **facts), lost


def _from_texts(
    exchange: Exchange,
    choices: list[Choice],
    settings: Settings,
    model: Model | None,
    prompt: Prompt,
) -> tuple[Outputs, str]:
    """The model can say how likely a text is only if it has all that came before."""
    texts = [without_echo(exchange.reply, exchange.request, choice.written) for choice in choices]
    reasons = [choice.reason for choice in choices]
    if not (model and prompt.ids) or any(choice.calls or choice.reasoning for choice in choices):
        found = from_split(texts, reasons, model.vocabulary if model else None)
        if any(choice.written != choice.text for choice in choices):
            found.notes.append("Its tool calls, or its reasoning, are written out as text.")
        return found, "split"
    outputs, notes = [], [f"The reply has no log-probabilities, so these are {model.name}'s."]
    for text, reason in zip(texts, reasons, strict=True):
        # With no stop strings, "stop" can only mean that the model wrote EOS.
        is_known = exchange.is_whole_request and settings.eos_token_id and not settings.stop_strings
        reason = "eos" if reason == "stop" and is_known else reason
        reason = "stop" if reason == "eos" and not settings.eos_token_id else reason
        output, assumed = output_of(model, prompt, settings, text, reason, settings.eos_token_id)
        outputs.append(output)
        notes += [note for note in assumed if note not in notes]
    return Outputs(outputs, model.vocabulary, True, [], notes), "model"


def _with_reply_values(settings: Settings, found: Outputs, is_exact: bool) -> Settings:
    """Add what the reply shows. `is_exact` is False if its text was tokenised here."""
    if len(found.outputs) != settings.num_return_sequences:
        settings = settings.replace(num_return_sequences=len(found.outputs))
    shown: dict[str, Any] = {}
    if set(found.ends) - set(settings.eos_token_id):
        shown["eos_token_id"] = tuple(dict.fromkeys([*settings.eos_token_id, *found.ends]))
    longest, limit = (
        max(len(output.token_ids) for output in found.outputs),
        wanted_steps(settings, 0),
    )
    is_cut = any(output.finish_reason == "length" for output in found.outputs)
    if "max_new_tokens" not in settings.given:
        if is_cut or longest >= limit:
            shown["max_new_tokens"] = max(longest + (not is_cut), settings.min_new_tokens, 1)
    elif longest > limit and is_exact:
        raise ValueError(
            f"The reply has {longest:,} tokens, but the request allows {limit:,}. Is it another "
            "reply's request?"
        )
    return with_values(settings, shown, REPLY)


def _ending_note(choice: Choice) -> str:
    what = _ENDINGS.get(choice.finish_reason or "")
    return f"{what}{f': {choice.error}'.rstrip('.') * bool(choice.error)}." if what else ""


@contextmanager
def _reply_errors() -> Iterator[None]:
    try:
        with field_errors():
            yield
    except ValueError as error:
        raise ValueError(f"Could not read the reply: {str(error).rstrip('.')}.") from None


def _only_reply(source: Any) -> tuple[Exchange, list[str]]:
    found, skipped = [], []
    for item in exchanges(_limited(source, "reply")):
        found += [item] if isinstance(item, Exchange) else []
        skipped += [item] if isinstance(item, Skipped) else []
        if len(found) > 2 or len(skipped) > 1000:
            break
    found.sort(key=lambda exchange: exchange.line)
    if found[1:]:
        is_cut = any(c.finish_reason == "cancelled" for c in found[0].reply.choices.values())
        raise ValueError(
            f"This holds several replies{', the first of them cut short' * is_cut}. Pass one of "
            "them, or read them all with dk.read_log."
        )
    if not found and not skipped:
        raise ValueError("The reply is empty.")
    if not found:
        reason = skipped[0].reason.rstrip(".")
        raise ValueError(
            f"The reply {reason[3:]}."
            if reason[:3] == "it "
            else f"Could not read the reply: {reason}."
        )
    return found[0], [f"Line {line} is left out: {reason}." for line, reason in skipped[:3]]


def _only_request(source: Any) -> Mapping[str, Any]:
    found = list(islice(_limited(source, "request"), 2))
    for item in found:
        if isinstance(item, Skipped):
            raise ValueError(f"Could not read the request: {item.reason}.")
    request = request_in(found[0][1]) if len(found) == 1 else None
    if request is None:
        raise ValueError(
            "The request is empty." if not found else "Expected one request, as a dict."
        )
    return request


def _limited(source: Any, what: str) -> Iterator[Found | Skipped]:
    size = 0

    def on_read(more: int) -> None:
        nonlocal size
        if (size := size + more) > 2 * limits.REPLY_CHARACTERS:
            raise OverflowError

    try:
        for count, item in enumerate(values_in(source, on_read), 1):
            limits.check(f"The number of chunks in the {what}", count, _MAX_CHUNKS)
            yield item
    except OverflowError:
        raise ValueError(
            f"The {what} is too large; the limit is {limits.REPLY_CHARACTERS:,} characters."
        ) from None
