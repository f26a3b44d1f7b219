"""What `compare_models` found: the figures, their intervals, and where they come from."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from decodekit.analysis.compare import Comparison, compare
from decodekit.analysis.fidelity import verdict, wording
from decodekit.analysis.fidelity.cases import Case, LeftOut, Sides
from decodekit.analysis.fidelity.figures import FIGURES, figures_of, intervals
from decodekit.analysis.fidelity.scoring import ScoredText, StepFigures
from decodekit.checks.values import Number
from decodekit.checks.wording import plural
from decodekit.loop import Run
from decodekit.models.base import Model
from decodekit.models.identity import Identity
from decodekit.trace import Trace

_TOKENS = {"token_id": "token", "top_reference": "top_reference", "top_candidate": "top_candidate"}
_CONTEXT_TOKENS = 8  # shown before a step


class ModelReport:
    """From `compare_models`. If `is_bound`, each figure is the best that the entries allow."""

    kl: float  # the mean of KL(reference ‖ candidate) over the steps, in nats
    kl_p99: float
    top1: float  # the share of steps with the same likeliest token
    perplexity_ratio: float  # the candidate's perplexity on the texts ÷ the reference's
    changed: float  # the share of steps at which the settings would pick another token

    def __init__(
        self,
        sides: Sides,
        texts: Sequence[ScoredText],
        left_out: Sequence[LeftOut],
        interrupted: bool = False,
    ) -> None:
        self._sides, self._texts = sides, sorted(texts, key=lambda text: text.place)
        self.left_out, self.interrupted = sorted(left_out), interrupted
        self.is_bound = any(text.is_bound for text in texts)
        measured = [text.rounding for text in self._texts if text.rounding is not None]
        # The reference's divergence from itself, when it computes the same steps in another way.
        self.rounding = fmean(own.recomputed for own in measured) if measured else None
        coarse = [own.in_bfloat16 for own in measured if own.in_bfloat16 is not None]
        self._in_bfloat16 = fmean(coarse) if coarse else None
        vars(self).update(figures_of(self._steps))
        both = sides.examples(self._texts[0].place)
        self._vocabulary, self.names = both[0].vocabulary, _names(both)
        self.notes = (
            *wording.left_out_notes(left_out),
            *wording.caveats(sides, self._texts),
            *verdict.differences(*map(_identity, both)),
            *["The comparison did not finish."] * interrupted,
        )

    @property
    def within_rounding(self) -> bool:
        """Whether rounding accounts for the difference, on average and at the worst step."""
        return verdict.is_rounding(self._steps.kl.to_numpy(), self.rounding)

    def summary(self, confidence: float = 0.95) -> pd.DataFrame:
        """Each figure's `value`, and its interval over prompts. One prompt gives none."""
        groups = pd.factorize(np.array([text.prompt_key.hex() for text in self._texts]))[0]
        confidence = Number(0, 1, above=True)("confidence", confidence)
        bounds = intervals(self._steps, groups[self._steps.text], confidence)
        rows = {name: (getattr(self, name), *bounds[name]) for name in FIGURES}
        return pd.DataFrame.from_dict(rows, "index", columns=["value", "low", "high"])

    def to_frame(self) -> pd.DataFrame:
        """A row per prompt."""
        rows = [
            {"prompt": text.given, "text": self._vocabulary.decode(_ids(text)), "steps": len(own)}
            | figures_of(own)
            for text, (_, own) in zip(self._texts, self._steps.groupby("text"), strict=True)
        ]
        return pd.DataFrame(rows, index=[text.label for text in self._texts])

    def by_position(self, bins: int = 12) -> pd.DataFrame:
        """A row per span of positions, of about as many steps each. They count the prompt too."""
        steps, bins = self._steps, Number(1, whole=True)("bins", bins)
        edges = np.quantile(steps.position, np.arange(bins) / bins, method="lower")
        spans = steps.groupby(np.searchsorted(edges, steps.position, side="right"))
        rows = [
            {"first": own.position.min(), "last": own.position.max(), "steps": len(own)}
            | figures_of(own)
            for _, own in spans
        ]
        return pd.DataFrame(rows)

    def steps(self) -> pd.DataFrame:
        """A row per step. `prompt` is its label in `to_frame`."""
        return self._labelled(self._steps)

    def worst(self, count: int = 10) -> pd.DataFrame:
        """The steps with the highest `kl`. `open` takes a row's number."""
        worst = self._steps.nlargest(Number(1, whole=True)("count", count), "kl")
        before = [
            self._vocabulary.decode(_ids(self._texts[text])[max(step - _CONTEXT_TOKENS, 0) : step])
            for text, step in zip(worst.text, worst.step, strict=True)
        ]
        frame = self._labelled(worst).reset_index(drop=True)
        frame.insert(3, "after", before)
        return frame

    def open(self, rank: int = 0) -> Comparison:
        """Both sides along the text of a row of `worst`, with that step as its `focus`."""
        rank = Number(0, len(self._steps) - 1, whole=True)("rank", rank)
        row = self._steps.nlargest(rank + 1, "kl").iloc[-1]
        if math.isnan(row.top_candidate) and row.kl == math.inf:
            raise ValueError("The candidate's logits are NaN there, so there is nothing to show.")
        case, ids = self._case(int(row.text)), _ids(self._texts[int(row.text)])
        sides: list[Any] = [self._sides.reference, self._sides.candidate]
        if case.reply is None:
            a = Trace.complete(Run.start(sides[0], case.prompt, case.settings), sides[0])
            if a.token_ids[: len(ids)] != ids:  # rounding in the batch decided a near tie
                a = a.rerun(forced_token_ids=ids)
            comparison = compare(a, sides[1])
        elif case.replies[0]:
            comparison = compare(case.reply, case.replies[1] or sides[1])
        else:
            swapped = compare(case.reply, sides[0])
            note = "Here a is the candidate, whose reply was logged, and b is the reference."
            comparison = replace(swapped, notes=(note, *swapped.notes))
        return replace(comparison, focus=int(row.step))

    def assert_within(
        self,
        kl: float | None = None,
        top1: float | None = None,
        *,
        kl_p99: float | None = None,
        perplexity_ratio: float | None = None,
        changed: float | None = None,
    ) -> None:
        """Raise an `AssertionError` if `top1` is below its limit, or another above its own."""
        __tracebackhide__ = True  # pytest then points at the caller's line
        given = dict(zip(FIGURES, (kl, kl_p99, top1, perplexity_ratio, changed), strict=True))
        if not (limits := {name: limit for name, limit in given.items() if limit is not None}):
            raise ValueError("Give a limit, as in assert_within(kl=0.01, top1=0.97).")
        failures = ["the comparison did not finish"] * self.interrupted
        for name, limit in limits.items():
            limit = Number(0, 1 if name in ("top1", "changed") else math.inf)(name, limit)
            value, is_least = getattr(self, name), name == "top1"
            if not (value >= limit if is_least else value <= limit):
                side = "below" if is_least else "above"
                failures.append(f"{name} is {self._bound(name)}{value:.4g}, {side} {limit:g}")
        if failures:
            raise AssertionError(
                f"{self.names[1]} against {self.names[0]}: {'; '.join(failures)}. "
                f"{self.worst_in_words()}"
            )

    def verdict(self) -> list[str]:
        """What the size means, and whether it depends on the position."""
        return verdict.sentences(self._steps, self.rounding, self._in_bfloat16, self.is_bound)

    def worst_in_words(self) -> str:
        given = self._texts[self._steps.text.iloc[self._steps.kl.argmax()]].given
        return wording.worst_step(self.worst(1).iloc[0], given, self._bound("kl"))

    def title(self) -> str:
        sizes = f"{plural(len(self._texts), 'prompt')}, {plural(len(self._steps), 'step')}"
        return f"{self.names[1]} against {self.names[0]}: {sizes}"

    def lines(self) -> list[tuple[str, str, str]]:
        """Each figure's name, its value and its interval, as text."""
        rows = []
        for name, (value, low, high) in zip(FIGURES, self.summary().to_numpy(), strict=True):
            text = [wording.figure_text(name, x) for x in (value, low, high)]
            span = "" if math.isnan(low) else f"{text[1]} to {text[2]}"
            is_unknown = name == "changed" and self._steps.changed.isna().all()
            rows.append(
                (name, "unknown", "") if is_unknown else (name, self._bound(name) + text[0], span)
            )
        return rows

    def __repr__(self) -> str:
        table = [f"  {n:17}{value}{f'  ({span})' * bool(span)}" for n, value, span in self.lines()]
        worst = [] if self.within_rounding else [self.worst_in_words()]
        return "\n".join([self.title(), *table, *self.verdict(), *worst, *self.notes])

    @cached_property
    def _steps(self) -> pd.DataFrame:
        """`text` is a place in `_texts`."""
        texts, counts = self._texts, [len(text.figures) for text in self._texts]
        steps = np.concatenate([np.arange(count) for count in counts])
        starts = np.repeat([text.prompt_tokens for text in texts], counts)
        where = {"text": np.repeat(range(len(texts)), counts), "step": steps}
        figures = np.concatenate([text.figures for text in texts]).T
        columns = dict(zip(StepFigures._fields, figures, strict=True))
        return pd.DataFrame(where | {"position": starts + steps} | columns)

    def _labelled(self, steps: pd.DataFrame) -> pd.DataFrame:
        frame = steps.rename(columns={"text": "prompt", "token_id": "token"})
        frame["prompt"] = pd.Series([self._texts[i].label for i in steps.text], steps.index, object)
        for ids, name in _TOKENS.items():
            labels = [None if math.isnan(i) else self._vocabulary.label(int(i)) for i in steps[ids]]
            frame[name] = pd.Series(labels, steps.index, object)
        return frame

    def _case(self, at: int) -> Case:
        text = self._texts[at]
        case = self._sides.case(text.place, text.label, text.given)
        assert isinstance(case, Case)
        return case

    def _bound(self, name: str) -> str:
        is_open = {"top1": self._steps.same_top, "changed": self._steps.changed}
        is_bound = is_open[name].isna().any() if name in is_open else self.is_bound
        if name == "perplexity_ratio":
            is_bound = any(text.has_unlisted for text in self._texts)
        return ("at most " if name == "top1" else "at least ") * bool(is_bound)


def _ids(text: ScoredText) -> list[int]:
    return list(text.figures[:, StepFigures._fields.index("token_id")].astype(int).tolist())


def _names(sides: list[Model | Trace]) -> tuple[str, ...]:
    """With their precisions, where those differ."""
    names = [side.name if isinstance(side, Model) else side.model_name for side in sides]
    dtypes = [side.dtype if sides[0].dtype != sides[1].dtype else None for side in sides]
    return tuple(f"{n} in {d}" if d else n for n, d in zip(names, dtypes, strict=True))


def _identity(side: Model | Trace) -> Identity:
    return side.cache.identity if isinstance(side, Model) else side.identity
