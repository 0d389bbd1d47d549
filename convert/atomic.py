"""A file that appears whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..loaders.report import size_text

_PARTIAL = ".quantloader-partial"  # No model list shows it.


def _lock(file: BinaryIO) -> None:
    """Marks a file as in use until its process ends. Windows does that itself, by refusing to delete an open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned(folder: Path) -> None:
    """Frees the space that killed conversions left."""
    for path in folder.glob(f"*{_PARTIAL}"):
        with suppress(OSError):
            with open(path, "r+b") as file:
                _lock(file)
            path.unlink()


def refuse_existing(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name the file to write.")
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(f"{path} already exists. Choose another name, or turn on overwrite (--overwrite).")


@contextmanager
def atomic_file(path: Path, nbytes: int, overwrite: bool) -> Iterator[BinaryIO]:
    """Yields a temporary file for up to `nbytes`, which takes the name `path` if the block ends well."""
    refuse_existing(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    if (free := shutil.disk_usage(path.parent).free) < nbytes:
        raise OSError(f"{path} needs {size_text(nbytes)}, but only {size_text(free)} is free. Make room on that disk.")
    temporary = path.with_name(f"{path.stem[:40]}.{secrets.token_hex(4)}{_PARTIAL}")
    try:
        with open(temporary, "xb") as file:
            with suppress(OSError):  # Some network drives have no locks. Then nobody can take the file for abandoned.
                _lock(file)
            yield file
            file.flush()
            os.fsync(file.fileno())
        refuse_existing(path, overwrite)
        os.replace(temporary, path)
    except OSError as error:
        if error.errno is None:
            raise
        remedy = "Check that the disk has room, that you may write there, and that no program has the file open."
        raise OSError(f"{path} was not written: {error.strerror}. {remedy}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()
