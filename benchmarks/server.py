"""Time per token through `dk.connect`, against the same llama-server generating by itself."""

from functools import partial

import decodekit as dk
from benchmarks import common as c

TOKENS = 32
_NO_FILTER = {"top_k": 0, "top_p": 1, "min_p": 0}
CASES = {  # changes to the server's defaults
    "greedy": {"temperature": 0},
    "the server's defaults": {},
    "temperature 1, no filter": _NO_FILTER | {"temperature": 1},
    "temperature 0.7, no filter": _NO_FILTER | {"temperature": 0.7},
    "repetition penalty 1.1": {"repeat_penalty": 1.1},
}


def run() -> None:
    if not (servers := c.llama_servers()):
        return
    columns = ("weights", "", "the server alone", "`dk.connect`", "ratio", "requests a token")
    c.table(f"Time per token: SmolLM2-135M, one server thread, {TOKENS} tokens", *columns, "again")
    for quantisation in ("F32", "Q4_0"):
        with servers.running(quantisation=quantisation) as url:
            model = dk.connect(url)
            for case, changes in CASES.items():
                c.row(quantisation, case, *_measure(model, changes))
    with servers.running() as url:
        _listing(dk.connect(url))


def _listing(model: dk.Model) -> None:
    """The server's own time for a step, by how many entries it lists, and steps a request."""
    ids, entries = model.vocabulary.encode(c.PROMPT), (0, 128, 2048)
    c.table("A step on the server, F32", "steps a request", *(f"{n:,} entries" for n in entries))
    ask = partial(model._complete, ids, logit_bias=[[model._letters[0], 1e4]])
    sides = {(k, n): partial(ask, n_predict=k, n_probs=n) for k in (1, 8) for n in entries}
    times = c.race(sides)
    for steps in (1, 8):
        c.row(steps, *(c.ms(times[steps, n] / steps) for n in entries))


def _measure(model: dk.Model, changes: dict[str, float]) -> list[str]:
    request = changes | {"prompt": c.PROMPT, "n_predict": TOKENS, "ignore_eos": True}
    settings = dk.read_settings(changes | {"n_predict": TOKENS}, "llama.cpp")
    values = {"settings": settings, "eos_token_id": None}
    sides = {
        "alone": partial(model.client.call, "/completion", request),
        "connected": partial(c.cold, model, c.PROMPT, **values),
    }
    alone, connected = c.race(sides, rounds=3).values()
    counts = [model.client.requests]
    for repeat in (sides["connected"], partial(dk.generate, model, c.PROMPT, seed=0, **values)):
        repeat()
        counts.append(model.client.requests)
    return [
        *(c.ms(seconds / TOKENS) for seconds in (alone, connected)),
        f"**{connected / alone:.2f}×**",
        f"{(counts[1] - counts[0]) / TOKENS:.2f}",
        f"{counts[2] - counts[1]} requests",
    ]
