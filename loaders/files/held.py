"""An open file. All reads go through the one handle, so they stay with this file whatever happens to its name."""

from __future__ import annotations

import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from ..errors import CheckpointError
from .stamps import FileStamp

_WAIT = "Wait for the copy or download to finish, then load it again."


def unreadable(path: Path, error: Exception) -> CheckpointError:
    if isinstance(error, FileNotFoundError):
        return CheckpointError(path, "There is no such file.", "Check the name, or refresh the list of models.")
    if isinstance(error, ValueError):
        return CheckpointError(path, "Its name holds a character that no file can have here.", "Check the name.")
    reason = getattr(error, "strerror", None) or error
    return CheckpointError(path, f"It cannot be read ({reason}).", "Check that it is a file that you may open.")


class HeldFile:
    """It closes with `close`, or when the last reference to it goes."""

    def __init__(self, path: Path) -> None:
        try:
            if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
                raise OSError("it is not a regular file")
            named = FileStamp.at(path)
            self.handle = open(path, "rb", buffering=0)  # noqa: SIM115
        except (OSError, ValueError) as error:
            raise unreadable(path, error) from None
        self.path = path
        self.close = weakref.finalize(self, self.handle.close)
        self.stamp = self._stamp_now()
        # Some network and cloud drives number an open file and its name differently.
        self._named = named if named is not None and named == FileStamp.at(path) else self.stamp
        self._position_lock = threading.Lock()

    def _stamp_now(self) -> FileStamp:
        return FileStamp.of(self.path, os.fstat(self.handle.fileno()))

    def still_has_its_name(self) -> bool:
        named = FileStamp.at(self.path)
        return named is not None and named.identity == self._named.identity

    def changed(self) -> CheckpointError:
        if self._stamp_now().size < self.stamp.size:
            return CheckpointError(self.path, "It cannot be read: it has become shorter since it was opened.", _WAIT)
        return CheckpointError(self.path, "The file changed while it was being read.", _WAIT)

    def check_unchanged(self) -> None:
        if self._stamp_now() != self.stamp:
            raise self.changed()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            with self._position_lock:
                self.handle.seek(offset)
                while buffer.nbytes and (count := self.handle.readinto(buffer)):
                    buffer = buffer[count:]
        except OSError as error:
            raise unreadable(self.path, error) from None
        if buffer.nbytes:
            raise self.changed()

    def read(self, offset: int, count: int) -> bytearray:
        content = bytearray(count)
        self.read_into(memoryview(content), offset)
        return content

    def holes(self, limit: int) -> list[int]:
        """Where the first parts begin that were never written. Windows and some file systems do not tell."""
        starts: list[int] = []
        if hasattr(os, "SEEK_HOLE"):
            with self._position_lock, suppress(OSError):  # Raised also when no data follows a hole.
                position = 0
                while len(starts) < limit and (hole := self.handle.seek(position, os.SEEK_HOLE)) < self.stamp.size:
                    starts.append(hole)
                    position = self.handle.seek(hole, os.SEEK_DATA)
        return starts
