"""The `decodekit-lab` command."""

import argparse
import shutil
from collections.abc import Sequence
from importlib.metadata import files
from os.path import lexists
from pathlib import Path


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy the notebooks that the folder lacks, and return them."""
    folder.mkdir(parents=True, exist_ok=True)
    shipped = [file for file in files("decodekit") or () if file.suffix == ".ipynb"]
    missing = [file for file in shipped if not lexists(folder / file.name)]
    return [Path(shutil.copyfile(file.locate(), folder / file.name)) for file in missing]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="decodekit-lab",
        description="Copy decodekit's notebooks to a folder, overwriting nothing, and open "
        "JupyterLab there. Other options, written as --port=8890, go to JupyterLab.",
    )
    parser.add_argument("folder", nargs="?", type=Path, default=Path("decodekit-notebooks"))
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    options, others = parser.parse_known_args(arguments)
    folder = options.folder.expanduser().absolute()
    try:
        copied = copy_notebooks(folder)
    except OSError as error:
        parser.error(f"cannot copy the notebooks to {folder}: {error.strerror}")
    print(f"Copied {len(copied)} of the notebooks to {folder}")
    if not options.copy_only:
        from jupyterlab.labapp import LabApp

        first = "--LabApp.default_url=/lab/tree/01-explore.ipynb"
        LabApp.launch_instance([f"--ServerApp.root_dir={folder}", first, *others])
