"""Peak memory of a long run on a large vocabulary, and of everything done with it."""

import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import decodekit as dk

SIZE = 151_936
STAGES = ("import", "generate", "save", "load", "diagnose", "compare", "score")


def peak_mib() -> float:
    """This process's peak resident memory so far."""
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def in_new_process(module: str, *arguments: object) -> str:
    """What the module prints."""
    # Linux starts a process's peak at its parent's, so a small shell stands in between.
    command = ["sh", "-c", '"$0" -m "$@"; exit', sys.executable, module, *map(str, arguments)]
    return subprocess.check_output(command, text=True).strip()


def peaks(tokens: int, path: Path) -> None:
    """Print the process's peak so far after each stage. Every result stays alive."""

    def report() -> None:
        print(f"{peak_mib():,.0f}", flush=True)

    report()
    zipf = -1.1 * torch.arange(1.0, SIZE + 1).log()
    model = dk.FunctionModel(lambda ids: zipf.roll(7919 * ids[-1] + len(ids)), SIZE)
    settings = dk.Settings(temperature=0.8, top_p=0.9, seed=0, max_new_tokens=tokens)
    kept = [trace := dk.generate(model, [1], settings)]
    for stage in (
        lambda: None,
        lambda: trace.save(path),
        lambda: dk.Trace.load(path),
        lambda: dk.diagnose(trace),
        lambda: dk.compare(trace, {"top_k": 40}),
        lambda: dk.score(model, [1], trace.token_ids, settings),
    ):
        kept.append(stage())
        report()


def run() -> None:
    from benchmarks import common as c  # it imports transformers, which the measured process lacks

    c.table(f"Peak process memory in MiB, {SIZE:,}-token vocabulary", "tokens", *STAGES)
    for tokens in (400, 4_000):
        c.row(f"{tokens:,}", *in_new_process("benchmarks.memory", tokens).split())


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        peaks(int(sys.argv[1]), Path(folder) / "trace")
