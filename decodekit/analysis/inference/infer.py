"""`infer_settings`: is my provider really using the settings that I sent?"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from decodekit.analysis.findings.base import Finding
from decodekit.analysis.inference.likelihood import Cuts, GridCell, Ranked, compressed_row
from decodekit.analysis.inference.search import Fit, GridSearch, most_outliers
from decodekit.checks.values import expect
from decodekit.checks.wording import listing, plural
from decodekit.config.settings import UNKNOWN, Settings
from decodekit.trace import Trace

_MOST_TOKENS = 4000
_AS_GOOD = 2.0  # nats of score within which another explanation is given too
_UNLIKELY = math.log(1e-4)  # a text that its stated settings give less often rules them out
_OFF = {"temperature": 1, "top_k": math.inf, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


@dataclass(frozen=True, repr=False)
class Inference:
    explanations: tuple[Settings, ...]  # that fit about equally well, the best first
    ranges: Mapping[str, tuple[float, float]]  # a top-k of inf is none
    tokens: int
    findings: tuple[Finding, ...]  # about stated settings that the text rules out
    notes: tuple[str, ...]

    @property
    def settings(self) -> Settings:
        return self.explanations[0]

    def to_frame(self) -> pd.DataFrame:
        """A row per setting: its `value` in the best explanation, and its plausible range."""
        rows = {
            name: (getattr(self.settings, name), low, high, low <= _OFF[name] <= high)
            for name, (low, high) in self.ranges.items()
        }
        columns = ["value", "low", "high", "may_be_off"]
        return pd.DataFrame(rows.values(), list(rows), columns).rename_axis("setting")

    def __repr__(self) -> str:
        fits = [f"{'or ' * bool(i)}{_written(own)}" for i, own in enumerate(self.explanations)]
        lines = [f"Inferred from {plural(self.tokens, 'token')}", *fits]
        return "\n  ".join([*lines, *map(str, self.findings), *self.notes])


def infer_settings(traces: Trace | Iterable[Trace]) -> Inference:
    """Fit temperature, top-k, top-p, min-p and the repetition penalty to texts, by likelihood.

    The traces, from `from_text`, `from_response` or a log, must hold the model that wrote them.
    """
    expect(traces, Trace | Iterable, "a Trace or several")
    stated: list[Settings] = []
    steps = _steps([traces] if isinstance(traces, Trace) else traces, stated)
    if not (rows := list(islice(steps, _MOST_TOKENS))):
        raise ValueError("There are no tokens to infer settings from.")
    notes = [f"Only the first {_MOST_TOKENS:,} tokens are used."] * (len(rows) == _MOST_TOKENS)
    search = GridSearch(torch.stack(rows))
    if penalties := search.greedy_penalties():
        explanations = [Settings(temperature=0, repetition_penalty=min(penalties))]
        ranges = {"temperature": (0.0, math.inf), "top_k": (1.0, math.inf), "top_p": (0.0, 1.0)}
        ranges |= {"min_p": (0.0, 1.0), "repetition_penalty": (min(penalties), max(penalties))}
        notes.append("Every token is the best one. The text cannot tell which setting saw to that.")
    else:
        for _ in range(most_outliers(len(rows))):
            if (at := search.outlier()) is None:
                break
            search = GridSearch(search.rows[torch.arange(len(search.rows)) != at])
        if outliers := len(rows) - len(search.rows):
            notes.append(
                f"{plural(outliers, 'token')} fit nothing else, and may have been misread."
            )
        search.explore()
        explanations, ranges = _alternatives(search.explanations()), search.ranges()
        notes += _limits(ranges, explanations[0])
    allowed = ranges if penalties else search.ranges(strict=True)
    findings = _ruled_out(stated, allowed, search, is_greedy=bool(penalties))
    return Inference(tuple(explanations), ranges, len(rows), tuple(findings), tuple(notes))


def _steps(traces: Iterable[Trace], stated: list[Settings]) -> Iterator[Tensor]:
    """A compressed row for each token that was drawn. Each trace's settings go into `stated`."""
    for trace in traces:
        expect(trace, Trace, "a Trace, as from dk.from_text")
        if trace.settings.has_beams:
            raise ValueError("Beam search draws no tokens, so its settings cannot be inferred.")
        stated.append(trace.settings)
        is_whole = not trace.approximate_steps
        model = None if is_whole else trace.require_model("Inferring settings from top entries")
        for index, sequence in enumerate(trace.sequences):
            stored = (step.stored[row] for step, row, _ in trace.route(index))
            rows = model.cache.rows_along(sequence.prefix, whole=True) if model else stored
            history = list(trace.prompt.ids)
            for t, (row, token_id) in enumerate(zip(rows, sequence.token_ids, strict=True)):
                if trace.plan.forced_at(t) is None:
                    yield compressed_row(row.scores(), token_id, history)
                history.append(token_id)


def _alternatives(fits: list[Fit]) -> list[Settings]:
    """The fits that are about as good as the best, unless one only adds settings to a better."""
    kept: dict[frozenset[str], Settings] = {}
    for own in (_settings(fit) for fit in fits if fit.score >= fits[0].score - _AS_GOOD):
        names = frozenset([*_used(own), *filter(None, [own.preset])])
        if not any(other <= names and kept[other].preset == own.preset for other in kept):
            kept[names] = own
    return list(kept.values())


def _used(settings: Settings) -> dict[str, float]:
    values = {name: getattr(settings, name) for name in _OFF}
    return {n: v for n, v in values.items() if n == "temperature" or v not in (0, _OFF[n])}


def _settings(fit: Fit) -> Settings:
    top_k, top_p, min_p = fit.cuts
    values: dict[str, Any] = {
        "temperature": fit.temperature,
        "top_k": 0 if top_k == math.inf else int(top_k),
        "top_p": min(math.ceil(100 * top_p - 0.2) / 100, 1.0),
        "min_p": float(f"{min_p:.2g}"),
        "repetition_penalty": fit.repetition_penalty,
    }
    needs_order = fit.temperature_last and (fit.uses[0] or values["top_p"] < 1 or min_p > 0)
    return Settings("llama.cpp" if needs_order else None, **values)


def _written(settings: Settings) -> str:
    used = [f"{name}={value:g}" for name, value in _used(settings).items()]
    return ", ".join(used) + ", with the temperature last as in llama.cpp" * bool(settings.preset)


def _limits(ranges: Mapping[str, tuple[float, float]], best: Settings) -> Iterator[str]:
    low, high = ranges["temperature"]
    if high - low > 0.6:
        yield "The text cannot tell the temperature well. More tokens, or more open ones, would."
    if ranges["repetition_penalty"][1] == math.inf and best.repetition_penalty > 1:
        yield "The text cannot tell the repetition penalty from any stronger one."
    if low > 2:
        yield "No usual settings fit. Is this the model that wrote the text, after this prompt?"


def _ruled_out(
    stated: list[Settings],
    ranges: Mapping[str, tuple[float, float]],
    search: GridSearch,
    is_greedy: bool,
) -> Iterator[Finding]:
    """Only what all the traces state alike is judged."""
    would_vary = False
    if is_greedy and (sampler := _stated_sampler(stated, search)):
        cell, cuts = sampler
        would_vary = cell.likelihood(cuts) < _UNLIKELY
        # The ranges of a greedy fit say nothing against settings that could have drawn the text.
        if not would_vary and cell.keeps_all(cuts):
            return
    faults = []
    for name, (low, high) in ranges.items():
        said = {None if own.origin(name) == UNKNOWN else getattr(own, name) for own in stated}
        if len(said) > 1 or (value := said.pop()) is None:
            continue
        value = math.inf if name == "top_k" and value <= 0 else value
        value = 0 if name == "temperature" and not stated[0].sampling else value
        is_idle = not stated[0].sampling and name not in ("temperature", "repetition_penalty")
        # What is not asked for can be a default of the server's, so it is judged too.
        if not (is_idle or low <= value <= high):
            asked = "off" if value == _OFF[name] and name != "temperature" else f"{value:g}"
            faults.append(f"{name} is {asked}, where the text allows {low:g} to {high:g}")
    if would_vary and not faults:
        faults.append("sampling is on, yet every token is the best one")
    if faults:
        message = f"The text rules out its stated settings: {listing(faults)}."
        yield Finding("ignored_setting", message, (), {})


def _stated_sampler(stated: list[Settings], search: GridSearch) -> tuple[GridCell, Cuts] | None:
    """The first trace's settings on the search's rows, if all traces are known to sample."""
    own = stated[0]
    if own.origin("temperature") == UNKNOWN or not all(other.sampling for other in stated):
        return None
    cell = GridCell(Ranked(search.rows, own.repetition_penalty, False), own.temperature)
    top_k = own.top_k if own.top_k > 0 else math.inf
    return cell, Cuts(top_k, own.top_p, own.min_p)
