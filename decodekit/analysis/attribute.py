"""What in the prompt made it say that? Leave out each part, and see what the reply loses."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from decodekit.analysis.parts import PromptPart, parts_of
from decodekit.checks import limits
from decodekit.checks.values import Number, expect, one_of
from decodekit.checks.wording import warn
from decodekit.models.base import Model
from decodekit.models.prompts import encode_prompt
from decodekit.tokens.prefix import Prefix, Prompt
from decodekit.trace import Trace

_MOST_PARTS = 2048
_BATCH_ROWS, _BATCH_TOKENS, _BATCH_LOGITS = 8, 8192, 2**25


class Effects(NamedTuple):
    parts: list[PromptPart]
    prompts: list[Any]  # each without its part; None where there is no valid one
    by_step: Tensor  # [parts, steps]: the log-probability that each token loses, or NaN


def attribute(
    trace: Trace,
    step: int | None = None,
    by: Literal["message", "sentence"] = "message",
    *,
    sequence: int = 0,
) -> pd.DataFrame:
    """A row per part of the prompt. `effect` is the nats that the reply loses without that part.

    With `step`, it is what that one token loses. The figures are the model's own, before settings.
    """
    expect(trace, Trace, "a Trace")
    model, count = trace.require_model("Attribution"), len(trace.route(sequence))
    if not count:
        raise ValueError("The trace has no tokens to attribute.")
    if step is not None:
        count = Number(-count, count - 1, whole=True)("step", step) % count + 1
    if note := trace.model_mismatch():
        warn(note)
    work = measuring(trace, model, one_of("message", "sentence")("by", by), sequence, count)
    try:
        while True:
            next(work)
    except StopIteration as done:
        parts, _, by_step = done.value
    frame = pd.DataFrame([part[:3] for part in parts], columns=["text", "message", "role"])
    frame.insert(1, "effect", (by_step.sum(1) if step is None else by_step[:, -1]).tolist())
    return frame.rename_axis("part")


def measuring(
    trace: Trace, model: Model, by: str, sequence: int, count: int | None = None
) -> Generator[None, None, Effects]:
    """Each part's effect on the first `count` tokens. It yields after each pass of the model."""
    parts, ids = parts_of(trace, by), trace.sequences[sequence].token_ids[:count]
    limits.check("The number of parts in the prompt", len(parts), _MOST_PARTS)
    variants = [_encoded(trace, model, part, len(ids)) for part in parts]
    prompts = list(dict.fromkeys([trace.prompt, *filter(None, variants)]))
    model.cache.refresh()
    logprobs: dict[Prompt | None, Tensor] = {None: torch.full((len(ids),), torch.nan).double()}
    for batch in _batches(model, prompts, len(ids)):
        logprobs |= zip(batch, _along(model, batch, ids), strict=True)
        yield
    lost = [logprobs[trace.prompt] - logprobs[variant] for variant in variants]
    by_step = torch.stack(lost) if lost else torch.zeros(0, len(ids))
    return Effects(parts, [variant and variant.given for variant in variants], by_step)


def _encoded(trace: Trace, model: Model, part: PromptPart, count: int) -> Prompt | None:
    """The first version without the part that encodes, and leaves room for `count` tokens."""
    for given in part.without:
        try:
            prompt = encode_prompt(model, given, None, trace.settings.chat_template_kwargs)
        except ValueError:
            continue
        if len(prompt.ids) + count - 1 <= (model.context_length or torch.inf):
            return prompt
    return None


def _batches(model: Model, prompts: Sequence[Prompt], count: int) -> Iterator[Sequence[Prompt]]:
    """The whole prompt goes first and alone, and leaves its KV state for the others to share."""
    yield prompts[:1]
    size, longest = 1, max(len(prompt.ids) for prompt in prompts)
    if model.pads_rows:
        fitting = _BATCH_TOKENS // longest, _BATCH_LOGITS // max(count * model.vocab_size, 1)
        size = max(min(_BATCH_ROWS, *fitting), 1)
    yield from (prompts[start : start + size] for start in range(1, len(prompts), size))


def _along(model: Model, batch: Sequence[Prompt], ids: list[int]) -> list[Tensor]:
    """Each token's log-probability after each prompt."""
    if not batch[1:]:
        rows = model.cache.rows_along(Prefix.root(batch[0]).extend_by(ids), whole=True)
        return [torch.tensor([row.logprob(i) for row, i in zip(rows, ids, strict=True)]).double()]
    ends = [Prefix.root(prompt).extend_by(ids[:-1]) for prompt in batch]
    logprobs = model.cache.spans(ends, keep=len(ids)).float().log_softmax(-1)
    return list(logprobs[:, range(len(ids)), ids].cpu().double())
