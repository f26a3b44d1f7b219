"""transformers' logits processors as stages."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from decodekit.recorders.transformers.arguments import BatchSlot
from decodekit.stages import STAGES
from decodekit.stages.base import History
from decodekit.stages.own.custom import Custom, name_of

# The setting from which transformers builds each processor.
_SETTINGS = {
    "RepetitionPenaltyLogitsProcessor": "repetition_penalty",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "MinLengthLogitsProcessor": "min_length",
    "MinNewTokensLengthLogitsProcessor": "min_new_tokens",
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
    "TemperatureLogitsWarper": "temperature",
    "TopHLogitsWarper": "top_h",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
    "TypicalLogitsWarper": "typical_p",
    "EpsilonLogitsWarper": "epsilon_cutoff",
    "EtaLogitsWarper": "eta_cutoff",
    "UnbatchedClassifierFreeGuidanceLogitsProcessor": "guidance_scale",
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size",
    "PrefixConstrainedLogitsProcessor": "prefix_allowed_tokens_fn",
    "InfNanRemoveLogitsProcessor": "remove_invalid_values",
    "ExponentialDecayLengthPenalty": "exponential_decay_length_penalty",
    "WatermarkLogitsProcessor": "watermarking_config",
    "SynthIDTextWatermarkLogitsProcessor": "watermarking_config",
    "LogitNormalization": "renormalize_logits",
}
# These hold a KV cache or a history of the whole batch, which is too much to copy at each step.
_STATEFUL = (
    "UnbatchedClassifierFreeGuidanceLogitsProcessor",
    "SynthIDTextWatermarkLogitsProcessor",
)

MODELLED = tuple(name for name in _SETTINGS.values() if name in STAGES)


def setting_of(processor: Any) -> str | None:
    return _SETTINGS.get(type(processor).__name__)


def as_stage(stage: Custom, name: str | None, slot: BatchSlot, taken: Collection[str]) -> Custom:
    """Stages are ordered by name, so each gets one of its own."""
    stem = name or stage.name
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    unique = next(name for name in names if name not in taken and name not in STAGES)
    layout = BatchLayout(slot.index, slot.batch, slot.rows, slot.padding)
    return replace(stage, name=unique, layout=layout if stage.function else None)


def snapshot(processor: Any) -> Custom:
    """A stage that holds a copy of the processor in its present state."""
    if type(processor).__name__ in _STATEFUL:
        return Custom(name_of(processor))
    with warnings.catch_warnings(action="ignore"):  # they would reach the user's own call
        return Custom.wrap(processor)


@dataclass(frozen=True)
class BatchLayout:
    """Calls a processor in a later run, on a batch laid out like the one that it was made for."""

    index: int
    batch: int
    rows: int
    padding: tuple[int, ...]

    def __call__(self, processor: Any, scores: Tensor, history: History) -> Tensor:
        results = []
        padding = history.ids.new_tensor(self.padding).expand(len(scores), -1)
        ids = torch.cat([padding, history.ids], -1)
        for start in range(0, len(scores), self.rows):
            # The last row fills any spare place, and copies stand in for the other prompts.
            rows = torch.arange(start, start + self.rows).clamp(max=len(scores) - 1)
            rows = rows.repeat(self.batch)
            results.append(processor(ids[rows], scores[rows]).split(self.rows)[self.index])
        return torch.cat(results)[: len(scores)]
