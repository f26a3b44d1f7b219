"""A step's row in about two thousand numbers, which mostly prove that its token would still win.

The likeliest tokens, those that a penalty can move and those with the highest noise are listed.
The others are in bins, by score. Every bound leaves room for rounding, and where nothing is proved
the stages are run on the whole row.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch

from decodekit.config.plan import Plan
from decodekit.draw.noise import gumbel, key, random_bits
from decodekit.results.distributions import run_stages
from decodekit.results.step import Step
from decodekit.stages import bans, penalties
from decodekit.stages.base import REMOVED, Stage
from decodekit.stages.filters import MinP, TopK, TopP
from decodekit.stages.ranking import top
from decodekit.stages.temperature import Greedy, Temperature

# Each token's score moves one way with these settings, and only for EOS and the text's tokens.
PENALTIES = (
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "dry_multiplier"),
    *("no_repeat_ngram_size", "min_new_tokens"),
)
_BY_RANK = (Temperature, TopK, TopP, MinP, Greedy)
_BY_TOKEN = (bans.__name__, penalties.__name__)  # the modules of stages that never normalise
_LIKELIEST, _NOISIEST = 128, 256
_BIN_GROWTH, _FEWEST_BINS = 1.03, 1024  # a bin spans at most this share of its rank, and of all
_ROUNDING, _MARGIN = 1e-6, 2e-4  # of a score, as a share; and of a probability or its logarithm


class _Bins(NamedTuple):
    """A listed token is a bin of one, or of none if another bin counts it."""

    low: np.ndarray
    high: np.ndarray
    size: np.ndarray


class Sketch:
    def __init__(self, plan: Plan, step: Step, row: int, token_id: int) -> None:
        """`plan` is the one that made the step. Other plans may differ in one setting."""
        self._logits, prefix = step.stored[row].scores()[None], step.prefixes[row]
        self._history = plan.history((prefix,), self._logits)
        self._early, _ = _split_stages(plan.stages)
        scores = run_stages(self._early, self._logits, self._history)[-1].cpu()
        others = {
            *prefix.ids(),
            *plan.settings.eos_token_id,
            *top(scores, _LIKELIEST).ids[0].tolist(),
        }
        self._listed = listed = np.array([token_id, *others - {token_id}])
        values, size = scores[0].numpy(), scores.shape[-1]
        noisy, most_noise = _noisiest(plan.seed, step.index, size)
        ids = np.concatenate([listed, np.setdiff1d(noisy, listed)])
        rest = values.copy()
        rest[listed] = REMOVED
        rest.sort()
        rest = rest[rest.searchsorted(np.float32(REMOVED), "right") :][::-1]
        starts = _bin_starts(size)[_bin_starts(size) < len(rest)]
        ends = np.append(starts, len(rest))[1:]
        self._bins = _padded(
            np.concatenate([values[ids], rest[ends - 1]]),
            np.concatenate([values[ids], rest[starts]]),
            np.concatenate([np.arange(len(ids)) < len(listed), ends - starts]),
        )
        noise = gumbel(plan.seed, (0,), step.index, torch.from_numpy(ids))[0].numpy()
        self._noise = np.concatenate([noise, np.full(len(starts), most_noise)])

    def proves(self, name: str, *plans: Plan) -> bool:
        """Whether the token wins under one plan, or under all between two values of a penalty."""
        (early, late), bins = _split_stages(plans[0].stages), self._bins
        if name == "seed" or not all(map(self._can_bound, late)):
            return False
        if plans[1:] or early != self._early:
            if name not in PENALTIES or any(type(s).__module__ not in _BY_TOKEN for s in early):
                return False
            moved = np.stack([self._listed_under(plan) for plan in plans])
            new, bins = _padded(moved.min(0), moved.max(0), bins.size), _Bins(*map(np.copy, bins))
            bins.low[: len(new.low)], bins.high[: len(new.low)] = new.low, new.high
        if not REMOVED < bins.low[0] <= bins.high.max() < math.inf:
            return False
        scale = math.prod(max(s.temperature, s.floor) for s in late if isinstance(s, Temperature))
        rivals = (bins.high - bins.low[0]) / scale + self._noise > self._noise[0] - _MARGIN
        rivals[0] = False
        if not rivals.any() and bins.low[0] > bins.high[1:].max(initial=REMOVED):
            return True  # no filter removes the best token
        sure, maybe = _survivors(bins, late)
        return bool(sure[0]) and not (rivals & maybe).any()

    def _can_bound(self, stage: Stage) -> bool:
        # Some presets refuse a top-k beyond the vocabulary.
        is_refused = isinstance(stage, TopK) and stage.top_k > self._logits.shape[-1]
        return type(stage) in _BY_RANK and not (stage.from_step or is_refused)

    def _listed_under(self, plan: Plan) -> np.ndarray:
        scores = run_stages(_split_stages(plan.stages)[0], self._logits, self._history)[-1]
        return scores[0].cpu().numpy()[self._listed]


def _split_stages(stages: tuple[Stage, ...]) -> tuple[tuple[Stage, ...], tuple[Stage, ...]]:
    """The stages before the first that acts by rank, and the rest."""
    early = tuple(takewhile(lambda stage: type(stage) not in _BY_RANK, stages))
    return early, stages[len(early) :]


def _noisiest(seed: int, position: int, size: int) -> tuple[np.ndarray, float]:
    """The tokens with the highest noise, and a bound on that of the others."""
    share = min(_NOISIEST / size, 0.5)
    bits = random_bits(torch.tensor([key(seed, 0, position)]), _all_ids(size)).numpy()
    return np.flatnonzero(bits < int(share * 2**63)), -math.log(share)


@cache
def _all_ids(size: int) -> torch.Tensor:
    return torch.arange(size)


@cache
def _bin_starts(size: int) -> np.ndarray:
    steps = np.arange(math.log(size + 1, _BIN_GROWTH))
    even = np.arange(0, size, size // _FEWEST_BINS + 1)
    return np.union1d((_BIN_GROWTH**steps).astype(int) - 1, even)


def _padded(low: np.ndarray, high: np.ndarray, size: np.ndarray) -> _Bins:
    """Bins that are widened by the error of float32."""
    low, high = low.astype(float), high.astype(float)
    lower, higher = 1 - np.sign(low) * _ROUNDING, 1 + np.sign(high) * _ROUNDING
    return _Bins(low * lower - _ROUNDING, high * higher + _ROUNDING, size)


def _survivors(bins: _Bins, stages: Sequence[Stage]) -> tuple[np.ndarray, np.ndarray]:
    """The bins of which all tokens survive, and those of which any may."""
    sure, maybe = bins.low > REMOVED, bins.high > REMOVED
    low, high = bins.low - bins.high.max(), bins.high - bins.high.max()
    by_low, by_high = np.argsort(-low), np.argsort(-high)
    # For each bin, how many bins may hold a token as high as its own, and how many are all higher.
    level, higher = (-high[by_high]).searchsorted(-low, "right"), (-low[by_low]).searchsorted(-high)

    def most_above(weights: np.ndarray) -> np.ndarray:
        return np.append(0, weights[by_high].cumsum())[level]

    def least_above(weights: np.ndarray) -> np.ndarray:
        return np.append(0, weights[by_low].cumsum())[higher]

    for stage in stages:
        if isinstance(stage, Temperature):
            scale = max(stage.temperature, stage.floor)
            low, high = low / scale, high / scale
            continue
        fewest, most = bins.size * sure, bins.size * maybe
        always = max(getattr(stage, "top_k", 1), getattr(stage, "min_keep", 1))
        kept, cut = most_above(most) <= always, least_above(fewest) >= always
        if isinstance(stage, MinP):
            depth = math.log(stage.min_p)
            kept |= low > depth + _MARGIN
            cut &= high < low.max(where=sure, initial=REMOVED) + depth - _MARGIN
        if isinstance(stage, TopP):
            # A token stays while the mass before it is under p. Both sides get room for underflow.
            least, utmost = fewest * np.exp(low), most * np.exp(high)
            is_one, room = bins.size == 1, 1e-12 * utmost.sum()
            before = most_above(utmost) - utmost * is_one + room
            after = least.sum() - most_above(least) + least * is_one - room
            kept |= before < (stage.top_p - _MARGIN) * (before + after)
            before, after = least_above(least), utmost.sum() - least_above(utmost) + room
            cut &= before > (stage.top_p + _MARGIN) * (before + after)
        sure, maybe = sure & kept, maybe & ~cut
    return sure, maybe
