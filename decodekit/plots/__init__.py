"""matplotlib figures for papers. Each function returns a `Figure` that pyplot does not hold."""

from decodekit.plots.bars import stages
from decodekit.plots.beams import lattice
from decodekit.plots.cut_chart import cuts
from decodekit.plots.drafts import drafts
from decodekit.plots.outcomes import futures, pivots
from decodekit.plots.run import steps
from decodekit.plots.sweeps import tradeoff

__all__ = ["cuts", "drafts", "futures", "lattice", "pivots", "stages", "steps", "tradeoff"]
