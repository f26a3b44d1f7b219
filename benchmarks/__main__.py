"""python -m benchmarks [SECTION ...] prints Markdown tables."""

import argparse
import os
import platform
import re
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch
from transformers.utils import logging

SECTIONS = (
    "generation",
    "profile",
    "stages",
    "tour",
    "conversation",
    "reuse",
    "recording",
    "scaling",
    "memory",
    "futures",
    "texts",
    "logs",
    "diagnosis",
    "complaints",
    "inference",
    "fidelity",
    "drafts",
    "server",
    "latency",
    "lesson",
    "kernel",
    "peer",
)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"from: {', '.join(SECTIONS)}; all by default")
chosen = parser.parse_args().sections or SECTIONS
if unknown := set(chosen) - set(SECTIONS):
    parser.error(f"no such section: {', '.join(sorted(unknown))}")

if len(chosen) > 1:  # a process each, or one section's models would weigh on the next
    for section in chosen:
        subprocess.run([sys.executable, "-m", "benchmarks", section], check=True)
    sys.exit()

logging.set_verbosity_error()
logging.disable_progress_bar()
packages = ("torch", "transformers", "onnxruntime", "ctranslate2")
print(
    f"\n{cpu_name()}, {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} cores, "
    f"{torch.get_num_threads()} threads; " + ", ".join(f"{p} {version(p)}" for p in packages)
)
import_module(f"benchmarks.{chosen[0]}").run()
