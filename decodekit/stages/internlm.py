"""The quirks of InternLM's generator, as stages that can be seen."""

from dataclasses import dataclass

from torch import Tensor

from decodekit.stages.bans import ban, force
from decodekit.stages.base import History, Stage
from decodekit.stages.temperature import Greedy


@dataclass(frozen=True)
class BanFirstEos(Stage):
    name, display_name = "ban_first_eos", "ban EOS"
    eos_token_id: tuple[int, ...]

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        return ban(scores, self.eos_token_id) if history.position == 0 else scores


@dataclass(frozen=True)
class GreedyFirstToken(Greedy):
    name, display_name = "greedy_first_token", "greedy 1st"
    keeps_cuts = False

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        return super().__call__(scores, history) if history.position == 0 else scores


@dataclass(frozen=True)
class LengthScaling(Stage):
    """With one beam, the length penalty shrinks every logit but EOS's."""

    name = "length_penalty"
    length_penalty: float
    eos_token_id: tuple[int, ...]

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        result, eos = scores / history.length**self.length_penalty, list(self.eos_token_id)
        result[:, eos] = scores[:, eos]
        return result


@dataclass(frozen=True)
class ForceLastEos(Stage):
    name, display_name = "force_last_eos", "force EOS"
    eos_token_id: tuple[int, ...]
    last_step: int

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        last = self.eos_token_id and history.position == self.last_step
        return force(scores, self.eos_token_id[:1]) if last else scores
