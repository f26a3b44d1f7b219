"""`from_text`: a text becomes a `Trace`, with the model's own figures for each token."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Unpack

from decodekit.checks import limits, values
from decodekit.config.options import Keywords
from decodekit.config.plan import make_plan, wanted_steps
from decodekit.config.settings import UNKNOWN, Settings
from decodekit.loop import prepare
from decodekit.models.base import Model
from decodekit.recorders.given import Output, follow, with_seed, with_unknown, with_values
from decodekit.recorders.text.pasted import read_pasted
from decodekit.recorders.text.tokens import find_tokens
from decodekit.results.row import Row
from decodekit.tokens.prefix import Prefix, Prompt
from decodekit.trace import Trace

TEXT = "text"  # the origin of a setting that only the text shows
_ENDINGS = {None: "unknown", True: "eos", False: "length"} | {
    reason: reason for reason in ("eos", "stop", "length")
}
_EXTRA_TOKENS = 32  # that a rerun or a fork may add, where the limit is unknown
_NOT_FOR_A_TEXT = ("num_beams", "num_return_sequences", "forced_token_ids")


def from_text(
    model: Model,
    prompt: Any,
    text: str,
    ended: bool | str | None = None,
    *,
    settings: Settings | None = None,
    **given: Unpack[Keywords],
) -> Trace:
    """Open a text that followed this prompt, in the tokens that the model probably meant.

    `ended` is True or "eos" if the model ended it, False or "length" if it was cut off, and "stop"
    for a stop string. Settings that are not given are unknown, unless a preset is named.
    """
    values.text("the text", text)
    limits.check("The number of characters in the text", len(text), limits.PROMPT_CHARACTERS)
    if not isinstance(ended, bool | str | None) or ended not in _ENDINGS:
        raise ValueError(
            f'ended must be True, False, "eos", "stop" or "length", not {ended!r:.40}.'
        )
    stated = with_seed(Settings.merge(settings, given))
    for name in _NOT_FOR_A_TEXT:
        if getattr(stated, name) != getattr(Settings(), name):
            raise ValueError(f"{name} does not apply to one given text. Leave it out.")
    is_known = stated.preset is not None and stated.origin("do_sample") != UNKNOWN
    plan, encoded = prepare(model, prompt, stated)
    stated = plan.settings if is_known else with_unknown(plan.settings)
    pasted = read_pasted(text, encoded, model.vocabulary, stated.eos_token_id)
    reason, ends = _ENDINGS[ended], stated.eos_token_id
    if pasted.end_id is not None:
        reason, ends = "eos", (pasted.end_id,)
    if reason == "eos" and not ends:
        raise ValueError('The model has no eos_token_id to end on. Pass one, or ended="stop".')
    if not pasted.text and reason != "eos":
        raise ValueError("The text is empty. If the model ended it at once, pass ended=True.")
    output, assumed = output_of(model, encoded, stated, pasted.text, reason, ends)
    stated = _with_length(stated, encoded, output)
    plan = make_plan(stated, model.vocabulary, len(encoded.ids), model.context_length)
    run, sequences = follow(plan, encoded, [output])
    if not is_known:
        known = (
            "Settings that were not given are" if {*stated.given} - {"seed"} else "The settings are"
        )
        assumed.append(f"{known} unknown, so the figures leave out what they did.")
    return replace(
        Trace.of(run, model),
        sequences=sequences,
        engine="an unknown engine",
        notes=(*pasted.assumed, *assumed),
        tokens_from="model",
        has_settings=is_known,
    )


def output_of(
    model: Model, prompt: Prompt, settings: Settings, text: str, reason: str, ends: Sequence[int]
) -> tuple[Output, list[str]]:
    """The text's tokens and rows, and what was assumed. With "eos", one of `ends` follows."""
    root, vocabulary, assumed = Prefix.root(prompt), model.vocabulary, []
    then = list(ends[:1]) if reason == "eos" else []
    hidden = vocabulary.special_ids.difference(settings.eos_token_id)
    options: dict[str, Any] = {"then": then, "may_lack_space": True, "may_hide": hidden}
    ids = find_tokens(model, root, text, **options) if text else []
    if then and ends[1:]:
        *_, last = model.cache.rows_along(root.extend_by(ids + then))
        then = [max(ends, key=lambda i: max(-math.inf, last.score(i)))]
    labels = {
        i: vocabulary.piece(i).decode(errors="replace") for i in {*ids} & vocabulary.special_ids
    }
    unshown = [i for i, name in labels.items() if name not in text]
    if unshown:
        names = ", ".join(f"“{labels[i]}”" for i in unshown)
        assumed.append(f"The text does not show {names}, which the model is taken to have written.")
    spelled = vocabulary.spell(i for i in ids if i not in unshown).decode(errors="replace")
    spelled = spelled if len(labels) > len(unshown) else vocabulary.decode(ids)
    if spelled == f" {text}":
        assumed.append("The model is taken to have written a space first, which the text has lost.")
    elif spelled.strip(" ") != text.strip(" "):
        assumed.append("The model has no tokens for some of the text, so that part is changed.")
    return Output(ids + then, _rows(model, root.extend_by(ids + then)), reason, spelled), assumed


def _rows(model: Model, last: Prefix) -> Iterator[Row]:
    """A server is asked for more of a row until it lists the token."""
    for node, row in zip(last.path(), model.cache.rows_along(last), strict=True):
        while node.parent and math.isnan(row.score(node.token_id)) and not row.is_whole:
            longer = model.cache.fetch_more(node.parent, row, 16 * row.entries, False)
            if longer is row:
                break
            row = longer
        yield row


def _with_length(settings: Settings, prompt: Prompt, output: Output) -> Settings:
    count = len(output.token_ids)
    if not (settings.given.get("max_new_tokens") or settings.given.get("max_length")):
        room = 0 if output.finish_reason == "length" else _EXTRA_TOKENS
        return with_values(settings, {"max_new_tokens": count + room}, TEXT)
    if count > (limit := wanted_steps(settings, len(prompt.ids))):
        raise ValueError(f"The text has {count:,} tokens, but the settings allow {limit:,}.")
    return settings
