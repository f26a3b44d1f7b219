"""One reply as a row of a log's table. This reads its text, and none of its log-probabilities."""

from typing import Any, NamedTuple

from decodekit.analysis.findings.symptoms import Written, first_symptom, text_of
from decodekit.engines.reading import SOURCES
from decodekit.recorders.responses.exchanges import Exchange
from decodekit.recorders.responses.formats import field_errors
from decodekit.recorders.responses.outputs import without_echo
from decodekit.recorders.responses.prompt import given_prompt
from decodekit.recorders.responses.reply import without_surrogates

_BEFORE = 2000  # characters of a prompt's end that a check may look at
_JSON_KEYS = ("json_schema", "guided_json", "format", "response_json_schema")
# The settings that get a column, if any request has them.
SETTINGS = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty"),
    *("presence_penalty", "dry_multiplier", "max_new_tokens"),
)
_SETTING_KEYS = {
    name: {key: spec.setting for key, spec in form.keys.items() if spec.setting in SETTINGS}
    for name, form in SOURCES.items()
}


class LogRow(NamedTuple):
    line: int
    text: str
    finish_reason: str
    finding: str | None
    message: str | None
    choice: int  # of several, the first that has a finding
    model: str | None
    engine: str
    prompt_tokens: int | None
    prompt_characters: int | None
    form: str
    settings: tuple[tuple[str, float], ...]


def row_of(exchange: Exchange) -> LogRow:
    line, reply, request, _ = exchange
    with field_errors():
        fields = SOURCES[reply.form].flatten(request) if request else request
        prompt = given_prompt(reply, request)
        messages = prompt if prompt and isinstance(prompt[0], dict) else ()
        size = sum([len(text_of(m)) for m in messages]) if messages else len(prompt)
        size = size if messages or isinstance(prompt, str) else 0
        before, must_be_json = _before(prompt, messages), any(map(fields.get, _JSON_KEYS))
        rows = []
        for place, choice in enumerate(reply.sorted_choices):
            text, reason = without_echo(reply, request, choice.written), choice.reason
            needs_json = must_be_json and not choice.calls
            found = first_symptom(Written(text, reason, messages, before, needs_json))
            message = found and f"{found.message} {choice.error}".strip()
            rows.append((text, reason, found and found.kind, message, place))
        keys, stated = _SETTING_KEYS[reply.form], reply.settings or fields
        settings = [
            (keys[k], v) for k, v in stated.items() if k in keys and type(v) in (int, float)
        ]
    model = reply.model_name or request.get("model")
    return LogRow(
        line,
        *next((row for row in rows if row[2]), rows[0]),  # the first choice with a finding
        model=without_surrogates(model) if isinstance(model, str) else None,
        engine=reply.engine,
        prompt_tokens=reply.prompt_length,
        prompt_characters=size or None,
        form=reply.form,
        settings=tuple(settings),
    )


def _before(prompt: Any, messages: Any) -> str:
    """The end of the text that the reply continues, if it continues one."""
    if messages:
        return text_of(messages[-1])[-_BEFORE:] if messages[-1]["role"] == "assistant" else ""
    return prompt[-_BEFORE:] if isinstance(prompt, str) else ""
