"""A trace as a JSON document and tensors."""

import math
from dataclasses import asdict, fields
from itertools import accumulate
from typing import Any

import torch

from decodekit.checks import limits
from decodekit.config.banned import banned_words
from decodekit.config.options import OPTIONS, setting_ids
from decodekit.config.settings import Settings
from decodekit.results.partial_row import PartialRow
from decodekit.results.row import Row
from decodekit.results.step import Sequence, Step
from decodekit.results.trace_data import TraceData
from decodekit.stages.base import Stage
from decodekit.stages.own.custom import Custom
from decodekit.storage.container import Parts, byte_tensor
from decodekit.storage.schema import FACTS
from decodekit.tokens.prefix import Prefix

_OUTCOME = ("text", "score", "finish_reason", "length")


def pack(trace: TraceData) -> tuple[dict[str, Any], dict[str, Parts]]:
    tables, prompt, size = _Tables(trace), trace.prompt, trace.vocabulary.size
    limits.check("The vocabulary size", size, limits.SAVED_VOCABULARY)
    document = {
        "model_name": trace.model_name,
        "dtype": trace.dtype,
        "fingerprint": trace.identity.weights,
        "model_facts": asdict(trace.identity.facts),
        "conventions": asdict(trace.conventions),
        **{name: getattr(trace, name) for name in FACTS},
        "draft_rounds": [each._asdict() for each in trace.draft_rounds],
        "engine": trace.engine,
        "notes": trace.notes,
        "prompt": {f.name: getattr(prompt, f.name) for f in fields(prompt)},
        "vocabulary_size": size,
        "special_ids": sorted(trace.vocabulary.special_ids),
        "preset": trace.settings.preset,
        "beam_rules": asdict(trace.settings.engine.beam_rules),
        "settings": _settings(trace.settings),
        # As compiled, so that a later change to a preset cannot change what the file shows.
        "stages": [_stage(stage) for stage in trace.stages],
        "max_steps": trace.plan.max_steps,
        "limit_reason": trace.plan.limit_reason,
        "steps": [tables.step(step) for step in trace.steps],
        "sequences": tables.refer(trace.sequences),
        "outcomes": tables.outcomes,
        "partial_rows": list(map(_partial_row, tables.partial)),
    }
    shown = range(size) if tables.whole else _shown_ids(trace, tables.partial)
    pieces = (
        list(map(trace.vocabulary.piece, shown)) if len(shown) < size else trace.vocabulary.pieces
    )
    return document, {
        "piece_ids": [torch.tensor(shown, dtype=torch.int32)],
        "piece_bytes": [byte_tensor(b"".join(pieces))],
        "piece_ends": [torch.tensor(list(accumulate(map(len, pieces))), dtype=torch.long)],
        "logits": [row.scores().float()[None] for row in tables.whole]
        or [torch.empty(0, size).float()],
        "partial_ids": [byte_tensor(b"".join(r.packed_ids for r in tables.partial), "i4")],
        "partial_values": [byte_tensor(b"".join(r.packed_values for r in tables.partial), "f4")],
    }


def _shown_ids(trace: TraceData, rows: list[PartialRow]) -> list[int]:
    """The ids whose pieces are saved when a trace has no whole row: all that it can display."""
    ids = {*trace.prompt.ids, *trace.prompt.padded(), *trace.vocabulary.special_ids}
    ids.update(trace.conventions.model_eos_ids)
    ids.update(*(named for _, named in setting_ids(trace.settings.effective())))
    # The suggestion for an evaded ban lists the other tokens that spell its text.
    texts = [trace.vocabulary.spell(sequence.token_ids) for sequence in trace.sequences]
    for word in banned_words(trace.settings, trace.vocabulary):
        if any(word in text for text in texts):
            ids.update(trace.vocabulary.overlapping(word))
    ids.update(c.token_id for step in trace.steps for c in step.candidates)
    ids.update(*(each.token_ids for each in trace.draft_rounds))
    for row in rows:
        ids.update(row.ids.tolist())
    return sorted(i for i in ids if i < trace.vocabulary.size)


def _partial_row(row: PartialRow) -> dict[str, Any]:
    return {
        **{name: getattr(row, name) for name in ("entries", "tail", "ceiling", "is_logprobs")},
        "alive": None if math.isnan(row.alive) else int(row.alive),
        "entropy": row.whole_entropy,
        "standings": [
            {"token_id": i, "rank": int(rank), "mass": mass}
            for i, (rank, mass) in row.low_ranks.items()
        ],
    }


def _settings(settings: Settings) -> dict[str, Any]:
    """Every setting, neutral ones too, because a later release may have other defaults."""
    values = {name: getattr(settings, name) for name in OPTIONS}
    values["stages"] = [_stage(stage) for stage in settings.stages]
    return {name: {"value": v, "origin": settings.origin(name)} for name, v in values.items()}


def _stage(stage: Stage) -> dict[str, Any]:
    custom = isinstance(stage, Custom)
    names = (
        ["from_step", "class_name", "numbers"]
        if custom
        else [f.name for f in fields(stage) if f.compare]
    )
    values = {name: getattr(stage, name) for name in names}
    parameters = {name: sorted(v) if isinstance(v, frozenset) else v for name, v in values.items()}
    return {"name": stage.name, "custom": custom, "parameters": parameters}


class _Tables:
    """What steps share: rows of logits, and finished sequences. Each is stored once."""

    def __init__(self, trace: TraceData) -> None:
        self.whole: list[Row] = []
        self.partial: list[PartialRow] = []
        self.outcomes: list[dict[str, Any]] = []
        self._stored: dict[int, int] = {}  # an object's id -> its index in its table
        # Two samples can share their tokens, but not the row that they came from.
        self._candidates = {
            (c.prefix, c.parent): index
            for step in trace.steps
            for index, c in enumerate(step.candidates)
        }

    def step(self, step: Step) -> dict[str, Any]:
        return {
            "rows": list(map(self._index, step.prefixes)),
            "samples": step.samples,
            "approximate": step.approximate,
            "logits": self._rows(step.stored),
            "effects": [
                {"stage": place, "scores": self._rows(rows)} for place, rows in step.effects.items()
            ],
            "candidates": [
                {
                    "row": c.parent,
                    "token_id": c.token_id,
                    "raw_logprob": c.prefix.raw_logprob,
                    "logprob": c.logprob,
                    "sum": c.sum,
                    "fate": c.fate,
                    "margin": c.margin,
                }
                for c in step.candidates
            ],
            "texts": [{"sample": sample, "text": text} for sample, text in step.texts.items()],
            "summaries": [
                {"row": row, "token_id": token_id} | asdict(summary)
                for (row, token_id), summary in (step.summaries.items() if step.approximate else ())
            ],
            "line": step.line,
            "pool": self.refer(step.pool),
            "evicted": self.refer(step.evicted),
        }

    def refer(self, sequences: tuple[Sequence, ...]) -> list[int]:
        for s in sequences:
            if id(s) not in self._stored:
                self._stored[id(s)] = len(self.outcomes)
                where = {"tokens": s.prefix.position, "candidate": self._index(s.prefix)}
                self.outcomes.append(where | {name: getattr(s, name) for name in _OUTCOME})
        return [self._stored[id(sequence)] for sequence in sequences]

    def _index(self, prefix: Prefix) -> int:
        return self._candidates.get((prefix, prefix.row), 0)

    def _rows(self, rows: tuple[Row, ...]) -> list[int]:
        for row in rows:
            if id(row) not in self._stored:
                table: list[Any] = self.whole if row.is_whole else self.partial
                self._stored[id(row)] = len(table)
                table.append(row)
        return [self._stored[id(row)] for row in rows]
