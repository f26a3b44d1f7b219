"""decodekit: an explorer and debugger for LLM decoding."""

from decodekit.analysis.compare import Comparison, compare
from decodekit.analysis.diagnose import Finding, diagnose
from decodekit.analysis.score import score
from decodekit.analysis.stable import stable_range
from decodekit.analysis.sweep import reopen, summarize, sweep
from decodekit.distributions import Distribution
from decodekit.draw.masks import top_k_mask, top_p_mask
from decodekit.draw.multinomial import gumbel_top_k, multinomial
from decodekit.generation import astream, distribution, generate, generate_batch, stream
from decodekit.inert import InertSettingWarning
from decodekit.loading import load
from decodekit.models.base import Model
from decodekit.models.function import FunctionModel
from decodekit.recorders.ct2 import record_ctranslate2
from decodekit.recorders.recording import record
from decodekit.sequence_generator import SequenceGenerator
from decodekit.settings import Settings
from decodekit.stages.base import History, Stage
from decodekit.step import Step
from decodekit.trace import Trace

__all__ = [
    "Comparison",
    "Distribution",
    "Finding",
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
    "compare",
    "diagnose",
    "distribution",
    "generate",
    "generate_batch",
    "gumbel_top_k",
    "load",
    "multinomial",
    "record",
    "record_ctranslate2",
    "reopen",
    "score",
    "stable_range",
    "stream",
    "summarize",
    "sweep",
    "top_k_mask",
    "top_p_mask",
]
