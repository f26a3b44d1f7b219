"""A sweep's columns that judge the text: the user's metrics, and scores against references."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from decodekit.checks.values import several, text
from decodekit.checks.wording import warn

Metrics = Mapping[str, Callable[[str], Any] | Callable[[str, Any], Any]]

_SCORES = ("exact_match", "chrf", "bleu")


def check_metrics(metrics: Any, has_references: bool, taken: Collection[str]) -> Metrics:
    if not isinstance(metrics, Mapping | None) or not all(map(callable, (metrics or {}).values())):
        raise ValueError("metrics must map column names to functions of the text.")
    for name, metric in (metrics or {}).items():
        if name in taken or (has_references and name in _SCORES):
            raise ValueError(f"The metric {name!r} has the name of a built-in column. Rename it.")
        second = _reference_parameter(metric)
        if second and second.default is second.empty and not has_references:
            raise ValueError(f"The metric {name!r} takes a reference. Pass references=[...].")
    return metrics or {}


def read_references(references: Any, prompts: int, metrics: Metrics) -> list[Any] | None:
    """Each prompt's, in order. It is text or several texts, unless a metric is there to read it."""
    if references is None:
        return None
    if isinstance(references, Mapping | pd.DataFrame) or not isinstance(references, Iterable):
        raise ValueError(f"references must be a list, not {type(references).__name__}.")
    items = list(several("references", references))
    if len(items) != prompts:
        raise ValueError(f"There are {len(items):,} references for {prompts:,} prompts.")
    if not any(map(_reference_parameter, metrics.values())):
        _as_texts(items)
    return items


def measured(frame: pd.DataFrame, metrics: Metrics, references: list[Any] | None) -> pd.DataFrame:
    """`references` has one for each row. Metrics run here, so they need not be picklable."""
    if references is not None:
        frame = _with_scores(frame, references)
    for name, metric in metrics.items():
        second = None if references is None else _reference_parameter(metric)
        values, errors = [], []
        for row, own in enumerate(frame["text"]):
            try:
                value = _called(metric, own, second, references[row] if references else None)
                values.append(value.item() if getattr(value, "ndim", None) == 0 else value)
            except KeyboardInterrupt:
                warn(f"Interrupted while measuring {name!r}. Returning the rows without it.")
                return frame
            except Exception as error:  # the samples cost far more than the metric
                values.append(np.nan)
                errors.append(f"{error!r} on {own!r:.60}")
        if errors:
            warn(f"The metric {name!r} is NaN in {len(errors):,} rows. It raised {errors[0]}.")
        frame[name] = values
    return frame


def _called(metric: Any, text: str, second: inspect.Parameter | None, reference: Any) -> Any:
    if second is None:
        return metric(text)
    is_keyword = second.kind == second.KEYWORD_ONLY
    return metric(text, **{second.name: reference}) if is_keyword else metric(text, reference)


def _reference_parameter(metric: Callable[..., Any]) -> inspect.Parameter | None:
    """A second parameter with a default, as in `lambda text, n=3`, is one only if named so."""
    try:
        parameters = inspect.signature(metric).parameters.values()
    except ValueError:  # some built-in functions do not say
        return None
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    second = (p for p in positional[1:2] if p.default is p.empty or p.name.startswith("ref"))
    named = (p for p in parameters if p.kind == p.KEYWORD_ONLY and p.name.startswith("ref"))
    return next(chain(second, named), None)


def _as_texts(references: list[Any]) -> list[list[str]]:
    texts = [
        [text(f"reference {i}", one) for one in several("references", item)]
        for i, item in enumerate(references)
    ]
    if not all(texts):
        raise ValueError(f"Reference {texts.index([])} is an empty list.")
    return texts


def _with_scores(frame: pd.DataFrame, references: list[Any]) -> pd.DataFrame:
    from sacrebleu.metrics import BLEU, CHRF

    try:
        texts = _as_texts(references)
    except ValueError:  # such as numbers, which are for the user's metric alone
        return frame
    scorers = CHRF(), BLEU(effective_order=True)
    rows = [
        (
            own.strip() in map(str.strip, wanted),
            *(scorer.sentence_score(own.strip(), wanted).score for scorer in scorers),
        )
        for own, wanted in zip(frame["text"], texts, strict=True)
    ]
    frame[list(_SCORES)] = pd.DataFrame(rows, frame.index, list(_SCORES))
    return frame
