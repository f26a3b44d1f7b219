"""The folder of ONNX exports. An entry appears whole or not at all, and is made only once."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from filelock import FileLock, Timeout

from decodekit.backends.checkpoint import Progress

_EXPORTER = Path(__file__).with_name("export.py")
_FILE = "model.onnx"
_HASH_DIGITS = 20
_POLL_SECONDS = 0.5


def exported(hf_model: Any, name: str, progress: Progress) -> Path:
    """The model's ONNX file, which is exported first unless the cache has it."""
    label = re.sub(r"[^A-Za-z0-9_-]", "-", Path(name).name)[:40]
    root = os.environ.get("DECODEKIT_CACHE") or Path.home() / ".cache" / "decodekit"
    entry = Path(root).expanduser().absolute() / "onnx" / f"{label}-{_fingerprint(hf_model)}"
    if not (entry / _FILE).exists():
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with _locked(entry, progress):
                if not (entry / _FILE).exists():
                    _add(hf_model, name, entry, progress)
        except OSError as error:
            raise ValueError(
                f"Could not write the ONNX export to {entry.parent}: {error.strerror}. "
                "Set DECODEKIT_CACHE to another folder."
            ) from error
    return entry / _FILE


def fingerprint_of(file: Path) -> str | None:
    """The hash in the name of an export's folder. None for a file that is somewhere else."""
    named = re.fullmatch(rf".*-([0-9a-f]{{{_HASH_DIGITS}}})", file.parent.name)
    return named[1] if named else None


def _fingerprint(hf_model: Any) -> str:
    """A hash of all that decides the graph: weights, config, the exporter and its libraries."""
    config = hf_model.config.to_dict() | {"_name_or_path": None}
    versions = [version(package) for package in ("torch", "transformers", "onnx", "onnxscript")]
    digest = hashlib.sha256(_EXPORTER.read_bytes())
    digest.update(json.dumps([config, versions], sort_keys=True, default=str).encode())
    for weight in hf_model.parameters():
        digest.update(weight.detach().contiguous().numpy())
    return digest.hexdigest()[:_HASH_DIGITS]


def _locked(entry: Path, progress: Progress) -> Any:
    lock = FileLock(f"{entry}.lock")  # the system frees it if its holder dies
    while True:
        try:
            return lock.acquire(timeout=_POLL_SECONDS)
        except Timeout:
            progress("Waiting for another export of this model", None)


def _add(hf_model: Any, name: str, entry: Path, progress: Progress) -> None:
    for remains in entry.parent.glob(f"{entry.name}*/"):  # of a killed export
        shutil.rmtree(remains, ignore_errors=True)
    staging = Path(mkdtemp(prefix=f"{entry.name}.partial-", dir=entry.parent))
    try:
        progress("Exporting to ONNX, once: starting", 0.0)
        source, result = staging / "source.pt", staging / "result"
        result.mkdir()
        torch.save(hf_model, source)
        _run_exporter(name, source, result / _FILE, progress)
        result.rename(entry)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _run_exporter(name: str, source: Path, target: Path, progress: Progress) -> None:
    """`progress` is called throughout, so that it can cancel a long phase by raising."""
    log = source.with_name("log.txt")
    with log.open("wb") as output:
        child = subprocess.Popen(
            [sys.executable, "-P", _EXPORTER, source, target],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONUTF8": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        while child.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
            text = log.read_text("utf-8", "replace")
            fraction, phase = [(0, "starting"), *re.findall(r"phase ([\d.]+) (.+)\n", text)][-1]
            progress(f"Exporting to ONNX, once: {phase}", float(fraction))
    finally:
        child.kill()
        child.wait()
    if child.returncode:
        errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", text, re.MULTILINE)
        reason = errors[0] if errors else f"the exporter ended with status {child.returncode}"
        cause = RuntimeError(text)
        raise ValueError(f"Could not export {name!r} to ONNX: {reason:.300}") from cause
