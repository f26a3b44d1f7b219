"""How far rounding alone moves the reference, as a baseline for the candidate's difference."""

from statistics import fmean
from typing import NamedTuple

from decodekit.analysis.divergence import kl_divergence
from decodekit.backends.server.model import ServerModel
from decodekit.models.base import Model
from decodekit.results.row import Row, WholeRow, whole_rows
from decodekit.tokens.prefix import Prefix

_REQUESTS = 8  # each makes a server read the whole text again


class OwnRounding(NamedTuple):
    """Mean divergences of the reference from itself."""

    recomputed: float  # from an empty KV cache, in one pass
    in_bfloat16: float | None  # of a float32 model, if only its logits were rounded to that


def own_rounding(model: Model, last: Prefix, rows: list[Row]) -> OwnRounding | None:
    """`rows` are those of the first steps towards `last`."""
    if not rows:
        return None
    prefixes = last.before()[: len(rows)]
    if isinstance(model, ServerModel):
        pairs = list(zip(prefixes, rows, strict=True))[-_REQUESTS:]
        with model.cache.lock.claim():
            again = [kl_divergence(row, model.top(p.ids(), row.entries, True)) for p, row in pairs]
        return OwnRounding(fmean(again), None)
    forget_kv(model)
    at_once = whole_rows(model.cache.spans(prefixes[-1:], keep=len(rows))[0].float())
    coarse = (WholeRow(row.scores().bfloat16().float()) for row in rows)
    in_bfloat16 = fmean(map(kl_divergence, rows, coarse)) if model.dtype == "float32" else None
    return OwnRounding(fmean(map(kl_divergence, rows, at_once)), in_bfloat16)


def forget_kv(model: Model) -> None:
    with model.cache.lock.claim():
        model.kv_state = None
