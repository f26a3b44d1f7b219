"""What each stage did to the leading tokens of one distribution."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes

from decodekit.checks.values import Number, check_ids, expect, token_ids
from decodekit.checks.wording import percent, plural
from decodekit.plots import style
from decodekit.plots.lettering import SANS, columns, font, legible, write, write_title
from decodekit.plots.style import BLUE, FAINT, GREY, INK, MUTED, RED, SKY, Figure
from decodekit.results.distributions import Distribution
from decodekit.results.stage_result import StageResult
from decodekit.stages.temperature import LogSoftmax

_Column = tuple[list[float], list[bool]]  # each token's probability, and whether it may be kept
WANTED = "a Distribution, such as trace.steps[0].distribution()"


def stages(distribution: Distribution, top: int = 10, tokens: Iterable[int] = ()) -> Figure:
    """A panel of bars per stage, for the `top` tokens of the model and the ids in `tokens`."""
    expect(distribution, Distribution, WANTED)
    d, top = distribution, Number(1, 100, whole=True)("top", top)
    ids = _shown(d, top, token_ids("tokens", tokens))
    results = [d.raw, *(r for r in d.stages if not isinstance(r.stage, LogSoftmax))]
    labels = [legible(d.vocabulary.label(i), 20) for i in ids]
    states = [_column(result, ids) for result in results]
    if others := d.vocabulary.size - len(ids):
        labels.append(plural(others, "other"))
    width = 0.3 + 0.075 * max(map(columns, labels)) + 1.7 * max(len(results), 2)
    with style.styled():
        page, grid = style.panels(width, 0.85 + 0.24 * len(labels), 1, len(results), sharey=True)
        longest = np.nanmax([0, *(p for probs, _ in states for p in probs)]) or 1
        for place, axes in enumerate(grid[0]):
            before = max(place - 1, 0)
            _bars(axes, states[place], states[before], longest)
            if others:
                axes.axhline(len(ids) - 0.5, color=FAINT, linewidth=1)
            title = f"{stage_title(results[place])}\n{plural(results[place].survivors, 'token')}"
            write_title(axes, title)
        grid[0, 0].set_yticks(range(len(labels)), labels, color=INK, **font("".join(labels)))
        grid[0, 0].set_ylim(len(labels) - 0.5, -0.6)
        if len(results) > 1:
            gained, lost, _ = grid[0, 1].containers
            names = ["gained at this stage", "lost at this stage"]
            page.legend([gained, lost], names, loc="outside lower right", ncols=2, labelcolor=MUTED)
    return page


def _column(result: StageResult, ids: list[int]) -> _Column:
    """The tokens, and then all the others together."""
    probs, alive = result.probs[ids].tolist(), result.keep | result.unknown
    keep = alive[ids].tolist()
    if len(ids) < len(alive):
        keep.append(int(alive.count_nonzero()) > sum(keep))
        probs.append(max(1 - sum(probs), 1e-12) if keep[-1] else 0.0)
    return probs, keep


def _shown(d: Distribution, top: int, wanted: tuple[int, ...]) -> list[int]:
    check_ids("tokens", wanted, d.vocabulary.size)
    Number(0, 100)("The number of tokens", len(wanted))
    best = d.raw.best(top)
    # A bias or a penalty can promote a token from far down.
    promoted = [i for i in d.final.best(min(3, top)) if d.final.keep[i]]
    raw = d.raw.highest
    return sorted({*best, *promoted, *wanted}, key=lambda i: (-float(raw[i]), i))


def stage_title(result: StageResult) -> str:
    return f"{legible(result.name, 22)} {result.value_text}".strip() if result.stage else "model"


def _bars(axes: Axes, now: _Column, before: _Column, longest: float) -> None:
    (probs, alive), (previous, was_alive) = now, before
    rows = range(len(probs))
    axes.barh(rows, probs, 0.66, color=SKY)
    axes.barh(rows, previous, 0.66, fc="none", ec=GREY, linewidth=0.7)
    axes.barh(rows, np.minimum(probs, previous), 0.66, color=BLUE)
    for row in rows:
        x = np.nanmax([0, probs[row], previous[row]]) + 0.03 * longest
        if alive[row]:
            share = "unknown" if np.isnan(probs[row]) else percent(probs[row])
            write(axes, x, row, share, SANS, fontsize=7.5, color=MUTED)
        elif was_alive[row]:
            write(axes, x, row, "× cut", SANS, fontsize=7.5, color=RED)
    axes.set(xlim=(0, 1.38 * longest), xticks=[])
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(length=0)
