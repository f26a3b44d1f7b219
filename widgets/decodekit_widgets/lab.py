"""The `decodekit-lab` command."""

import argparse
import shutil
import sqlite3
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import files
from os.path import lexists
from pathlib import Path

import nbformat
from jupyter_core.paths import jupyter_data_dir
from jupyter_server.serverapp import flags as server_flags
from jupyterlab.labapp import LabApp
from nbformat.sign import NotebookNotary


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy the notebooks that the folder lacks, and return them."""
    folder.mkdir(parents=True, exist_ok=True)
    shipped = [file for file in files("decodekit") or () if file.suffix == ".ipynb"]
    missing = [file for file in shipped if not lexists(folder / file.name)]
    return [Path(shutil.copyfile(file.locate(), folder / file.name)) for file in missing]


def trust(notebooks: Sequence[Path]) -> None:
    """As `jupyter trust` does. Otherwise one cell that was not run again hides every widget."""
    with suppress(OSError, sqlite3.Error):  # they still open, with plainer snapshots
        Path(jupyter_data_dir()).mkdir(parents=True, exist_ok=True)
        notary = NotebookNotary(data_dir=jupyter_data_dir())
        for path in notebooks:
            notary.sign(nbformat.read(path, nbformat.NO_CONVERT))
        notary.store.close()


def join_values(arguments: Sequence[str]) -> list[str]:
    """Write `--port 8890` as `--port=8890`, so that the value is not taken for the folder."""
    flags = {*LabApp().flags, *server_flags, "copy-only", "h", "help", "help-all", "version", ""}
    joined: list[str] = []
    for argument in arguments:
        last = joined[-1] if joined else ""
        waiting = last.startswith("-") and "=" not in last and last.lstrip("-") not in flags
        if waiting and not argument.startswith("-"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="decodekit-lab",
        description="Copy decodekit's notebooks to a folder, overwriting nothing, and open "
        "JupyterLab there. Other options, such as --port 8890, go to JupyterLab.",
    )
    parser.add_argument("folder", nargs="?", type=Path, default=Path("decodekit-notebooks"))
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    options, others = parser.parse_known_args(
        join_values(sys.argv[1:] if arguments is None else arguments)
    )
    folder = options.folder.expanduser().absolute()
    try:
        copied = copy_notebooks(folder)
    except OSError as error:
        parser.error(f"cannot copy the notebooks to {folder}: {error.strerror}")
    trust(copied)
    print(f"Copied {len(copied)} of the notebooks to {folder}")
    if not options.copy_only:
        first = "--LabApp.default_url=/lab/tree/01-explore.ipynb"
        LabApp.launch_instance([f"--ServerApp.root_dir={folder}", first, *others])
