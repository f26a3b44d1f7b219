"""`compare_models` against llama-perplexity, how soon it sees quantising; `recommend`'s risk."""

import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import decodekit as dk
from benchmarks import common as c
from decodekit.analysis.fidelity.verdict import is_rounding
from decodekit.checks.wording import plural

CHUNK, CHUNKS = 256, 4  # llama-perplexity scores the second half of each chunk
WINDOWS = (1, 2, 4, 8, 32)  # tokens
TOPICS = ("tides", "bread", "a chess opening", "compilers", "the Silk Road", "vaccines")
TASKS = ("Explain {} to a child.", "Write a poem about {}.", "List five facts about {}.")
CHATS = [[{"role": "user", "content": task.format(topic)}] for topic in TOPICS for task in TASKS]
# llama.cpp multiplies a batch of tokens in float32, but rounds a single token's activations.
_ONE_BY_ONE = ("-ub", "1")
_CASES = (("F32", ()), ("Q8_0", ()), ("Q8_0", _ONE_BY_ONE), ("Q4_0", ()), ("Q4_0", _ONE_BY_ONE))
_USUAL_CACHE = ("-ctk", "f16", "-ctv", "f16", "-fa", "on")


def run() -> None:
    equal_cells()
    if servers := c.llama_servers():
        against_llama_perplexity(servers)
        detection(servers)


def against_llama_perplexity(servers: Any) -> None:
    model, length = c.ours(c.SMOL), {"max_new_tokens": 96, "min_new_tokens": 96}
    text = "\n\n".join(t.text for t in dk.generate_batch(model, CHATS, seed=0, top_p=0.9, **length))
    columns = ("both run with", "llama-perplexity", "`compare_models`", "ratio", "same top token")
    c.table(f"KL from float32, {CHUNKS * (CHUNK // 2 - 1)} steps", "weights", *columns)
    with TemporaryDirectory() as folder:
        source, base = Path(folder) / "text", Path(folder) / "logits"
        source.write_text(text, "utf-8")

        def perplexity(quantisation: str, *more: Any) -> str:
            program = servers.program().with_name("llama-perplexity")
            options = f"-c {CHUNK} --chunks {CHUNKS} -t 2 -ctk f32 -ctv f32 -fa off".split()
            files = ["-m", servers.gguf_file(quantisation), "--kl-divergence-base", base]
            done = subprocess.run(
                [program, *options, *files, *more], check=True, capture_output=True
            )
            return (done.stdout + done.stderr).decode(errors="replace")

        def measured(quantisation: str, *more: str) -> list[float]:
            output = perplexity(quantisation, "--kl-divergence", *more)
            patterns = (rf"{name}:\s+(-?[\d.]+)" for name in ("Mean +KLD", "Same top p"))
            return [float(re.findall(pattern, output)[-1]) for pattern in patterns]

        perplexity("F32", "-f", source)
        # After a name of 8 bytes and three sizes, the file lists its tokens.
        chunks = np.fromfile(base, np.int32, CHUNKS * CHUNK, offset=20).reshape(CHUNKS, CHUNK)
        traces = [
            dk.generate(
                model, ids[: CHUNK // 2 + 1], forced_token_ids=ids[CHUNK // 2 + 1 :], top_k=1
            )
            for ids in chunks.tolist()
        ]
        for quantisation, more in _CASES:
            kl, top = measured(quantisation, *more)
            with servers.running("-t", "2", *more, quantisation=quantisation) as url:
                report = dk.compare_models(traces, dk.connect(url), progress=False)
            ratio = f"**{report.kl / kl:.2f}**" if kl > 1e-5 else "rounding"
            cells = f"{kl:.6f}", f"{report.kl:.6f}", ratio, f"{top:.1f}%, {report.top1:.1%}"
            c.row(quantisation, f"`{' '.join(more)}`" if more else "defaults", *cells)


def detection(servers: Any) -> None:
    """Each text is cut into windows, and each window is judged as a report of its own."""
    title = "Windows that are called more than rounding"
    c.table(title, "reference", "candidate", "KL", *(plural(size, "token") for size in WINDOWS))
    length = {"max_new_tokens": WINDOWS[-1], "min_new_tokens": WINDOWS[-1]}

    def row(reference: dk.Model, candidate: dk.Model, *names: str) -> None:
        report = dk.compare_models(reference, candidate, CHATS, progress=False, **length)
        kl = report.steps().kl.to_numpy()
        alarms = [
            [not is_rounding(window, report.rounding) for window in kl.reshape(-1, size)]
            for size in WINDOWS
        ]
        c.row(*names, f"{report.kl:.2g}", *(f"{sum(a)} of {len(a)}" for a in alarms))

    row(c.ours(c.SMOL), c.ours(c.SMOL, "onnx"), "float32", "itself, in ONNX Runtime")
    row(c.ours(c.SMOL, dtype="bfloat16"), c.ours(c.SMOL), "bfloat16", "itself, in float32")
    for quantisation in ("F32", "Q8_0", "Q4_0"):
        with servers.running("-t", "2", *_USUAL_CACHE, quantisation=quantisation) as url:
            row(c.ours(c.SMOL), dk.connect(url), "float32", f"{quantisation} on llama-server")


def equal_cells(rounds: int = 1000, samples: int = 4) -> None:
    """Each prompt has its own chance of passing, which is the same in every cell."""
    c.table(f"Sole winners in {rounds:,} sweeps of equal cells", "cells", "8 prompts", "40 prompts")
    rng = np.random.default_rng(0)
    for cells in (2, 6):
        shares = []
        for prompts in (8, 40):
            cell, prompt, seed = np.indices((cells, prompts, samples)).reshape(3, -1)
            rows = pd.DataFrame({"cell": cell.astype(str), "prompt": prompt, "seed": seed})
            outcomes = (rng.random(len(rows)) < rng.random(prompts)[prompt] for _ in range(rounds))
            shares.append(
                np.mean([not dk.recommend(rows.assign(ok=ok), "ok").ties for ok in outcomes])
            )
        c.row(cells, *(f"{share:.1%}" for share in shares))
