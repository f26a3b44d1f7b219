"""What a difference between two models means, in words."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from decodekit.analysis.causes.logits import config_changes
from decodekit.analysis.divergence import size_in_words
from decodekit.checks.wording import listing, number, plural, shortened
from decodekit.models.identity import Identity

# A float32 model's own rounding is far lower, but another engine's 16-bit KV cache adds to it.
# This is about ten times what the benchmark's `fidelity` section measures for that.
_LEAST_ROUNDING = 2e-5
_MEAN, _WORST = 3, 50  # the mean KL, and a single step's, count as rounding up to these multiples
_EARLY_STEPS = 3  # that must agree before a difference is said to start late
_THIRD, _GROWTH = 30, 5  # steps in the first and last third, and the ratio of their medians


def is_rounding(kl: NDArray[np.float64], rounding: float | None) -> bool:
    usual = max(rounding or 0.0, _LEAST_ROUNDING)
    return bool(kl.mean() <= _MEAN * usual and kl.max() <= _WORST * usual)


def sentences(
    steps: pd.DataFrame, rounding: float | None, in_bfloat16: float | None, is_bound: bool
) -> list[str]:
    kl = steps.kl.to_numpy()
    own = "" if rounding is None else f" The reference's own rounding is {number(rounding, '.2g')}."
    if is_rounding(kl, rounding):
        seen = ", as far as the top entries show" * is_bound
        return [f"The difference is no more than rounding{seen}.{own}"]
    if infinite := int(np.isinf(kl).sum()):
        return [
            f"At {plural(infinite, 'step')} the candidate has NaN logits, or rules out a token "
            "that the reference allows."
        ]
    size = size_in_words(kl.mean())
    if in_bfloat16 is not None:
        own += f" Rounding only its logits to bfloat16 would cost {number(in_bfloat16, '.2g')}."
        size = "tiny, about what bfloat16 costs it" if kl.mean() <= 2 * in_bfloat16 else size
    return [
        f"The difference is {'at least ' * is_bound}{size}.{own}",
        *_by_position(steps, rounding),
    ]


def _by_position(steps: pd.DataFrame, rounding: float | None) -> list[str]:
    ordered = steps.sort_values("position", kind="stable")
    kl, positions = ordered.kl.to_numpy(), ordered.position.to_numpy()
    hint = "as with a sliding window or a RoPE setting that was lost"
    beyond = kl > _WORST * max(rounding or 0.0, _LEAST_ROUNDING)
    if beyond.any():
        is_early = positions < (first := positions[beyond.argmax()])
        early, late = kl[is_early], kl[~is_early]
        if len(early) >= _EARLY_STEPS and early.max() * 100 < np.median(late):
            return [f"It starts at position {first:,}, {hint}. Before that, the models agree."]
    if (third := len(kl) // 3) >= _THIRD:
        start, end = np.median(kl[:third]), np.median(kl[-third:])
        if end > _GROWTH * start and positions[third] < positions[-third]:
            return [
                f"It grows with the position, {hint}: the median KL is {start:.2g} up to "
                f"{positions[third]:,}, and {end:.2g} from {positions[-third]:,} on."
            ]
    return []


def differences(reference: Identity, candidate: Identity) -> list[str]:
    """How the two models' configs differ. It runs neither model."""
    changes = config_changes(reference, candidate, ("the reference", "the candidate"))
    return [f"The configs differ: {shortened(listing(changes), 300)}."] if changes else []
