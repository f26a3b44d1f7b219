"""Whether a model gives the logits that a trace recorded, where its identity does not say so."""

import torch

from decodekit.models.base import Model
from decodekit.models.identity import Identity
from decodekit.results.trace_data import TraceData

_FLOAT32_NOISE = 2e-3  # between two batch shapes, machines or backends
_EXACT = (None, "float32", "float64")
_BANNED = -1e9  # files of format 2 hold this in place of a logit that CTranslate2 had banned


def rounding(magnitude: float, *dtypes: str | None) -> float:
    """How far rounding alone can move a logit of this size, in the coarsest of the dtypes."""
    coarse = (2**-10 if dtype == "float16" else 2**-7 for dtype in dtypes if dtype not in _EXACT)
    return _FLOAT32_NOISE + 2 * magnitude * max(coarse, default=2**-18)


def mismatch(trace: TraceData, model: Model, identity: Identity) -> str | None:
    """A note if the model, whose identity was just read, is not the one that made the trace."""
    # Another engine may have used the same model in another way.
    if trace.identity.matches(identity) and trace.engine == "decodekit":
        return None
    # Padding after the prompt's start changed the recorded logits, and a rerun leaves it out.
    masked = [] if trace.prompt.source else [position for position, _ in trace.prompt.masked]
    if not trace.steps or masked != list(range(len(masked))):
        return None
    recorded, root = trace.steps[0].stored[0], trace.steps[0].prefixes[0]
    if not recorded.entries:
        return None
    fresh = model.cache.rows([root])[0]
    then, now = recorded.values.cpu(), fresh.scores().cpu()[recorded.ids]
    if recorded.is_logprobs or fresh.is_logprobs:
        then = then + (now - then)[then.argmax()].nan_to_num(0.0)
    # A token that a server leaves out now is put as near to its record as it can be.
    if fresh.others:
        now = now.where(torch.isin(recorded.ids, fresh.ids), then.clamp(max=fresh.ceiling))
    skipped = (then <= _BANNED) | (then == now) | (then.isnan() & now.isnan())
    gap = float((then - now).abs().nan_to_num(torch.inf, torch.inf).masked_fill(skipped, 0).max())
    size = float(now.nan_to_num(0, 0, 0).abs().masked_fill(now <= _BANNED, 0).max())
    # A 16-bit model's own rounding could hide an adapter, so it is allowed for only where the
    # weights are the same. The largest error of many logits is a few times the usual one.
    alike = (trace.dtype, trace.identity.weights) == (identity.dtype, identity.weights)
    noisy = alike and (not model.precise or model.dtype not in _EXACT)
    # A server has a 16-bit KV cache, whatever its weights.
    usual = rounding(size) if trace.logits_from == "model" else 2 * rounding(size, "float16")
    if gap <= (8 * rounding(size, "bfloat16") if noisy else usual):
        return None
    cause = "other weights, another adapter, a hook or another precision"
    if trace.dtype and model.dtype and trace.dtype != model.dtype:
        cause = f"{model.dtype} arithmetic, where the trace had {trace.dtype}"
    return (
        f"{model.name} is not the model that made the earlier trace: its logits at the first step "
        f"differ by up to {gap:.2g}. It has {cause}, so its text does not carry that run on."
    )
