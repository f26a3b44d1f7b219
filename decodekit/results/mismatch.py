"""Whether a model is the one that made a trace."""

import math

import torch

from decodekit.models.base import Model
from decodekit.results.logits import PartialRow, dense
from decodekit.results.trace_data import TraceData
from decodekit.stages.base import OVERWRITTEN

_FLOAT32_NOISE = 2e-3  # between two batch shapes, machines or backends
_EXACT = (None, "float32", "float64")


def rounding(magnitude: float, *dtypes: str | None) -> float:
    """How far rounding alone can move a logit of this size, in the coarsest of the dtypes."""
    coarse = (2**-10 if dtype == "float16" else 2**-7 for dtype in dtypes if dtype not in _EXACT)
    return _FLOAT32_NOISE + 2 * magnitude * max(coarse, default=2**-18)


def mismatch(trace: TraceData, model: Model) -> str | None:
    """Compute the first step again. A note if it does not come out as recorded."""
    # Padding after the prompt's start changed the recorded logits, and a rerun leaves it out.
    masked = [] if trace.prompt.source else [position for position, _ in trace.prompt.masked]
    if not trace.steps or masked != list(range(len(masked))):
        return None
    step = trace.steps[0]
    then, now = dense(step.stored[0]).cpu(), model.recompute(step.prefixes[0]).cpu()
    row = step.stored[0]
    if isinstance(row, PartialRow):
        if not row.entries:
            return None
        if row.lacks_offset:  # a reply has only log-probabilities
            then = then + (now - then)[row.ids[row.values.argmax()]]
        then, now = then[row.ids], now[row.ids]
    skipped = (then <= OVERWRITTEN) | (then == now) | (then.isnan() & now.isnan())
    gap = float((then - now).abs().nan_to_num(torch.inf, torch.inf).masked_fill(skipped, 0).max())
    size = float(now.nan_to_num(0, 0, 0).abs().masked_fill(now <= OVERWRITTEN, 0).max())
    # A 16-bit model's own rounding could hide an adapter, so it is allowed for only where the
    # weights look the same. The largest error of many logits is a few times the usual one.
    alike = (trace.dtype, trace.fingerprint) == (model.dtype, model.fingerprint)
    noisy = alike and (not model.precise or model.dtype not in _EXACT)
    served = isinstance(row, PartialRow) and math.isnan(row.entropy)  # with a 16-bit KV cache
    usual = 2 * rounding(size, "float16") if served else rounding(size)
    if gap <= (8 * rounding(size, "bfloat16") if noisy else usual):
        return None
    cause = "other weights, another adapter or another precision"
    if trace.dtype and model.dtype and trace.dtype != model.dtype:
        cause = f"{model.dtype} arithmetic, where the trace had {trace.dtype}"
    return (
        f"{model.name} is not the model that made the earlier trace: its logits at the first step "
        f"differ by up to {gap:.2g}. It has {cause}, so its text does not carry that run on."
    )
