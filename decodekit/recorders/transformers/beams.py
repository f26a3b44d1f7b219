"""Beam search that keeps the candidates that transformers kept."""

from dataclasses import replace

from decodekit.results.step import Candidate, Sequence
from decodekit.search.base import Outcome, Pick, Weight
from decodekit.search.beams import BeamSearch


class RecordedBeams(BeamSearch):
    """Scores cannot tell which: ties fall either way, and some versions keep the sampled order."""

    ended: tuple[Sequence, ...] = ()  # every finished hypothesis, evicted ones too

    def may_finish(self, picks: list[Pick], ranked: list[Pick]) -> list[Pick]:
        return picks[: self.width]  # in the engine's order

    def settle(self, picks: list[Pick], weights: list[Weight]) -> Outcome:
        position, outcome = self.position, super().settle(picks, weights)
        self.ended += tuple(
            s for s in outcome.pool + outcome.evicted if s.prefix.position > position
        )
        return replace(outcome, candidates=tuple(map(_explained, outcome.candidates)))


def _explained(c: Candidate) -> Candidate:
    """A margin is shown only where it accounts for the fate."""
    explains = (c.margin or 0) <= 0 if c.fate == "pruned" else (c.margin or 0) >= 0
    return c if explains else replace(c, margin=None)
