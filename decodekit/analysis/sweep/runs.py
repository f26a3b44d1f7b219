"""Run a sweep's samples in shared forward passes, and keep their measures but not their logits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from decodekit.analysis.sweep.grid import blaming
from decodekit.config.settings import Settings
from decodekit.loop import BATCH_ROWS, Run, drive, prepare
from decodekit.models.base import Model
from decodekit.results.row import Row
from decodekit.results.step import Step
from decodekit.search.scores import StepScores
from decodekit.tokens.prefix import Prompt


@dataclass(frozen=True)
class Task:
    """One run. It fills several rows of the table if its cell has only one outcome."""

    rows: range
    label: str
    prompt: Prompt
    settings: Settings
    seed: int


class Sample(NamedTuple):
    text: str
    finish_reason: str | None
    length: int
    logprob: float
    repetition: float
    ends_in_loop: bool
    removed_mass: float
    token_ids: list[int]


Finished = tuple[range, Sample]


def batches(tasks: Iterable[Task]) -> Iterator[list[Task]]:
    """The batches do not depend on the executor, so neither does their arithmetic."""
    batch: list[Task] = []
    for task in tasks:
        if batch and sum(other.settings.num_beams for other in (*batch, task)) > BATCH_ROWS:
            yield batch
            batch = []
        batch.append(task)
    yield batch


def run_batch(model: Model, tasks: Sequence[Task]) -> Iterator[Finished]:
    runs = [_MeasuredRun(model, task) for task in tasks]
    for run, _ in drive(model, runs):
        if isinstance(run, _MeasuredRun) and not run.prefixes:
            yield run.task.rows, run.sample()


def repetition(ids: Sequence[int]) -> float:
    """The share of 4-grams that occurred earlier in the same output."""
    grams = [tuple(ids[i : i + 4]) for i in range(len(ids) - 3)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def ends_in_loop(ids: Sequence[int]) -> bool:
    """Whether the output ends with three copies of a phrase of two tokens or more."""
    return any(
        ids[-1] == ids[-1 - size] and ids[-3 * size : -size] == ids[-2 * size :]
        for size in range(2, len(ids) // 3 + 1)
    )


class _MeasuredRun(Run):
    def __init__(self, model: Model, task: Task) -> None:
        settings = task.settings.replace(seed=task.seed, num_return_sequences=1)
        removed: list[list[float]] = []  # [step][row]

        def measure(step: Step, scores: StepScores) -> None:
            each = map(scores.distribution, range(len(step.prefixes)))
            removed.append([d.raw.row.mass_removed_in(d.final.row) for d in each])

        super().__init__(*prepare(model, task.prompt, settings), observer=measure)
        self.task, self._removed = task, removed

    def advance_on(self, model: Model, rows: Sequence[Row]) -> Step:
        with blaming(f"In the cell {self.task.label!r}, on {self.prompt.given!r:.60}"):
            return super().advance_on(model, rows)

    def sample(self) -> Sample:
        best = self.search.sequences()[0]
        ids = best.token_ids
        return Sample(
            text=best.text,
            finish_reason=best.finish_reason,
            length=len(ids),
            logprob=best.logprob,
            repetition=repetition(ids),
            ends_in_loop=ends_in_loop(ids),
            removed_mass=fmean(self._removed[t][row] for t, row in enumerate(best.rows)),
            token_ids=ids,
        )
