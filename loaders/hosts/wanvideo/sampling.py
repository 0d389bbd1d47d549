"""All that happens around one pass of a model that we loaded."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .block_swap import BlockSwap
from .internals.sampler import step_of
from .loras import Loras
from .passes import Pass


class Sampling:
    def __init__(self, loras: Loras) -> None:
        self.loras = loras
        self._block_swap = BlockSwap()

    def start_run(self) -> None:
        self._block_swap.start_run()

    @contextmanager
    def during(self, current: Pass) -> Iterator[None]:
        self.loras.go_to_step(current.transformer, step_of(current.kwargs))
        with self._block_swap.during(current):
            yield
