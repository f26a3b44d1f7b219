"""Bring the document and tensors of an earlier format version up to date."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from decodekit.models.identity import ModelFacts
from decodekit.storage.schema import PARTIAL_ROW_2, STEP_1, check_shape, require
from decodekit.tokens.conventions import Conventions

_SUFFIXES = {" (on a server)": "server", " (from a reply)": "reply"}
_ASSUMED_SIZE = 2**18  # the least vocabulary size given to a reply that was read with no model


def migrated(document: Any, tensors: Mapping[str, Tensor]) -> tuple[Any, Mapping[str, Tensor]]:
    """The version is inferred from the fields, because a pickle does not store it."""
    if "top_ids" in tensors:
        document, tensors = _from_version_1(document, tensors)
    if isinstance(document, dict) and "logits_from" not in document:
        document = _from_version_2(document, tensors)
    return document, tensors


def _from_version_2(document: Any, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Version 2 said where a trace came from only in the model's name and in its notes."""
    shape = {"model_name": str, "notes": [str], "prompt": dict, "partial_rows": [PARTIAL_ROW_2]}
    check_shape(document, shape | {"vocabulary_size": int, "conventions": dict}, "trace")
    name, notes = document["model_name"], " ".join(document["notes"])
    suffix = next(filter(name.endswith, _SUFFIXES), "")
    counted = re.search(r"The server read (\d[\d,]{0,20}) prompt tokens", notes)
    has_tokenizer = document["conventions"].get("tokenizer_size") is not None
    is_assumed = document["vocabulary_size"] >= _ASSUMED_SIZE and not has_tokenizer
    source, rows, end = _SUFFIXES.get(suffix, "model"), [], 0
    for row in document["partial_rows"]:
        # A server's row had no entropy, and was never left normalised once it had true logits.
        values = tensors["partial_values"][end : (end := end + row["entries"])].double()
        total = torch.cat([values, values.new_tensor([row["tail"]])]).logsumexp(0)
        is_logprobs = source != "model" and math.isnan(row["entropy"]) and abs(total) < 1e-3
        rows.append(row | {"is_logprobs": bool(is_logprobs)})
    return dict(document) | {
        "logits_from": source,
        "served_name": name.removesuffix(suffix) if suffix else None,
        "tokens_from": "engine",
        "draft_rounds": [],
        "model_facts": asdict(ModelFacts()),
        "has_settings": "The settings are unknown without request=" not in notes,
        "has_vocabulary": not (source == "reply" and is_assumed),
        "prompt_count": counted and int(counted[1].replace(",", "")),
        "prompt": document["prompt"] | {"zero_token_types": False},
        "partial_rows": rows,
        "fingerprint": None,  # it covered only a sample of the weights, so is not comparable
    }


def _from_version_1(
    document: Any, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Version 1 kept top logits and the others' mean, but nothing of what the stages did."""
    check_shape(document, {"steps": [STEP_1], "prompt": dict}, "trace")
    ids, values, tail = tensors["top_ids"], tensors["top_values"], tensors["top_tail"]
    size, count = len(tensors["piece_ends"]), ids.shape[1]
    aligned = ids.shape == values.shape and tail.shape == (len(ids), 1)
    require(aligned and count <= size, "the top logits do not line up")
    require(((ids >= 0) & (ids < size)).all(), "a top logit's id is outside the vocabulary")
    chosen: dict[int, set[int]] = {}  # these were listed however they ranked
    for step in (step for step in document["steps"] if step["approximate"]):
        for indices in (step["logits"], *(effect["scores"] for effect in step["effects"])):
            for c in (c for c in step["candidates"] if c["row"] < len(indices)):
                chosen.setdefault(indices[c["row"]], set()).add(c["token_id"])
    rows = []
    for index in range(len(ids)):
        total = float(tail[index]) + math.log(max(size - count, 1))
        listed = zip(ids[index].tolist(), values[index].tolist(), strict=True)
        ceiling = min([total, *(v for i, v in listed if i not in chosen.get(index, ()))])
        facts = {"tail": total, "ceiling": ceiling, "alive": 0 if total == -math.inf else None}
        rows.append(facts | {"entries": count, "entropy": math.nan, "standings": []})
    added = {"vocabulary_size": size, "partial_rows": rows, "dtype": None, "fingerprint": None}
    added |= {"beam_rules": {}, "steps": [step | {"summaries": []} for step in document["steps"]]}
    added |= {"conventions": asdict(Conventions()) | {"model_eos_ids": []}}
    added |= {"unrepeatable": None, "failure": None}
    added["prompt"] = document["prompt"] | {"masked": [], "unmasked": []}
    if document.get("model_name", "") is None:
        added["model_name"] = "function"
    return document | added, {
        **tensors,
        "piece_ids": torch.arange(size, dtype=torch.int32),
        "partial_ids": ids.flatten().int(),
        "partial_values": values.flatten(),
    }
