"""`from_response`: a logged reply becomes a `Trace`, through the one loop."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from decodekit.backends.server.model import LOGGED
from decodekit.checks.wording import plural
from decodekit.config.options import setting_ids
from decodekit.config.plan import Plan, inherit, make_plan, wanted_steps
from decodekit.config.settings import RANDOM, Settings
from decodekit.engines.reading import read_settings
from decodekit.engines.vllm import with_extra_body
from decodekit.loop import Run
from decodekit.models.base import Model, check_model
from decodekit.models.identity import UNKNOWN_IDENTITY
from decodekit.recorders.responses.formats import Choice, Reply, read_reply
from decodekit.recorders.responses.prompt import read_prompt
from decodekit.recorders.responses.sources import documents
from decodekit.recorders.responses.tokens import Logged, TokenTable
from decodekit.results.partial_row import PartialRow
from decodekit.search.base import Pick
from decodekit.stages.filters import Xtc
from decodekit.trace import Trace

REPLY = "reply"  # the origin of a setting that only the reply shows
_UNKNOWN_SETTINGS = (
    "The settings are unknown without request=, so only the model's own probabilities are shown."
)


def from_response(response: Any, request: Any = None, model: Model | None = None) -> Trace:
    """Open a reply of OpenAI's chat or completions, llama-server or Ollama. Nothing is run.

    Both it and its `request` can be a file, JSON, a dict or the client's object. A stream is its
    chunks, or its events as text. `model` gives the tokens their ids, so that they can be compared.
    """
    if model is not None:
        check_model(model)
    reply = read_reply(documents(response, "reply"))
    asked = _request(request)
    settings, notes = _settings(reply, asked)
    choices = _choices(reply, settings, notes)
    table = TokenTable(choices, model.vocabulary if model else None)
    routes = [list(table.logged(choice)) for choice in choices]
    prompt, count, caveats = read_prompt(
        reply, asked, model, table.size if table.real_ids else None
    )
    ends = [r[-1].token_id for c, r in zip(choices, routes, strict=True) if _wrote_eos(c, settings)]
    settings = _fitted(settings, model, choices, routes, ends)
    plan = make_plan(settings, table.vocabulary(ends), len(prompt.ids))
    run = Run(plan, prompt, observer=lambda step, scores: step)
    _feed(run, routes, _unknowable(plan, table, notes))
    sequences = tuple(
        replace(sequence, finish_reason=_reason(choice, sequence.token_ids[-1] in ends))
        for sequence, choice in zip(run.search.sequences(), choices, strict=True)
    )
    if any(c.text.strip() != s.text.strip() for c, s in zip(choices, sequences, strict=True)):
        notes.append("The text is that of the reply's tokens, which differs from its content.")
    if gaps := sum(not logged.row.entries for route in routes for logged in route):
        notes.append(f"The reply has no probabilities for {plural(gaps, 'token')} of its text.")
    return replace(
        Trace.of(run, model) if model else Trace(plan, prompt, tuple(run.steps), (), ""),
        sequences=sequences,
        model_name=reply.model_name + LOGGED,
        engine=reply.engine,
        notes=(*caveats, *notes),
        identity=UNKNOWN_IDENTITY,  # the model that is given need not be the one that answered
        logits_from="reply",
        served_name=reply.model_name,
        has_settings=bool(reply.settings or asked),
        has_vocabulary=model is not None,
        prompt_count=count,
        model=model if prompt.ids else None,
    )


def _request(request: Any) -> Mapping[str, Any]:
    found = [{}] if request is None else documents(request, "request")
    if len(found) > 1:
        raise ValueError(f"Expected one request, not {len(found):,}.")
    return with_extra_body(found[0])


def _settings(reply: Reply, request: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """What llama-server reports has its defaults filled in, so it outranks the request."""
    if source := reply.settings or request:
        return read_settings(source, reply.engine), []
    return Settings(), [_UNKNOWN_SETTINGS]


def _choices(reply: Reply, settings: Settings, notes: list[str]) -> list[Choice]:
    choices = [choice for _, choice in sorted(reply.choices.items()) if choice.positions]
    if lacking := len(reply.choices) - len(choices):
        notes.append(f"The trace leaves out {plural(lacking, 'choice')} with no log-probabilities.")
    if len(choices) > 1 and not settings.sampling:
        notes.append("The request is greedy, so only the first choice is kept.")
        return choices[:1]
    return choices


def _wrote_eos(choice: Choice, settings: Settings) -> bool:
    """Whether its last token ended the text, and is no part of it or of a stop string."""
    *before, last = (position.chosen.piece for position in choice.positions)
    if choice.finish_reason not in ("stop", "eos"):
        return False
    if not last:
        return last is not None
    unwritten = b"".join(filter(None, before)) == choice.text.encode(errors="replace")
    return unwritten and not any(stop.encode() in last for stop in settings.stop_strings)


def _fitted(
    settings: Settings,
    model: Model | None,
    choices: Sequence[Choice],
    routes: Sequence[Sequence[Logged]],
    ends: Sequence[int],
) -> Settings:
    """Add what the model's config and the reply show."""
    if len(choices) != settings.num_return_sequences:
        settings = settings.replace(num_return_sequences=len(choices))
    if settings.seed is None:  # it only keys the draws that a comparison makes
        settings = settings.inherit({**settings.inherited, "seed": (0, RANDOM)})
    settings = inherit(settings, model.generation_config if model else {})
    shown: dict[str, Any] = {}
    if set(ends) - set(settings.eos_token_id):
        shown["eos_token_id"] = tuple(dict.fromkeys([*settings.eos_token_id, *ends]))
    longest, limit = max(map(len, routes)), wanted_steps(settings, 0)
    cut = any(choice.finish_reason == "length" for choice in choices)
    if "max_new_tokens" in settings.given and longest > limit:
        raise ValueError(
            f"The reply has {longest:,} tokens, but the request allows {limit:,}. Is it another "
            "reply's request, or does the reply echo the prompt?"
        )
    if "max_new_tokens" not in settings.given and (cut or longest >= limit):
        shown["max_new_tokens"] = longest + (not cut)
    return settings.inherit({**settings.inherited, **{k: (v, REPLY) for k, v in shown.items()}})


def _unknowable(plan: Plan, table: TokenTable, notes: list[str]) -> list[int]:
    """The places of the stages whose effect cannot be worked out."""
    places = []
    for place, stage in enumerate(plan.stages):
        named = (list(ids) for name, ids in setting_ids(stage.parameters) if name != "eos_token_id")
        if isinstance(stage, Xtc) and stage.xtc_probability < 1:
            notes.append("The reply does not say at which steps XTC acted.")
        elif not table.real_ids and any(named):
            notes.append(
                f"{stage.name} names tokens by id, so its effect is unknown without model=."
            )
        else:
            continue
        places.append(place)
    return places


def _feed(run: Run, routes: Sequence[Sequence[Logged]], unknown: list[int]) -> None:
    blank = PartialRow(run.plan.vocabulary.size)
    for t in range(max(map(len, routes))):
        live = [routes[sample] for sample in run.search.samples]
        picks = [Pick(row, r[t].token_id, stop=t == len(r) - 1) for row, r in enumerate(live)]
        run.advance([r[t].row for r in live], picks, {i: [blank] * len(live) for i in unknown})


def _reason(choice: Choice, wrote_eos: bool) -> str:
    return "eos" if wrote_eos else choice.finish_reason or "cancelled"
