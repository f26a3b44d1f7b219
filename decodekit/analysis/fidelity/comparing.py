"""`compare_models`: a quantised, converted, merged or served model against its original."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import closing
from itertools import islice
from typing import Any, Unpack

from decodekit.analysis.fidelity.cases import Case, LeftOut, Sides
from decodekit.analysis.fidelity.report import ModelReport
from decodekit.analysis.fidelity.scoring import ScoredText, score_batch
from decodekit.analysis.fidelity.wording import left_out_notes
from decodekit.analysis.vocabularies import check_tokenizers
from decodekit.analysis.workers import check_executor, run_on
from decodekit.checks.values import flag
from decodekit.checks.wording import plural, warn
from decodekit.config.options import Keywords
from decodekit.config.settings import Settings

_BATCH_PROMPTS = 16
_BATCH_TOKENS = 4096  # of prompts, whose KV state both models hold at once


def compare_models(
    reference: Any,
    candidate: Any,
    prompts: Any = None,
    settings: Settings | None = None,
    *,
    executor: Executor | None = None,
    progress: bool = True,
    **values: Unpack[Keywords],
) -> ModelReport:
    """The reference answers each prompt, and both sides are scored along those tokens.

    A side is a model, a server, a log or a list of traces. Logged replies bring their own
    prompts, settings and tokens. An interrupt returns the report of what is finished.
    """
    from tqdm.auto import tqdm

    check_executor(executor)
    quiet = not flag("progress", progress)
    sides = Sides(reference, candidate, Settings.merge(settings, values))
    labelled, total = sides.prompts(prompts)
    if sides.logged is None:
        check_tokenizers(sides.models[0].vocabulary, sides.models[1].vocabulary)
    results = run_on(executor, score_batch, sides.models, _batches(sides, sides.cases(labelled)))
    scored: list[ScoredText] = []
    left_out: list[LeftOut] = []
    try:
        with closing(results), tqdm(total=total, unit="prompt", disable=quiet) as bar:
            for result in results:
                if isinstance(result, LeftOut):
                    left_out.append(result)
                elif len(result.figures):
                    scored.append(result)
                else:
                    left_out.append(LeftOut(result.place, f"at its first step, {result.cut_by}"))
                bar.update()
    except KeyboardInterrupt:
        if not scored:
            raise
        warn(f"The comparison was interrupted. Returning {plural(len(scored), 'prompt')}.")
        return ModelReport(sides, scored, left_out, interrupted=True)
    except Exception as error:
        if scored:
            vars(error)["report"] = ModelReport(sides, scored, left_out, interrupted=True)
            error.add_note(f"This error's `report` attribute has {plural(len(scored), 'prompt')}.")
        raise
    if not scored:
        why = " ".join(left_out_notes(left_out)) or "There are no prompts."
        raise ValueError(f"There is nothing to compare. {why}")
    return ModelReport(sides, scored, left_out)


def _batches(sides: Sides, cases: Iterator[Case | LeftOut]) -> Iterator[list[Case | LeftOut]]:
    """Batches start small, so that an early interrupt leaves a result.

    They do not depend on the executor, so neither does their rounding.
    """
    can_batch = sides.logged is None and all(m.precise and m.batches_prompts for m in sides.models)
    done = 0
    while True:
        batch: list[Case | LeftOut] = []
        tokens = 0
        try:
            for case in islice(cases, min(done // 2 + 1, _BATCH_PROMPTS) if can_batch else 1):
                batch.append(case)
                if (
                    isinstance(case, Case)
                    and (tokens := tokens + len(case.prompt.ids)) > _BATCH_TOKENS
                ):
                    break
        except ValueError:  # the prompts before a bad one are still scored
            yield batch
            raise
        if not batch:
            return
        done += len(batch)
        yield batch
