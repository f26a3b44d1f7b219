"""A toy model, and one reply of it in the form of each server."""

import io
import json
from pprint import pformat

import torch

import decodekit as dk
from decodekit.tokens.vocabulary import Vocabulary

PIECES = [b"<end>", b"Q", b"Yes", b" no", b".", b"\xe4\xbd", b"\xa0", b"\xe4", b" way"]
END, Q, YES, NO, DOT, HEAD, TAIL, BYTE, WAY = range(len(PIECES))
NI = "你"  # HEAD and TAIL


class Writes(dk.Model):
    """The next of these tokens has a logit of 3, DOT of 1, and the others less and less."""

    def __init__(self, *ids):
        super().__init__("toy", Vocabulary(len(PIECES), PIECES, [END]), {"eos_token_id": END})
        self.ids = ids

    def logits(self, position):
        row = -torch.arange(len(PIECES)) / 2.0
        row[DOT], row[self.ids[min(position, len(self.ids) - 1)]] = 1, 3
        return row

    def forward(self, prefixes, keep):
        spans = (range(p.position - keep + 1, p.position + 1) for p in prefixes)
        return torch.stack([torch.stack(list(map(self.logits, span))) for span in spans])

    def entries(self, texts, spell=lambda piece: piece.decode(errors="ignore"), temperature=1):
        """As a chat has them. `texts` are how the chosen tokens are written."""
        found = []
        for position, text in enumerate(texts):
            values, ids = (self.logits(position) / temperature).log_softmax(0).topk(4)
            names = [text, *(spell(PIECES[i]) for i in ids[1:])]
            top = [{"token": t, "logprob": v} for t, v in zip(names, values.tolist(), strict=True)]
            found.append(top[0] | {"top_logprobs": top})
        return found

    def greedy(self, **settings):
        return dk.generate(
            self, "Q", do_sample=False, **{"max_new_tokens": len(self.ids)} | settings
        )


ENTRIES = Writes(YES, NO).entries(["Yes", " no"])
RESPONSE = {
    "object": "response",
    "status": "incomplete",
    "incomplete_details": {"reason": "max_output_tokens"},
    "output": [
        {"type": "reasoning", "summary": []},
        {
            "type": "message",
            "content": [{"type": "output_text", "text": "Yes no", "logprobs": ENTRIES}],
        },
    ],
    "error": None,
}
CHAT = {
    "choices": [
        {
            "message": {"content": "Yes no"},
            "logprobs": {"content": ENTRIES},
            "finish_reason": "length",
        }
    ]
}


def gemini(chosen, top, logprob, reason):
    def entry(e):
        return {"token": e["token"], logprob: e["logprob"]}

    tops = [{"candidates": list(map(entry, e["top_logprobs"]))} for e in ENTRIES]
    result = {chosen: list(map(entry, ENTRIES)), top: tops}
    key = "logprobsResult" if reason == "finishReason" else "logprobs_result"
    return {
        "candidates": [
            {"content": {"parts": [{"text": "Yes no"}]}, key: result, reason: "MAX_TOKENS"}
        ]
    }


def triple(e):
    return [e["logprob"], [p.decode(errors="ignore") for p in PIECES].index(e["token"]), e["token"]]


FORMS = {
    "responses": RESPONSE,
    "responses, streamed": [
        {"type": "response.created", "response": RESPONSE | {"status": "in_progress"}},
        {"type": "response.output_text.delta", "delta": "Yes", "logprobs": ENTRIES[:1]},
        {"type": "response.incomplete", "response": RESPONSE},
    ],
    "batch": {"custom_id": "a", "response": {"status_code": 200, "body": CHAT}, "error": None},
    "gemini": gemini("chosenCandidates", "topCandidates", "logProbability", "finishReason"),
    "gemini's client": gemini(
        "chosen_candidates", "top_candidates", "log_probability", "finish_reason"
    ),
    "sglang": {
        "text": "Yes no",
        "meta_info": {
            "finish_reason": {"type": "length"},
            "output_token_logprobs": list(map(triple, ENTRIES)),
        },
    },
    "together": {"choices": [CHAT["choices"][0] | {"text": None}]},
    "an open file": io.StringIO(json.dumps(CHAT, indent=2)),
    "an open binary file": io.BytesIO(json.dumps(CHAT, indent=2).encode("utf-16")),
    "curl -i": f"HTTP/1.1 200 OK\r\nDate: Mon, 05 Jan\r\nX-Ids: [1]\r\n\r\n{json.dumps(CHAT)}",
    "fenced": f"```json\n{json.dumps(CHAT, indent=2)}\n```",
    "printed": str(CHAT),
    "pprinted": pformat(CHAT),
}
