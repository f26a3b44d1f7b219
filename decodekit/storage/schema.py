"""The types in a trace's document, and a check that it has them."""

from typing import Any

# A shape is a type, a tuple of allowed values, [the items' shape] or {key: shape}.
# Every int is a count, an index or an id, so none is negative.
_CANDIDATE = {
    "row": int,
    "token_id": int,
    "raw_logprob": float,
    "logprob": float,
    "sum": float,
    "fate": ("kept", "pruned", "finished"),
    "margin": float | None,
}
STEP_1 = {
    "rows": [int],
    "samples": [int],
    "approximate": bool,
    "logits": [int],
    "effects": [{"stage": int, "scores": [int]}],
    "candidates": [_CANDIDATE],
    "texts": [{"sample": int, "text": str}],
    "line": float | None,
    "pool": [int],
    "evicted": [int],
}
_SUMMARY = {
    **{"row": int, "token_id": int, "removed_by": str | None},
    **{"rank": int | None, "survivors": int | None},
    **{"raw_prob": float, "prob": float, "entropy": float, "removed_mass": float},
}
PARTIAL_ROW_2 = {
    **{"entries": int, "tail": float, "ceiling": float, "alive": int | None, "entropy": float},
    "standings": [{"token_id": int, "rank": int, "mass": float}],
}
_OUTCOME = {
    "tokens": int,
    "candidate": int,
    "text": str,
    "score": float,
    "finish_reason": (
        *("eos", "length", "stop", "context", "cancelled", None),
        *("unknown", "content_filter", "error"),
    ),
    "length": int,
}
CHAT_FORMAT = {
    **dict.fromkeys(("user_header", "user_end", "reply_header", "reply_end", "opener"), str),
    "end_id": int | None,
}
TWINS = {"pairs": int, "matched": int}
_CONVENTIONS = {
    "model_eos_ids": [int],
    **dict.fromkeys(("bos_id", "pad_id", "tokenizer_size", "tokenizer_eos_id"), int | None),
    **dict.fromkeys(("space_joins_words", "space_joins_digits", "has_template"), bool | None),
    **dict.fromkeys(("chat", "twins"), dict | None),
}
MODEL_FACTS = {
    **{"dropout": float, "lora_matrices": int, "zero_matrices": int, "config": dict},
    "weights": ("published", "folder", "trained"),
}
STAGE = {"name": str, "custom": bool, "parameters": dict}
DRAFT_ROUND = {
    "step": int,
    "token_ids": [int],
    "accepted": int,
    "target_probs": [float],
    "draft_probs": [float],
}
SETTING = {"value": object, "origin": str}
# The fields of a trace that a document holds as they are.
FACTS = (
    *("logits_from", "served_name", "has_settings", "has_vocabulary", "prompt_count"),
    *("tokens_from", "unrepeatable", "failure"),
)
DOCUMENT = {
    "model_name": str,
    "dtype": str | None,
    "fingerprint": str | None,
    "logits_from": ("model", "server", "reply"),
    "served_name": str | None,
    "tokens_from": ("engine", "model", "split"),
    "has_settings": bool,
    "has_vocabulary": bool,
    "prompt_count": int | None,
    "model_facts": MODEL_FACTS,
    "draft_rounds": [DRAFT_ROUND],
    "conventions": _CONVENTIONS,
    "unrepeatable": str | None,
    "failure": str | None,
    "engine": str,
    "notes": [str],
    "prompt": {
        "ids": [int],
        "source": [int],
        "given": str | list,
        "dropped": int,
        "masked": [[int]],
        "unmasked": [int],
        "zero_token_types": bool,
    },
    "vocabulary_size": int,
    "special_ids": [int],
    "preset": str | None,
    "beam_rules": dict,
    "settings": dict,
    "stages": [STAGE],
    "max_steps": int,
    "limit_reason": ("length", "context"),
    "steps": [STEP_1 | {"summaries": [_SUMMARY]}],
    "partial_rows": [PARTIAL_ROW_2 | {"is_logprobs": bool}],
    "sequences": [int],
    "outcomes": [_OUTCOME],
}


def check_shape(value: Any, shape: Any, where: str) -> None:
    if isinstance(shape, dict):
        check_shape(value, dict, where)
        for key, inner in shape.items():
            require(key in value, f"{where} has no {key}")
            check_shape(value[key], inner, f"{where}.{key}")
    elif isinstance(shape, list):
        check_shape(value, list, where)
        for index, item in enumerate(value):
            check_shape(item, shape[0], f"{where}[{index}]")
    elif not _fits(value, shape):
        raise ValueError(f"{where} cannot be {value!r:.40}.")


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise ValueError(f"{otherwise}.")


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, tuple):
        return value in shape
    if shape is int:
        return type(value) is int and 0 <= value < 2**63
    return isinstance(value, shape)
