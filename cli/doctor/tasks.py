"""The rows of a full examination. Each goes to a worker process as JSON, and its outcome comes back the same way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

PASSED = "passed"
WRONG, RAISED, CRASHED, HUNG = FAILURES = "wrong", "raised", "crashed", "hung"
# These say nothing about the kernel.
NO_ROOM, CUT, SKIPPED = "out of memory", "cut", "skipped"


@dataclass(frozen=True)
class RouteTask:
    route: str
    backend: str  # Empty on a device that has no choice of one.
    format: str
    shape: Sequence[int]
    dtype: str
    activations: str
    tokens: Sequence[int]  # The lengths to check and time. One token is checked too.

    def __str__(self) -> str:
        kernel = f"{self.route} with {self.backend}" if self.backend else self.route
        return f"{kernel}, {self.format}, {self.shape[0]}x{self.shape[1]} {self.dtype}"


@dataclass(frozen=True)
class TileTask:
    kernel: str
    tile: Sequence[int]
    baseline: Sequence[int] | None  # A tile that has passed, to time this one against.
    shape: Sequence[int]
    dtype: str
    tokens: int

    def __str__(self) -> str:
        return f"Triton's {self.kernel}, tile {tile_name(self.tile)}"


@dataclass(frozen=True)
class TransferTask:
    megabytes: int

    def __str__(self) -> str:
        return "pinned transfers"


Task = RouteTask | TileTask | TransferTask
TASK_TYPES = {kind.__name__: kind for kind in (RouteTask, TileTask, TransferTask)}


@dataclass
class Outcome:
    state: str
    detail: str = ""
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass
class Row:
    task: Task
    outcome: Outcome = field(default_factory=lambda: Outcome(CUT))  # Until a worker has got to it.


def tile_name(tile: Sequence[int]) -> str:
    return "{}x{} w{} s{}".format(*tile)
