"""Findings outside the call: another model's tokenizer, and logits that are not numbers."""

import math

import torch

from decodekit.analysis.findings.base import Evidence, Finding
from decodekit.checks.wording import listing

# Tokens that differ only in case have similar embeddings. With a model's own tokenizer most such
# pairs match, and with another next to none.
_LEAST_MATCHED = 0.3


def tokenizer_mismatch(facts: Evidence) -> Finding | None:
    known, vocabulary = facts.trace.conventions, facts.trace.vocabulary
    if known.tokenizer_size is None:
        return None
    eos, twins, evidence = known.model_eos_ids, known.twins, []
    # A chat tokenizer may end on another of the same special tokens, but not on an ordinary one.
    if (
        eos
        and known.tokenizer_eos_id not in (None, *eos)
        and vocabulary.special_ids.isdisjoint(eos)
    ):
        evidence.append(
            f"Its EOS id is {known.tokenizer_eos_id}, and the model's is "
            f"{listing([str(i) for i in eos])}."
        )
    if twins and twins.matched < _LEAST_MATCHED * twins.pairs:
        evidence.append(
            f"Of {twins.pairs} pairs of its tokens that differ only in case, the model's "
            f"embeddings pair up {twins.matched}; with the right tokenizer it would be most."
        )
    elif twins or not evidence:  # where the embeddings agree, a config's ids are merely stale
        return None
    if known.tokenizer_size != vocabulary.size:
        evidence.append(
            f"It has {known.tokenizer_size:,} tokens, and the model {vocabulary.size:,}."
        )
    message = (
        f"The tokenizer is not this model's. {' '.join(evidence)} Load the model's own: "
        f"AutoTokenizer.from_pretrained({facts.trace.model_name!r})."
    )
    return Finding("tokenizer_mismatch", message, (), {})


def non_finite(facts: Evidence) -> Finding | None:
    trace = facts.trace
    broken = {t: kind for t in range(len(facts.ids)) if (kind := _not_a_number(facts, t))}
    if broken:
        t, kind = next(iter(broken.items()))
        message = (
            f"The model's logits contain {kind} at {len(broken)} of {len(facts.ids)} steps, first "
            f"at step {t}, so the tokens from there on mean nothing."
        )
    elif trace.failure:
        message = f"{trace.failure} That is why the call raised."
        if not trace.failure.startswith("The model's"):
            return Finding("non_finite", f"{message} Ease or drop that setting.", (), {})
    else:
        return None
    if trace.dtype in ("float32", "float64"):
        cure = (
            f"That is rare in {trace.dtype}, so look for broken weights: "
            "[name for name, p in model.named_parameters() if not p.isfinite().all()]."
        )
    else:
        reason = "float16 overflows above 65,504. " if trace.dtype == "float16" else ""
        cure = (
            f"{reason}Load the model in float32: "
            f"from_pretrained({trace.model_name!r}, dtype=torch.float32)."
        )
    return Finding("non_finite", f"{message} {cure}", tuple(broken), {})


def _not_a_number(facts: Evidence, t: int) -> str | None:
    if math.isfinite(facts.logprobs[t]):
        return None
    step, row, _ = facts.route[t]
    values = step.stored[row].values
    return "NaN" if values.isnan().any() else "+inf" if (values == torch.inf).any() else None
