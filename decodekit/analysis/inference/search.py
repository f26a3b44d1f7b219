"""Find the temperatures and penalties that fit, and how far each setting can go and still fit."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, product
from typing import NamedTuple

import torch
from torch import Tensor

from decodekit.analysis.inference.likelihood import TOP, Cuts, GridCell, Ranked

TEMPERATURES = [t / 50 for t in (*range(1, 101), *range(105, 251, 5))]
# Finer near 1, since it scales logits that can be near 100.
PENALTIES = [p / 200 for p in (*range(200, 210), *range(210, 260, 4), *range(260, 401, 10))]
# How much less likely than the best a fit may be, in nats. A cut's best value lies at an edge of
# what is possible, where the likelihood falls off more slowly.
_PLAUSIBLE, _PLAUSIBLE_CUT = 3.2, 5.0
_EXPLORED, _MOST_CELLS = 6.0, 500  # nats below the best, and cells, that the search covers
_SETTING_COST = 3.0  # in nats, of each setting that an explanation needs
# A token is an outlier if it costs the others this many nats. At most this share of tokens is.
_OUTLIER_COST, _MOST_OUTLIERS = 14.0, 0.01
_PROFILED = 10  # cells in which the cuts are varied

Place = tuple[bool, int, int]  # temperature last, and indices of the penalty and the temperature


class Fit(NamedTuple):
    temperature_last: bool
    repetition_penalty: float
    temperature: float
    cuts: Cuts
    likelihood: float

    @property
    def uses(self) -> tuple[bool, ...]:
        """Whether the penalty, top-k, top-p and min-p are on."""
        return self.repetition_penalty != 1, *(
            a != b for a, b in zip(self.cuts, Cuts(), strict=True)
        )

    @property
    def score(self) -> float:
        """The log-likelihood, less a cost for each setting that is on."""
        return self.likelihood - _SETTING_COST * sum(self.uses)


class GridSearch:
    def __init__(self, rows: Tensor) -> None:
        self.rows, self.fits, self._stride = rows, dict[Place, Fit](), 1
        self._ranked = lru_cache(6)(lambda last, at: Ranked(rows, PENALTIES[at], last))

    def cell(self, place: Place) -> GridCell:
        return GridCell(self._ranked(*place[:2]), TEMPERATURES[place[2]])

    def greedy_penalties(self) -> list[float]:
        """The penalties under which every token is the best one."""
        ranked = ((p, Ranked(self.rows, p, last)) for p in PENALTIES for last in (False, True))
        return [p for p, own in ranked if float(own.own_gaps.max()) < 1e-3]

    def climb(self, last: bool) -> Place:
        """Hill-climb to the best cell of one order of stages, in ever shorter strides."""
        place = (last, 0, TEMPERATURES.index(0.8))
        for stride in (8, 4, 2, 1):
            while (best := max(self._around(place, stride), key=self._likelihood)) != place:
                place = best
        return place

    def explore(self) -> None:
        """Fit every cell that is joined to a best one, and not far below it."""
        peaks = {self.climb(last) for last in (False, True)}
        while not self._flood_fill(set(peaks)):  # with few tokens, too many cells fit
            self._stride *= 2

    def _flood_fill(self, waiting: set[Place]) -> bool:
        done: set[Place] = set()
        while waiting and len(done) < _MOST_CELLS:
            done.add(place := min(waiting))  # in order, so that a penalty's rows are sorted once
            if self._likelihood(place) >= self.best - _EXPLORED:
                waiting |= set(self._around(place, self._stride))
            waiting -= done
        return not waiting

    @property
    def best(self) -> float:
        return max(fit.likelihood for fit in self.fits.values())

    def outlier(self) -> int | None:
        """A step whose token alone keeps the cuts wide, as a token that was misread would."""
        place = max((self.climb(last) for last in (False, True)), key=self._likelihood)
        cell = self.cell(place)
        at, whole = int(cell.ranked.own_ranks.argmax()), cell.logprobs(self.fits[place].cuts)
        others = GridSearch(self.rows[torch.arange(len(self.rows)) != at])
        gain = others._likelihood(place) - float(whole.sum() - whole[at, 0])
        return at if gain > _OUTLIER_COST else None

    def explanations(self) -> list[Fit]:
        """The best fit of each set of settings, highest score first."""
        best: dict[tuple[bool, ...], Fit] = {}
        for place in self._sampled_places(_EXPLORED):
            cell = self.cell(place)
            for used in product((False, True), repeat=3):
                cuts = cell.tightest(*used)
                fit = self.fits[place]._replace(cuts=cuts, likelihood=cell.likelihood(cuts))
                # The order of stages shows only in these.
                key = fit.temperature_last and (fit.uses[0] or any(fit.uses[2:])), *fit.uses
                best[key] = max(best.get(key, fit), fit, key=lambda own: own.likelihood)
        return sorted(best.values(), key=lambda fit: -round(fit.score, 6))

    def ranges(self, strict: bool = False) -> dict[str, tuple[float, float]]:
        """Each setting's range, up to the first value on either side that does not fit.

        With `strict`, only what is far less likely is left out, which a finding needs.
        """
        best = self.best - (_EXPLORED - _PLAUSIBLE) * strict
        places = [place for place, fit in self.fits.items() if fit.likelihood >= best - _PLAUSIBLE]
        _, penalties, temperatures = zip(*places, strict=True)
        fitting: tuple[list[float], ...] = ([], [], [])
        for place in self._sampled_places(self.best - best + _PLAUSIBLE_CUT):
            for cuts in _plausible_cuts(self.cell(place), best - _PLAUSIBLE_CUT):
                for values, value in zip(fitting, cuts, strict=True):
                    values.append(value)
        (k_low, k_high), (p_low, p_high), (m_low, m_high) = ((min(v), max(v)) for v in fitting)
        return {
            "temperature": self._widened(TEMPERATURES, temperatures, 0.0),
            # Past the top tokens, a rank is known only to its bin.
            "top_k": (k_low if k_low <= TOP else math.floor(0.85 * k_low), k_high),
            "top_p": (max(math.floor(100 * p_low - 0.5) / 100, 0), min(round(p_high + 0.01, 2), 1)),
            "min_p": (round(0.9 * m_low, 4), min(float(f"{1.1 * m_high:.2g}"), 1)),
            "repetition_penalty": self._widened(PENALTIES, penalties, 1.0),
        }

    def _widened(self, grid: list[float], at: tuple[int, ...], floor: float) -> tuple[float, float]:
        low, high = min(at) - self._stride, max(at) + self._stride
        return grid[low] if low >= 0 else floor, grid[high] if high < len(grid) else math.inf

    def _sampled_places(self, below: float) -> list[Place]:
        """The best cells of each order, with and without a penalty, and those at the edges."""
        near = [place for place, fit in self.fits.items() if fit.likelihood >= self.best - below]
        near.sort(key=self._likelihood, reverse=True)
        chosen = set(near[:: max(len(near) // _PROFILED, 1)])
        for last, is_plain in product((False, True), repeat=2):
            own = [place for place in near if (place[0], place[1] == 0) == (last, is_plain)]
            own = own[:1] + [f(own, key=lambda place: place[2]) for f in (min, max) if own]
            chosen.update(own)
        return sorted(chosen)

    def _likelihood(self, place: Place) -> float:
        if place not in self.fits:
            cell = self.cell(place)
            # A top-k changes the shares that top-p sees, so the tightest of both need not be best.
            options = (cell.tightest(has_k) for has_k in (True, False))
            likelihood, cuts = max((cell.likelihood(cuts), cuts) for cuts in options)
            self.fits[place] = Fit(
                place[0], PENALTIES[place[1]], cell.temperature, cuts, likelihood
            )
        return self.fits[place].likelihood

    def _around(self, place: Place, stride: int) -> list[Place]:
        last, p, t = place
        steps = [(0, 0), (0, stride), (0, -stride), (stride, 0), (-stride, 0)]
        steps += [*product((-1, 1), (-1, 1))] * (stride == 1)
        inside = ((max(p + a, 0), t + b) for a, b in steps)
        return [
            (last, a, b) for a, b in inside if a < len(PENALTIES) and 0 <= b < len(TEMPERATURES)
        ]


def most_outliers(steps: int) -> int:
    return math.ceil(_MOST_OUTLIERS * steps) * (steps >= 100)


def _plausible_cuts(cell: GridCell, least: float) -> Iterator[Cuts]:
    """Loosen each cut from its tightest, for as long as it fits."""
    tight = cell.tightest()
    ks = _top_ks(tight.top_k, float(cell.ranked.ranks.max()))
    options = [tight._replace(top_k=k, top_p=cell.least_p(k)) for k in ks]
    fitting = [cuts for cuts in options if cell.likelihood(cuts) >= least]
    # Without one cut, another top-k can be the one that fits.
    for off in ({"min_p": 0.0}, {"top_p": 1.0}):
        loose = (cuts._replace(**off) for cuts in fitting)
        yield from islice((cuts for cuts in loose if cell.likelihood(cuts) >= least), 1)
    for cuts in fitting:  # any top-k between its neighbours may fit too
        at = ks.index(cuts.top_k)
        yield cuts._replace(top_k=ks[at - 1] + 1) if at else cuts
        yield cuts._replace(top_k=ks[at + 1] - 1) if ks[at + 1 :] else cuts
    for start in dict.fromkeys([*fitting[:1], *fitting[-1:]]):
        cuts = start
        while cuts.top_p < 1:
            cuts = cuts._replace(top_p=min(cuts.top_p + 0.01, 1))
            if cell.likelihood(cuts) < least:
                break
            yield cuts
        cuts = start
        while cuts.min_p > 0:
            cuts = cuts._replace(min_p=0.9 * cuts.min_p * (cuts.min_p > start.min_p / 20))
            if cell.likelihood(cuts) < least:
                break
            yield cuts


def _top_ks(tightest: float, size: float) -> list[float]:
    ks = [tightest]
    while ks[-1] < size:
        ks.append(ks[-1] + max(ks[-1] // 12, 1) if ks[-1] < 2 * tightest else 2 * ks[-1])
    return [*ks, math.inf]
