"""Notices a file that was written over after it was opened. Weights that are mapped from it change with it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..errors import CheckpointError


@dataclass(frozen=True)
class FileStamp:
    path: Path
    identity: tuple[int, int]  # Device and inode, which stay when a file is written to and change when it is replaced.
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path, status: os.stat_result) -> FileStamp:
        return cls(path, (status.st_dev, status.st_ino), status.st_size, status.st_mtime_ns)

    @classmethod
    def at(cls, path: Path) -> FileStamp | None:
        """Of whatever has this name now."""
        try:
            return cls.of(path, os.stat(path))
        except (OSError, ValueError):
            return None


def check_unchanged(stamps: Iterable[FileStamp]) -> None:
    """Raises if a file was written over in place. One that was deleted or replaced lives on for those who mapped it."""
    for stamp in stamps:
        now = FileStamp.at(stamp.path)
        if now is not None and now.identity == stamp.identity and now != stamp:
            cause = "The file was written over after it was loaded, so the model in memory is no longer whole."
            remedy = "Wait for the copy or download to finish, then load it again. In ComfyUI, restart if this stays."
            raise CheckpointError(stamp.path, cause, remedy)
