from __future__ import annotations

import os
from typing import Any

_LONGEST_NAME = 200


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file cannot drive a terminal or forge a log line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shortened(text: str, limit: int = _LONGEST_NAME) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."


def list_briefly(names: list[str]) -> str:
    """For a message: the first of these names, and how many follow."""
    return shortened(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class CheckpointError(ValueError):
    """A fault in a file. `cause` and `remedy` are whole sentences, written for someone who reads no tracebacks."""

    def __init__(self, path: str | os.PathLike[str], cause: str, remedy: str, layer: str | None = None) -> None:
        self.path, self.cause, self.remedy, self.layer = os.fspath(path), cause, remedy, layer
        place = self.path if layer is None else f"{self.path}, layer {shortened(layer)}"
        super().__init__(printable(f"{place}: {shortened(cause, 1000)} {remedy}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.cause, self.remedy, self.layer)
