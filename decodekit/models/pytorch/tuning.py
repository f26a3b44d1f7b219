"""Choose a model's tuned CPU path, and keep that path's copies of the weights true."""

from typing import Any

from decodekit.models.pytorch import fusing, packing, products, weights, wrappers
from decodekit.models.pytorch.llama import Decoder


class Tuning:
    def __init__(self, hf_model: Any, allowed: bool) -> None:
        """Without `allowed` the model is run as it is, which may be as another tuning left it."""
        self._generator, self._allowed = wrappers.generator_in(hf_model), allowed
        self._fusion = fusing.Fusion(hf_model) if allowed and fusing.fits(hf_model) else None
        self._totals: dict[object, bytes] = {}  # for the latest survey

    @property
    def decoder(self) -> Decoder | None:
        """What stands in for the model's own pass, if anything does."""
        return self._fusion.decoder if self._fusion else None

    def prepare(self) -> None:
        """Make the copies now, after a first `follow`, so that the first run does not wait."""
        if self._allowed and not self.decoder:
            packing.pack(self._generator)

    def follow(self, surveyed: object, lowered: bool) -> None:
        """`surveyed` stands for a quick look at the weights. `lowered` is for autocast or TF32."""
        generator = self._generator
        if (totals := self._totals.get(surveyed)) is None:
            copied = self._allowed or any(map(packing.is_packed, generator.modules()))
            summable = copied and products.can_copy(list(generator.parameters()))
            totals = weights.totals(generator) if summable else b""
            self._totals = {surveyed: totals}
        packing.follow(generator, stamp := (surveyed, totals))
        if self._fusion:
            self._fusion.follow(stamp, lowered)

    def doubt(self) -> None:
        """Have the next `follow` read every weight, for an edit that a survey would miss."""
        self._totals = {}
