"""decodekit: an explorer and debugger for LLM decoding."""

from decodekit import moved  # noqa: F401
from decodekit.analysis.compare import Comparison, compare
from decodekit.analysis.findings.base import Finding
from decodekit.analysis.findings.diagnose import diagnose
from decodekit.analysis.futures.pivots import pivots
from decodekit.analysis.futures.search import futures
from decodekit.analysis.futures.spellings import spellings
from decodekit.analysis.score import score
from decodekit.analysis.stable import stable_range
from decodekit.analysis.sweep.summary import summarize
from decodekit.analysis.sweep.table import reopen, sweep
from decodekit.config.no_effect import InertSettingWarning
from decodekit.config.settings import Settings
from decodekit.draw.masks import top_k_mask, top_p_mask
from decodekit.draw.multinomial import gumbel_top_k, multinomial
from decodekit.engines.reading import read_settings
from decodekit.engines.sequence_generator import SequenceGenerator
from decodekit.generation import astream, distribution, generate, generate_batch, stream
from decodekit.models.base import Model
from decodekit.models.function import FunctionModel
from decodekit.models.loading import load
from decodekit.models.server.connecting import connect
from decodekit.recorders.ctranslate2.recording import record_ctranslate2
from decodekit.recorders.responses.reading import from_response
from decodekit.recorders.transformers.recording import record
from decodekit.results.distributions import Distribution
from decodekit.results.step import Step
from decodekit.stages.base import History, Stage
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
    "connect",
    "diagnose",
    "distribution",
    "from_response",
    "futures",
    "generate",
    "generate_batch",
    "gumbel_top_k",
    "load",
    "multinomial",
    "pivots",
    "read_settings",
    "record",
    "record_ctranslate2",
    "reopen",
    "score",
    "spellings",
    "stable_range",
    "stream",
    "summarize",
    "sweep",
    "top_k_mask",
    "top_p_mask",
]
