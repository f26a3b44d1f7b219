"""Rebuild a trace from its document and tensors, refusing whatever does not fit together."""

import math
from collections.abc import Mapping
from itertools import accumulate
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch import Tensor

from decodekit.checks import limits
from decodekit.checks.values import check_ids
from decodekit.config.plan import Plan
from decodekit.models.identity import Identity, ModelFacts
from decodekit.results.drafts import DraftRound
from decodekit.results.partial_row import PartialRow
from decodekit.results.row import Row, whole_rows
from decodekit.results.step import Candidate, Sequence, Step, TokenSummary
from decodekit.results.trace_data import TraceData
from decodekit.storage.migration import migrated
from decodekit.storage.plans import read_conventions, read_plan, read_prompt
from decodekit.storage.schema import DOCUMENT, FACTS, MODEL_FACTS, check_shape, require
from decodekit.tokens.prefix import Prefix

T = TypeVar("T")


def unpack(document: Any, tensors: Mapping[str, Tensor]) -> TraceData:
    document, tensors = migrated(document, tensors)
    check_shape(document, DOCUMENT, "trace")
    plan, plan_notes = read_plan(document, tensors)
    prompt = read_prompt(document["prompt"], plan.vocabulary.size)
    limits.check("The number of steps", len(document["steps"]), limits.STEPS)
    tree = _Tree(plan, Prefix.root(prompt), document["steps"])
    outcomes = [tree.outcome(stored) for stored in document["outcomes"]]
    tables = _tables(document, tensors, plan.vocabulary.size)
    steps = tuple(
        _step(
            plan, stored, tree.rows[t], tree.candidates[t], outcomes, tables[stored["approximate"]]
        )
        for t, stored in enumerate(document["steps"])
    )
    sequences = _select(outcomes, document["sequences"], "sequence")
    beams, returned = plan.settings.has_beams, plan.settings.num_return_sequences
    expected = range(1 if beams else returned, returned + 1)
    require(len(sequences) in expected, f"it has {len(sequences)} sequences, not {returned}")
    for step in steps[:1] + steps[-1:]:
        try:
            step.distribution()
        except (RuntimeError, IndexError, OverflowError, ValueError) as error:
            raise ValueError(f"its stages cannot be replayed ({error}).") from error
    name, engine = document["model_name"], document["engine"]
    notes = tuple(dict.fromkeys(document["notes"] + plan_notes))
    more = {key: document[key] for key in FACTS}
    facts = ModelFacts(**{key: document["model_facts"][key] for key in MODEL_FACTS})
    check_shape(list(facts.config.values()), [str], "trace.model_facts.config")
    more["identity"] = Identity(document["fingerprint"], document["dtype"], None, facts)
    more["conventions"] = read_conventions(document["conventions"])
    more["draft_rounds"] = tuple(
        _draft_round(each, plan, len(steps)) for each in document["draft_rounds"]
    )
    return TraceData(plan, prompt, steps, sequences, name, engine, notes, **more)


def _draft_round(stored: Mapping[str, Any], plan: Plan, steps: int) -> DraftRound:
    ids, target, draft = (tuple(stored[k]) for k in ("token_ids", "target_probs", "draft_probs"))
    check_ids("a draft", ids, plan.vocabulary.size)
    is_sound = stored["accepted"] <= len(ids) == len(target) == len(draft)
    require(is_sound and stored["step"] < steps, "a round of drafts is unsound")
    return DraftRound(stored["step"], ids, stored["accepted"], target, draft)


class _Tree:
    """Rebuilds the prefixes. Each step's rows continue the candidates that the last step kept."""

    def __init__(self, plan: Plan, root: Prefix, steps: list[dict[str, Any]]) -> None:
        self.root, settings = root, plan.settings
        self.rows: list[tuple[Prefix, ...]] = []
        self.candidates: list[tuple[Candidate, ...]] = []
        beams, width = settings.has_beams, settings.max_rows
        before = [Candidate(root, 0.0, "kept")]
        for t, step in enumerate(steps):
            count, samples = len(step["rows"]), step["samples"]
            require(1 <= count <= width, f"step {t} has {count:,} rows, with room for {width:,}")
            limits.check("Rows × vocabulary size", count * plan.vocabulary.size, limits.STEP_LOGITS)
            require(len(set(samples)) == len(samples) == count, f"step {t} lacks a sample per row")
            numbers = [*samples, *(entry["sample"] for entry in step["texts"])]
            require(max(numbers) < width, f"step {t} names a sample that does not exist")
            rows = tuple(c.prefix for c in _select(before, step["rows"], "candidate"))
            kept = {c.prefix for c in before if c.fate == "kept"}
            require(set(rows) == kept, f"step {t} does not continue the step before it")
            check_ids(
                f"step {t}", (c["token_id"] for c in step["candidates"]), plan.vocabulary.size
            )
            parents = _select(list(rows), [c["row"] for c in step["candidates"]], "row")
            before = [_candidate(*pair) for pair in zip(parents, step["candidates"], strict=True)]
            if beams:
                needs_no_line = settings.stochastic_beams or all(c.fate == "pruned" for c in before)
                whole = before and (needs_no_line or step["line"] is not None)
            else:
                whole = [c.parent for c in before if c.fate != "pruned"] == list(range(count))
            require(whole, f"the candidates of step {t} are incomplete")
            self.rows.append(rows)
            self.candidates.append(tuple(before))

    def outcome(self, stored: Mapping[str, Any]) -> Sequence:
        prefix = self.root
        if stored["tokens"]:
            [candidates] = _select(self.candidates, [stored["tokens"] - 1], "step")
            prefix = _select(list(candidates), [stored["candidate"]], "candidate")[0].prefix
        require(stored["tokens"] or not self.candidates, "a sequence has no tokens")
        return Sequence(
            prefix, stored["text"], stored["score"], stored["finish_reason"], stored["length"]
        )


def _candidate(parent: Prefix, stored: Mapping[str, Any]) -> Candidate:
    prefix = parent.extend(stored["token_id"], stored["row"], stored["raw_logprob"], stored["sum"])
    return Candidate(prefix, stored["logprob"], stored["fate"], stored["margin"])


def _step(
    plan: Plan,
    stored: Mapping[str, Any],
    prefixes: tuple[Prefix, ...],
    candidates: tuple[Candidate, ...],
    outcomes: list[Sequence],
    table: list[Row],
) -> Step:
    t = prefixes[0].position

    def rows(indices: list[int]) -> tuple[Row, ...]:
        require(len(indices) == len(prefixes), f"step {t} lacks logits for some rows")
        return _select(table, indices, "row of logits")

    effects = {effect["stage"]: rows(effect["scores"]) for effect in stored["effects"]}
    custom = {place for place, stage in enumerate(plan.stages) if stage.keeps_effect}
    matched = custom <= set(effects) <= set(range(len(plan.stages)))
    require(matched, f"the effects at step {t} do not match the stages")
    pool, evicted = (_select(outcomes, stored[key], "sequence") for key in ("pool", "evicted"))
    ended = all(s.prefix.position <= t + 1 for s in pool + evicted)
    require(ended, f"step {t} holds a beam that finishes later")
    return Step(
        plan,
        prefixes,
        tuple(stored["samples"]),
        rows(stored["logits"]),
        MappingProxyType(effects),
        candidates,
        MappingProxyType({entry["sample"]: entry["text"] for entry in stored["texts"]}),
        stored["line"],
        pool,
        evicted,
        {(s["row"], s["token_id"]): _summary(s) for s in stored["summaries"]},
    )


def _summary(stored: Mapping[str, Any]) -> TokenSummary:
    summary = TokenSummary(**{name: stored[name] for name in TokenSummary.__annotations__})
    odd = summary.rank == 0 or min(summary.rank or 0, summary.survivors or 0) < 0
    odd |= any(p < 0 or p > 1 for p in (summary.raw_prob, summary.prob))
    require(not odd, "a token's summary is out of range")
    return summary


def _tables(
    document: Mapping[str, Any], tensors: Mapping[str, Tensor], size: int
) -> tuple[list[Row], list[Row]]:
    """The whole rows, and the partial ones."""
    logits, ids, values = (tensors[name] for name in ("logits", "partial_ids", "partial_values"))
    require(logits.shape[1] == size, "the logits are not as wide as the vocabulary")
    counts = [facts["entries"] for facts in document["partial_rows"]]
    require(sum(counts) == len(ids) == len(values), "the top logits do not line up")
    require(((ids >= 0) & (ids < size)).all(), "a top logit's id is outside the vocabulary")
    if document["engine"] == "decodekit":  # it stops at such logits, but another may have gone on
        usable = all(x.max() < torch.inf for x in (logits, values) if x.numel())
        require(usable, "the logits contain NaN or +inf")
    partial: list[Row] = []
    ends, id_bytes, value_bytes = accumulate(counts), ids.numpy(), values.numpy()
    for facts, count, end in zip(document["partial_rows"], counts, ends, strict=True):
        own = id_bytes[end - count : end]
        distinct = len(set(own.tolist())) == count
        require(distinct and 0 <= (facts["alive"] or 0) <= size - count, "a partial row is unsound")
        packed = own.tobytes(), value_bytes[end - count : end].tobytes()
        known = {name: facts[name] for name in ("tail", "ceiling", "is_logprobs")}
        known["alive"] = math.nan if facts["alive"] is None else facts["alive"]
        ranks = {s["token_id"]: (s["rank"], s["mass"]) for s in facts["standings"]}
        partial.append(
            PartialRow(size, *packed, **known, whole_entropy=facts["entropy"], low_ranks=ranks)
        )
    return list(whole_rows(logits)) if len(logits) else [], partial


def _select(items: list[T], indices: list[int], what: str) -> tuple[T, ...]:
    require(all(i < len(items) for i in indices), f"it refers to a {what} that is missing")
    return tuple(items[i] for i in indices)
