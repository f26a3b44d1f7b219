"""`recommend`: the best cell of a sweep, and the cells that cannot be told from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from decodekit.analysis.sweep.grid import setting_columns, settings_in
from decodekit.analysis.sweep.measures import (
    Floats,
    fractions,
    measures_in,
    prompt_keys,
    require_columns,
)
from decodekit.analysis.sweep.summary import summarize
from decodekit.checks.values import Number, expect, flag, unknown
from decodekit.checks.wording import listing, number, plural
from decodekit.config.settings import Settings

_LOWER_IS_BETTER = ("repetition", "ends_in_loop", "self_bleu")
_EXACT_UP_TO = 16  # differences whose every choice of signs is tried
_POWER = 0.8  # the chance with which `more_prompts` would show a gap of the size that was seen
_NAMED_TIES = 6


@dataclass(frozen=True, eq=False, repr=False)
class Recommendation:
    cell: str
    settings: Settings
    ties: list[str]  # the other cells that cannot be told from it, best first
    # To tell it from all of them, if the gaps are as they seem. None if some tie shows no gap.
    more_prompts: int | None
    metric: str
    is_lower_better: bool
    limits: Mapping[str, tuple[float, float]]  # measure -> the least and the most of its mean
    confidence: float
    _verdicts: pd.DataFrame = field(repr=False)
    rows: pd.DataFrame

    @cached_property
    def summary(self) -> pd.DataFrame:
        """`dk.summarize`, for the metric and the limited measures."""
        names = list(dict.fromkeys([self.metric, *self.limits]))
        return summarize(self.rows, measures=names, confidence=self.confidence)

    def to_frame(self) -> pd.DataFrame:
        """A row per cell, best first, with its `verdict` and how far it is `behind`."""
        return self._verdicts.join(self.summary)

    def __repr__(self) -> str:
        best, prompts = self.summary.to_dict("index")[self.cell], prompt_keys(self.rows).nunique()
        unit = "prompt" if prompts > 1 else "sample"

        def figure(name: str) -> str:
            mean, low, high = (number(best[name + end], ".3g") for end in ("", "_low", "_high"))
            return f"{name} {mean} ({low} to {high})"

        most = "lowest" if self.is_lower_better else "highest"
        lines = [
            f"{self.cell} has the {most} {figure(self.metric)}, on {plural(prompts, 'prompt')}."
        ]
        if missing := self.metric in self.rows and int(self.rows[self.metric].isna().sum()):
            lines.append(
                f"{self.metric} is missing in {plural(missing, 'row')}, which are left out."
            )
        for name, (least, greatest) in self.limits.items():
            lows, highs = (self.summary[f"{name}_{end}"] for end in ("low", "high"))
            doubt = ", but not surely" * bool(
                lows[self.cell] < least or highs[self.cell] > greatest
            )
            is_out = self._verdicts.verdict == f"breaks the limit on {name}"
            narrowly = (is_out & (lows <= greatest) & (highs >= least)).sum()
            count = plural(is_out.sum(), "cell") + f" ({narrowly} only narrowly)" * bool(narrowly)
            lines.append(
                f"Its {figure(name)} is within the limit{doubt}. That limit rules out {count}."
            )
        if self.ties:
            rest = len(self.ties) - _NAMED_TIES
            named = [*self.ties[:_NAMED_TIES], *[f"{rest} more"] * (rest > 0)]
            lines.append(f"It cannot be told from: {'; '.join(named)}.")
            lines.append(
                f"About {plural(self.more_prompts, f'more {unit}')} would settle that, if the gaps "
                "are as they seem."
                if self.more_prompts
                else "It has no lead over one of them, on the prompts that both have, if any."
            )
        elif (self._verdicts.verdict == "worse").any():
            lines.append(f"The other cells are worse, with {self.confidence:.0%} confidence.")
        return "\n".join(lines)


def recommend(
    rows: pd.DataFrame,
    metric: str,
    *,
    lower_is_better: bool | None = None,
    at_most: Mapping[str, float] | None = None,
    at_least: Mapping[str, float] | None = None,
    confidence: float = 0.95,
) -> Recommendation:
    """The cell of a sweep with the best mean of `metric`, and those that tie with it.

    Higher is better, but for repetition, ends_in_loop and self_bleu. `at_most` and `at_least` map
    other measures to limits on their means, as in `at_most={"ends_in_loop": 0.02}`.
    """
    expect(rows, pd.DataFrame, "the DataFrame from dk.sweep")
    known, limits = measures_in(rows, ["cell"]), _limits(at_least, at_most)
    for name in (metric, *limits):
        if not isinstance(name, str) or name not in known:
            raise unknown("measure", name, known)
    is_lower = metric in _LOWER_IS_BETTER
    is_lower = is_lower if lower_is_better is None else flag("lower_is_better", lower_is_better)
    confidence = Number(0.5, 0.9999)("confidence", confidence)
    rows = rows.reset_index(drop=True)
    _check_cells(rows)
    parts = {name: _by_trial(rows, name) for name in (metric, *limits)}
    means = pd.DataFrame({name: _means(part) for name, part in parts.items()})
    verdicts = _ruled_out(means, metric, limits)
    ranked = means[metric].sort_values(ascending=is_lower, kind="stable")
    best, *rivals = [cell for cell in ranked.index if cell not in verdicts]
    # Any of the cells could have come out on top, so the risk is divided among them (Bonferroni).
    risk, own = (1 - confidence) / (1 + len(rivals)), parts[metric].loc[best]
    cells = dict(list(rows.groupby("cell", observed=True)))
    has_one_prompt = prompt_keys(rows).nunique() == 1
    records: dict[Any, tuple[Any, ...]] = {best: ("best", 0.0, None)}
    for cell in rivals:
        # With one prompt, its seeds are the trials, unless neither cell draws at random.
        by_sample = has_one_prompt and any(map(_is_sampled, (cells[best], cells[cell])))
        leads = _leads(own, parts[metric].loc[cell], by_sample) * (-1 if is_lower else 1)
        is_worse, gap = chance_of_lead(leads) <= risk, leads.mean() if len(leads) else math.nan
        records[cell] = (
            ("worse", gap, None) if is_worse else ("tie", gap, _pairs_needed(leads, risk))
        )
    records |= {cell: (verdicts[cell], math.nan, None) for cell in ranked.index if cell in verdicts}
    table = pd.DataFrame.from_dict(records, "index", columns=["verdict", "behind", "more_prompts"])
    table = table.astype({"more_prompts": "Int64"}).rename_axis("cell")
    needed = table.more_prompts[table.verdict == "tie"]
    more = None if needed.isna().any() else int(max(needed, default=0))
    settings = settings_in(cells[best].iloc[0].drop("seed"))
    ties, settings = list(needed.index), _without_neutral_values(settings)
    return Recommendation(
        best, settings, ties, more, metric, is_lower, limits, confidence, table, rows
    )


def chance_of_lead(leads: Floats) -> float:
    """The chance of a total lead this large, if each could as well have had the other sign.

    This is a paired permutation test. It holds for any metric, however few the pairs.
    """
    leads = leads[leads != 0]
    if len(leads) > _EXACT_UP_TO:
        corrected = leads.sum() - np.abs(leads).min()  # for a metric that takes few values
        return 1 - NormalDist().cdf(corrected / np.linalg.norm(leads))
    totals = np.zeros(1)
    for lead in leads:
        totals = np.concatenate([totals + lead, totals - lead])
    return float(np.mean(totals >= leads.sum() - 1e-9 * np.abs(leads).sum()))


def _pairs_needed(leads: Floats, risk: float) -> int | None:
    """How many more pairs it would take, if they are like these."""
    if not leads.sum() > 1e-9 * np.abs(leads).sum():
        return None
    z = NormalDist().inv_cdf
    spread = z(1 - risk) * math.sqrt(np.square(leads).mean()) + z(_POWER) * leads.std()
    # However large the leads are, enough of them must have the same sign.
    fewest = math.log2(1 / risk) / np.mean(leads != 0)
    return max(math.ceil(max((spread / leads.mean()) ** 2, fewest)) - len(leads), 1)


def _is_sampled(rows: pd.DataFrame) -> bool:
    return settings_in(rows.iloc[0]).sampling


def _by_trial(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    """A measure's numerator and denominator, by cell, prompt and seed."""
    trials = [rows["cell"], prompt_keys(rows), rows["seed"]]
    parts = pd.DataFrame(fractions(rows, name), columns=["sum", "count"])
    return parts.groupby(trials, sort=False, observed=True).sum()


def _means(parts: pd.DataFrame) -> "pd.Series[float]":
    totals = parts.groupby(level="cell", sort=False, observed=True).sum()
    return totals["sum"] / totals["count"]


def _leads(own: pd.DataFrame, other: pd.DataFrame, by_sample: bool) -> Floats:
    """Each prompt's part in the difference of two means, over the trials that both cells have."""
    own, other = own[own["count"] > 0], other[other["count"] > 0].add_suffix("_other")
    sums = own.join(other, how="inner")
    if sums.empty:  # as with two sweeps that had other seeds
        sums = (
            own.groupby(level="prompt").sum().join(other.groupby(level="prompt").sum(), how="inner")
        )
    elif not by_sample:
        sums = sums.groupby(level="prompt", sort=False).sum()
    if sums.empty:
        return np.zeros(0)

    def shares(total: Floats, count: Floats) -> Floats:
        """They average to the ratio of the sums. With equal counts, they are the prompts' means."""
        mean = total.sum() / count.sum()
        return total / count if np.ptp(count) == 0 else mean + (total - mean * count) / count.mean()

    first, second = sums.to_numpy().T.reshape(2, 2, -1)
    return shares(*first) - shares(*second)


def _limits(at_least: Any, at_most: Any) -> dict[str, tuple[float, float]]:
    for limits in (at_least, at_most):
        expect(limits, Mapping | None, 'limits by measure, such as {"ends_in_loop": 0.02}')
    least, most = (
        {name: Number()(f"The limit on {name}", limit) for name, limit in (limits or {}).items()}
        for limits in (at_least, at_most)
    )
    return {n: (least.get(n, -math.inf), most.get(n, math.inf)) for n in least | most}


def _ruled_out(
    means: pd.DataFrame, metric: str, limits: Mapping[str, tuple[float, float]]
) -> dict[str, str]:
    """Cell -> why it cannot be chosen."""
    verdicts = dict.fromkeys(means.index[~np.isfinite(means[metric])], f"has no {metric}")
    if len(verdicts) == len(means):
        raise ValueError(f"{metric} has no finite mean in any cell.")
    for name, (least, most) in limits.items():
        outside = means.index[~means[name].between(least, most)]
        verdicts = dict.fromkeys(outside, f"breaks the limit on {name}") | verdicts
    if len(verdicts) == len(means):
        spans = [f"{n} is from {means[n].min():.3g} to {means[n].max():.3g}" for n in limits]
        raise ValueError(f"No cell is within the limits. Over the cells, {listing(spans)}.")
    return verdicts


def _check_cells(rows: pd.DataFrame) -> None:
    require_columns(rows, "seed")
    for name in (name for name in setting_columns(rows) if name != "seed"):
        counts = rows[name].map(repr).groupby(rows["cell"], observed=True).nunique()
        if (counts > 1).any():
            raise ValueError(
                f"The rows of the cell {counts.idxmax()!r} differ in {name}, as after joining two "
                "sweeps. Give each set of settings its own name in the `cell` column."
            )


def _without_neutral_values(settings: Settings) -> Settings:
    """Without the neutral values that are in the row only because other cells set them."""
    usual, from_model = Settings(settings.preset), settings.engine.from_config()
    given = settings.given.items()
    kept = {n: v for n, v in given if v != getattr(usual, n) or n in from_model}
    return Settings(settings.preset, **kept)
