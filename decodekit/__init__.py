"""decodekit: an explorer and debugger for LLM decoding."""

from importlib import import_module
from typing import TYPE_CHECKING

from decodekit.config.no_effect import InertSettingWarning
from decodekit.config.settings import Settings
from decodekit.draw.masks import top_k_mask, top_p_mask
from decodekit.draw.multinomial import gumbel_top_k, multinomial
from decodekit.generation import astream, distribution, generate, generate_batch, stream
from decodekit.lazy import submodule
from decodekit.models.base import Model
from decodekit.models.function import FunctionModel
from decodekit.results.distributions import Distribution
from decodekit.results.step import Step
from decodekit.stages.base import History, Stage
from decodekit.trace import Trace

# These come from the leaves, each of which is imported when one of its names is first used.
_LEAVES = {
    "attribute": "analysis.attribute",
    "infer_settings": "analysis.inference.infer",
    "Comparison": "analysis.compare",
    "compare": "analysis.compare",
    "compare_models": "analysis.fidelity.comparing",
    "Finding": "analysis.findings.base",
    "diagnose": "analysis.findings.diagnose",
    "pivots": "analysis.futures.pivots",
    "futures": "analysis.futures.search",
    "spellings": "analysis.futures.spellings",
    "score": "analysis.score",
    "predict_drafts": "analysis.speculation",
    "check_stage": "analysis.stage_check",
    "stable_range": "analysis.stable",
    "recommend": "analysis.sweep.recommend",
    "summarize": "analysis.sweep.summary",
    "reopen": "analysis.sweep.table",
    "sweep": "analysis.sweep.table",
    "load": "backends.loading",
    "connect": "backends.server.connecting",
    "read_settings": "engines.reading",
    "SequenceGenerator": "engines.sequence_generator",
    "write_settings": "engines.writing",
    "record_ctranslate2": "recorders.ctranslate2.recording",
    "from_response": "recorders.responses.reading",
    "read_log": "recorders.logs.reading",
    "from_text": "recorders.text.reading",
    "record": "recorders.transformers.recording",
}

if TYPE_CHECKING:
    from decodekit.analysis.attribute import attribute
    from decodekit.analysis.compare import Comparison, compare
    from decodekit.analysis.fidelity.comparing import compare_models
    from decodekit.analysis.findings.base import Finding
    from decodekit.analysis.findings.diagnose import diagnose
    from decodekit.analysis.futures.pivots import pivots
    from decodekit.analysis.futures.search import futures
    from decodekit.analysis.futures.spellings import spellings
    from decodekit.analysis.inference.infer import infer_settings
    from decodekit.analysis.score import score
    from decodekit.analysis.speculation import predict_drafts
    from decodekit.analysis.stable import stable_range
    from decodekit.analysis.stage_check import check_stage
    from decodekit.analysis.sweep.recommend import recommend
    from decodekit.analysis.sweep.summary import summarize
    from decodekit.analysis.sweep.table import reopen, sweep
    from decodekit.backends.loading import load
    from decodekit.backends.server.connecting import connect
    from decodekit.engines.reading import read_settings
    from decodekit.engines.sequence_generator import SequenceGenerator
    from decodekit.engines.writing import write_settings
    from decodekit.recorders.ctranslate2.recording import record_ctranslate2
    from decodekit.recorders.logs.reading import read_log
    from decodekit.recorders.responses.reading import from_response
    from decodekit.recorders.text.reading import from_text
    from decodekit.recorders.transformers.recording import record
else:

    def __getattr__(name: str) -> object:
        if name not in _LEAVES:
            return submodule(__name__, name)
        globals()[name] = getattr(import_module(f"{__name__}.{_LEAVES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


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
    "attribute",
    "check_stage",
    "compare",
    "compare_models",
    "connect",
    "diagnose",
    "distribution",
    "from_response",
    "from_text",
    "futures",
    "generate",
    "generate_batch",
    "gumbel_top_k",
    "infer_settings",
    "load",
    "multinomial",
    "pivots",
    "predict_drafts",
    "read_log",
    "read_settings",
    "recommend",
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
    "write_settings",
]
