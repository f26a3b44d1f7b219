"""Stages that rescale the whole distribution."""

from dataclasses import dataclass

import torch
from torch import Tensor

from decodekit.stages.base import History, Ranking, Stage
from decodekit.stages.ranking import only


@dataclass(frozen=True)
class Temperature(Stage):
    name, display_name = "temperature", "temp"
    value_acts_as, keeps_cuts = "cut", True
    sampling_only = True
    temperature: float
    floor: float = 1e-20  # anything lower would overflow float32 and choose the same token

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        return scores / max(self.temperature, self.floor)


@dataclass(frozen=True)
class Greedy(Stage):
    """The limit of temperature at zero. Of tied tokens the lowest id wins."""

    name, keeps_cuts = "greedy", True

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        # NumPy's argmax is vectorised, unlike torch's.
        ids = torch.as_tensor((scores.numpy() if scores.is_cpu else scores).argmax(-1))[:, None]
        return only(Ranking(scores.gather(-1, ids), ids), scores, history.shortlist)


@dataclass(frozen=True)
class LogSoftmax(Stage):
    """Beam search adds scores across steps, so it needs them as log-probabilities."""

    name = "log_softmax"

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        return scores.log_softmax(-1)
