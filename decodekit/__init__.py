"""decodekit: an explorer and debugger for LLM decoding."""

from decodekit.distributions import Distribution
from decodekit.draw.masks import top_k_mask, top_p_mask
from decodekit.draw.multinomial import gumbel_top_k, multinomial
from decodekit.generation import astream, distribution, generate, generate_batch, stream
from decodekit.inert import InertSettingWarning
from decodekit.loading import load
from decodekit.models.base import Model
from decodekit.models.function import FunctionModel
from decodekit.sequence_generator import SequenceGenerator
from decodekit.settings import Settings
from decodekit.stages.base import History, Stage
from decodekit.step import Step
from decodekit.trace import Trace

__all__ = [
    "Distribution",
    "FunctionModel",
    "History",
    "InertSettingWarning",
    "Model",
    "SequenceGenerator",
    "Settings",
    "Stage",
    "Step",
    "Trace",
    "astream",
    "distribution",
    "generate",
    "generate_batch",
    "gumbel_top_k",
    "load",
    "multinomial",
    "stream",
    "top_k_mask",
    "top_p_mask",
]
