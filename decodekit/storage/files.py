"""Paths as users give them, plain errors, and a write that cannot half happen."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from decodekit.checks.values import expect


def as_path(path: Any) -> Path:
    expect(path, str | os.PathLike, "the path of a file")
    file = Path(path).expanduser()
    with explained("use", file):
        if file.exists() and not file.is_file():
            raise ValueError(f"{file} is {'a folder, ' if file.is_dir() else ''}not a file.")
    return file


@contextmanager
def explained(action: str, file: Path) -> Iterator[None]:
    """Name the user's path in an error, and not a temporary one."""
    try:
        yield
    except OSError as error:
        raise type(error)(f"Cannot {action} {file}: {error.strerror or error}.") from error


@contextmanager
def replacing(path: Any) -> Iterator[BinaryIO]:
    """A new file, which takes the place of any old one only once it is complete."""
    file = as_path(path)
    with explained("save", file):
        target = file.resolve()  # write through a link, rather than over it
        if not target.parent.is_dir():
            raise FileNotFoundError(f"there is no folder {target.parent}")
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
        draft = target.with_name(f".{secrets.token_hex(8)}.part")
        out = draft.open("xb")
        try:
            with out:
                yield out
                out.flush()
                os.fsync(out.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
