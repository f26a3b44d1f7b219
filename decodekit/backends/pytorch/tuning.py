"""Choose a model's tuned CPU path, and keep its copies of the weights up to date."""

from typing import Any

from decodekit.backends.pytorch import fusing, packing, wrappers


class Tuning:
    def __init__(self, hf_model: Any, allowed: bool) -> None:
        """Without `allowed` nothing is tuned, but weights that were packed earlier stay in step."""
        self._generator, self._allowed = wrappers.generator_in(hf_model), allowed
        self._fusion = fusing.Fusion(hf_model) if allowed and fusing.fits(hf_model) else None

    @property
    def decoder(self) -> fusing.OwnPass | None:
        """The pass that replaces transformers', if there is one."""
        return self._fusion.decoder if self._fusion else None

    def prepare(self) -> None:
        """Make the copies now, after a first `follow`, so that the first run does not wait."""
        if self._allowed and not self.decoder:
            packing.pack(self._generator)

    def follow(self, weights: str, attributes: str, lowered: bool) -> None:
        """`weights` and `attributes` are digests. `lowered` is true under autocast or TF32."""
        packing.follow(self._generator, weights)
        if self._fusion:
            self._fusion.follow((weights, attributes), lowered)
