"""How two sides' raw logits differ: by how much, in what pattern, and from where."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from decodekit.analysis.divergence import size_in_words
from decodekit.models.base import Model
from decodekit.models.identity import Identity
from decodekit.results.row import Row
from decodekit.results.stage_result import StageResult
from decodekit.tokens.prefix import Prefix, Prompt

_LIKELY = math.log(0.01)  # rounding is judged on tokens that could be picked
_USUAL_LOGIT = 32.0  # for log-probabilities, which do not show how large the logits were
_FITTED = 20  # top entries through which a line is fitted


class Drift(NamedTuple):
    """The likely token on which two raw distributions disagree most, at one step."""

    gap: float  # between its log-probabilities; at least this, if one is only bounded
    step: int
    token_id: int
    logit: float  # the size of the logits
    divergence: float  # KL(a ‖ b), or a lower bound on it
    same_best: bool


class Line(NamedTuple):
    slope: float
    residual: float  # the largest


def drift(t: int, a: StageResult, b: StageResult, divergence: float) -> Drift:
    gap, token_id = _largest_gap(a, b)
    logits = [r for r in (a, b) if not r.row.is_logprobs]
    size = max((abs(float(r.scores[i])) for r in logits for i in r.best(1)), default=_USUAL_LOGIT)
    return Drift(gap, t, token_id, size, divergence, a.best(1) == b.best(1))


def _largest_gap(a: StageResult, b: StageResult) -> tuple[float, int]:
    """The largest difference in a likely token's log-probability, and that token."""
    (known_a, most_a), (known_b, most_b) = _logprobs(a), _logprobs(b)
    gaps = [(x - y).where(x >= _LIKELY, 0) for x, y in ((known_a, most_b), (known_b, most_a))]
    gap, token_id = torch.maximum(*gaps).nan_to_num(0, math.inf, 0).max(0)
    return float(gap), int(token_id)


def size_of(drifts: Sequence[Drift], is_bound: bool) -> str:
    mean = sum(d.divergence for d in drifts) / len(drifts)
    meaning = size_in_words(mean)
    agree = sum(d.same_best for d in drifts)
    return (
        f"The difference is {meaning}: a KL divergence of {'at least ' * is_bound}{mean:.2g} "
        f"nats a step, and the same top token at {agree} of {len(drifts)} steps"
    )


def line_through(reported: Sequence[Row], own: Sequence[Row]) -> Line | None:
    """Fit the reported scores as a multiple of the others, with an offset for each step."""
    xs: list[float] = []
    ys: list[float] = []
    for theirs, ours in zip(reported, own, strict=True):
        ids = theirs.ids[theirs.values.topk(min(_FITTED, theirs.entries)).indices.cpu()].tolist()
        pairs = np.array([(ours.score(i), theirs.score(i)) for i in ids]).reshape(-1, 2)
        if len(pairs := pairs[np.isfinite(pairs).all(1)]) > 1:
            x, y = (pairs - pairs.mean(0)).T
            xs, ys = [*xs, *x], [*ys, *y]
    x, y = np.array(xs), np.array(ys)
    if len(x) < 4 or not x @ x > 1e-6:
        return None
    slope = float(x @ y / (x @ x))
    return Line(slope, float(np.abs(y - slope * x).max()))


def config_changes(a: Identity, b: Identity, sides: tuple[str, str] = ("a", "b")) -> list[str]:
    own, other = a.facts.config, b.facts.config
    names = dict.fromkeys([*own, *other]) if own and other else {}
    return [
        f"{name} is {own.get(name)} in {sides[0]} and {other.get(name)} in {sides[1]}"
        for name in names
        if own.get(name, "None") != other.get(name, "None")
    ]


def first_position(a: Model, b: Model, prompt: Prompt, tolerance: float) -> int:
    """How many of the prompt's tokens two models can read, and still agree."""

    def differs(count: int) -> bool:
        root = [Prefix.root(Prompt(prompt.ids[: count + 1]))]
        own, other = (StageResult("raw", None, model.cache.rows(root)[0]) for model in (a, b))
        return _largest_gap(own, other)[0] > tolerance

    return bisect_left(range(len(prompt.ids)), True, key=differs)


def _logprobs(result: StageResult) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probabilities twice: with NaN for unknown ones, and with their upper bounds."""
    total = result.row.normaliser()
    return result.scores.cpu() - total, result.highest.cpu() - total
