"""A trace as a JSON document and tensors."""

from dataclasses import fields
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from decodekit.config.options import OPTIONS
from decodekit.config.settings import Settings
from decodekit.results.logits import ExactRows, Rows, TopRows
from decodekit.results.step import Sequence, Step
from decodekit.results.trace_data import TraceData
from decodekit.stages.base import Custom, Stage
from decodekit.storage.container import byte_tensor
from decodekit.tokens.prefix import Prefix

_OUTCOME = ("text", "score", "finish_reason", "length")


def pack(trace: TraceData) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tables, prompt, pieces = _Tables(trace), trace.prompt, trace.vocabulary.pieces
    document = {
        "model_name": trace.model_name,
        "engine": trace.engine,
        "notes": trace.notes,
        "prompt": {f.name: getattr(prompt, f.name) for f in fields(prompt)},
        "special_ids": sorted(trace.vocabulary.special_ids),
        "preset": trace.settings.preset,
        "settings": _settings(trace.settings),
        # As compiled, so that a later change to a preset cannot change what the file shows.
        "stages": [_stage(stage) for stage in trace.stages],
        "max_steps": trace.plan.max_steps,
        "limit_reason": trace.plan.limit_reason,
        "steps": [tables.step(step) for step in trace.steps],
        "sequences": tables.refer(trace.sequences),
        "outcomes": tables.outcomes,
    }
    tensors = {
        "piece_bytes": byte_tensor(b"".join(pieces)),
        "piece_ends": torch.tensor(list(accumulate(map(len, pieces)))),
        "logits": _joined([row[None] for row in tables.exact], torch.empty(0, len(pieces))),
        "top_ids": _joined([rows.ids for rows in tables.top], torch.empty(0, 0, dtype=torch.long)),
        "top_values": _joined([rows.values for rows in tables.top], torch.empty(0, 0)),
        "top_tail": _joined([rows.tail for rows in tables.top], torch.empty(0, 1)),
    }
    return document, tensors


def _joined(parts: list[Tensor], empty: Tensor) -> Tensor:
    joined = torch.cat([part.detach().cpu() for part in parts]) if parts else empty
    return joined.float() if joined.is_floating_point() else joined


def _settings(settings: Settings) -> dict[str, Any]:
    """Every setting, neutral ones too, because a later release may have other defaults."""
    values = {name: getattr(settings, name) for name in OPTIONS}
    values["stages"] = [_stage(Custom.wrap(stage)) for stage in settings.stages]
    return {name: {"value": v, "origin": settings.origin(name)} for name, v in values.items()}


def _stage(stage: Stage) -> dict[str, Any]:
    custom = isinstance(stage, Custom)
    names = ["from_step"] if custom else [f.name for f in fields(stage)]
    values = {name: getattr(stage, name) for name in names}
    parameters = {name: sorted(v) if isinstance(v, frozenset) else v for name, v in values.items()}
    return {"name": stage.name, "custom": custom, "parameters": parameters}


class _Tables:
    """What steps share: rows of logits, and finished sequences. Each is stored once."""

    def __init__(self, trace: TraceData) -> None:
        self.exact: list[Tensor] = []
        self.top: list[TopRows] = []
        self.outcomes: list[dict[str, Any]] = []
        self._top_count = 0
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

    def _rows(self, rows: Rows) -> list[int]:
        if not isinstance(rows, ExactRows):
            self.top.append(rows)
            self._top_count += len(rows.ids)
            return list(range(self._top_count - len(rows.ids), self._top_count))
        for row in rows.rows:
            if id(row) not in self._stored:
                self._stored[id(row)] = len(self.exact)
                self.exact.append(row)
        return [self._stored[id(row)] for row in rows.rows]
