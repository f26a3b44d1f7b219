"""Bring the document and tensors of an earlier format version up to date."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from decodekit.storage.schema import STEP_1, check_shape, require
from decodekit.tokens.conventions import Conventions


def from_version_1(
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
