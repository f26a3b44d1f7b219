"""`check_stage`: the mistakes that a new stage most often has."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from decodekit.checks.values import expect
from decodekit.stages.base import REMOVED, History
from decodekit.stages.own.custom import Custom
from decodekit.tokens.prefix import Prefix, Prompt
from decodekit.trace import Trace

_ROWS, _SIZE, _STEPS = 3, 1000, 4


def check_stage(stage: Any, trace: Trace | None = None) -> list[str]:
    """A sentence for each fault that a few calls show. An exception in the stage is raised.

    It is tried on the logits and tokens of `trace`, or else on random ones of 1,000 tokens.
    """
    expect(trace, Trace | None, "a Trace")
    if not callable(stage):
        raise ValueError(f"Expected a stage or a logits processor, not {type(stage).__name__}.")
    own = Custom.wrap(stage)
    if own.function is None:
        raise ValueError(f"The stage {own.name!r} is known only by its record. Pass the stage.")
    found = (fault for scores, history in _inputs(trace) for fault in _faults(own, scores, history))
    return [f"The stage {own.name} {fault}." for fault in dict.fromkeys(found)]


def _faults(stage: Custom, scores: Tensor, history: History) -> Iterator[str]:
    result = stage.call(copy := stage.fresh(), scores, history)
    longer = tuple(prefix.extend(prefix.token_id) for prefix in history.prefixes)
    both = torch.cat([result, stage.call(copy, scores, replace(history, prefixes=longer))])
    given = scores.clone()
    stage.bare_call(stage.fresh(), given, history)
    if not _same(given, scores):
        yield "writes to its input. That is a copy here, but transformers' own raw logits"
    if not (both < torch.inf).all():
        yield "returns NaN or +inf"
    elif not (both > REMOVED).any(-1).all():
        yield "removes every token"
    if not _same(result, stage.call(stage.fresh(), scores, history)):
        yield "gives two answers for one input, so its runs cannot be repeated"
        return
    for row, prefix in enumerate(history.prefixes):
        alike = scores[row].expand_as(scores), replace(history, prefixes=(prefix,) * _ROWS)
        if not _same(result[row], stage.call(stage.fresh(), *alike)[row]):
            yield "mixes the rows of a batch: a row's result depends on the others"


def _inputs(trace: Trace | None) -> Iterator[tuple[Tensor, History]]:
    """Batches of unlike rows. In the second, most tokens are removed, as after a ban or a cut."""
    rng = torch.Generator().manual_seed(0)
    whole = [step for step in (trace.steps if trace else ()) if not step.approximate]
    size = trace.vocabulary.size if trace else _SIZE
    scores = 3 * torch.randn(_ROWS, size, generator=rng, dtype=torch.float32)
    ids = torch.randint(min(size, 20), (_ROWS, _STEPS), generator=rng).tolist()
    root = Prefix.root(trace.prompt if trace else Prompt((1, 2, 3)))
    if whole:
        picked = [whole[row * len(whole) // _ROWS] for row in range(_ROWS)]
        scores = torch.stack([step.stored[0].scores() for step in picked]).cpu()
    scores = scores * torch.tensor([[1.0], [0.7], [1.3]], dtype=torch.float32)
    history = History(tuple(map(root.extend_by, ids)), tuple(range(_ROWS)), 0, scores.device)
    yield scores, history
    floor = scores.median(-1, keepdim=True).values
    yield scores.masked_fill(scores < floor, REMOVED), history


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=1e-4, atol=1e-4, equal_nan=True)
